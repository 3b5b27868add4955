//! A block's moments on a device: the second as its root, and the others as ratios to that. Without a
//! second moment, the first is companded.

use super::codec::*;
use crate::blockwise::cube::{block_scale, fits_registers};
use crate::cube::*;
use crate::optimizer::codec::stochastic::{offset, unrelated};
use crate::optimizer::cube::variant::sign_extend;
use crate::optimizer::layout::Moment;

#[cube]
pub fn decode(
    _map: &LinearView<'_, u32>,
    code: u32,
    scale: f32,
    stride: u32,
    #[comptime] moment: Moment,
) -> f32 {
    let bits = comptime![moment.state.bits()];
    if comptime![moment.is_second()] {
        decode_root(code, scale, stride)
    } else if comptime![moment.moments.second] {
        decode_ratio(sign_extend(code, bits), scale)
    } else {
        decode_companded(sign_extend(code, bits), scale, bits)
    }
}

#[cube]
pub fn scales(
    values: &Array<f32>,
    epsilon: f32,
    #[comptime] slots: usize,
    #[comptime] warp: usize,
    #[comptime] moment: Moment,
) -> (f32, f32, f32) {
    let bits = comptime![moment.state.bits()];
    let largest = block_scale(values, slots, warp);
    if comptime![moment.is_second()] {
        let mut smallest = 0u32;
        #[unroll(fits_registers(slots, warp))]
        for slot in 0..slots {
            smallest = max(smallest, smallness(values[slot]));
        }
        let start = span_start(warp_max::<u32>(smallest, warp), magnitude(largest), epsilon);
        (start, 1.0 / stride(start, largest, bits) as f32, largest)
    } else {
        let unit = if comptime![moment.moments.second] {
            ratio_unit(magnitude(largest), bits)
        } else {
            companded_unit(magnitude(largest), bits)
        };
        (unit, per_unit(unit), largest)
    }
}

#[cube]
pub fn encode(
    _map: &LinearView<'_, u32>,
    value: f32,
    scale: f32,
    factor: f32,
    draw: u32,
    #[comptime] moment: Moment,
) -> u32 {
    if comptime![moment.is_second()] {
        encode_root(value, scale, factor, offset(draw)) as u32
    } else if comptime![moment.index == 1] {
        encode_ratio(value, factor, offset(unrelated(draw))) as u32
    } else if comptime![moment.moments.second] {
        encode_ratio(value, factor, offset(draw)) as u32
    } else {
        encode_companded(value, factor, offset(draw), comptime![moment.state.bits()]) as u32
    }
}
