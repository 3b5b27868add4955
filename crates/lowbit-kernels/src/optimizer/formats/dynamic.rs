//! bitsandbytes' format: each moment on a dynamic map, rounded to the nearest.

use lowbit_spec::rules::ConstFormula;

use crate::DynamicMap;
use crate::blockwise::host;
use crate::host::cpu::Cpu;
use crate::optimizer::host::tile::Tile;
use crate::optimizer::layout::Moment;

fn map_of(is_second: bool) -> DynamicMap {
    if is_second { DynamicMap::Unsigned } else { DynamicMap::Signed }
}

pub fn advance<R: ConstFormula>(cpu: impl Cpu, tile: Tile) {
    cpu.run(
        #[inline(always)]
        || {
            tile.blockwise::<R>(
                #[inline(always)]
                |is_second, codes, scale, values| {
                    host::decode(map_of(is_second), codes, scale, values)
                },
                #[inline(always)]
                |is_second, values, codes| host::encode(map_of(is_second), values, codes),
            );
        },
    );
}

pub fn decode(moment: Moment, codes: &[u8], scales: &[f32], values: &mut [f32]) {
    host::decode(map_of(moment.is_second()), codes, scales[0], values);
}

#[cfg(feature = "cubecl")]
pub mod cube {
    use super::{Moment, map_of};
    use crate::blockwise::cube as blockwise;
    use crate::cube::*;

    #[cube]
    pub fn decode(
        map: &LinearView<'_, u32>,
        code: u32,
        scale: f32,
        _stride: u32,
        #[comptime] _moment: Moment,
    ) -> f32 {
        blockwise::decode(map, code, scale)
    }

    #[cube]
    pub fn scales(
        values: &Array<f32>,
        _epsilon: f32,
        #[comptime] slots: usize,
        #[comptime] warp: usize,
        #[comptime] _moment: Moment,
    ) -> (f32, f32, f32) {
        let largest = blockwise::block_scale(values, slots, warp);
        (largest, blockwise::inverse(largest), largest)
    }

    #[cube]
    pub fn encode(
        map: &LinearView<'_, u32>,
        value: f32,
        _scale: f32,
        factor: f32,
        _draw: u32,
        #[comptime] moment: Moment,
    ) -> u32 {
        blockwise::encode(map, value, factor, comptime![map_of(moment.is_second()).zero()])
    }
}
