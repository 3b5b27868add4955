//! A warp takes one block, and each of its units every `warp`-th element of that block.

use burn::tensor::DType;

use super::map::{LARGEST, MAGNITUDE, SMALLEST};
use super::{BLOCK_SIZE, BlockwiseKernels, DynamicMap};
use crate::cube::*;

/// Where the ranks start in a table.
const RANKS: usize = 256;

/// A map's values as bits, then its ranks.
pub fn table(map: DynamicMap, neighbour: &CubeTensor) -> CubeTensor {
    let name = if map == DynamicMap::Signed { "signed map" } else { "unsigned map" };
    let words = || map.values().map(f32::to_bits).into_iter().chain(map.codec().ranks).collect();
    constant(name, words, neighbour)
}

/// Where element `slot` of this unit's share lies in the tensor.
#[cube]
fn position(slot: usize, #[comptime] warp: usize) -> usize {
    ABSOLUTE_POS / warp * BLOCK_SIZE + slot * warp + ABSOLUTE_POS % warp
}

#[cube]
pub fn decode(table: &LinearView<'_, u32>, code: u32, scale: f32) -> f32 {
    f32::reinterpret(table.read(code as usize)) * scale
}

/// What to multiply the values of a block by before [`encode`].
#[cube]
pub fn inverse(scale: f32) -> f32 {
    // The reciprocal of a subnormal may be infinite.
    select(scale >= comptime![f32::MIN_POSITIVE], 1.0 / scale, 0.0f32)
}

#[cube]
pub fn encode(table: &LinearView<'_, u32>, value: f32, inverse: f32, #[comptime] zero: u32) -> u32 {
    let bits = clamp(u32::reinterpret(value * inverse) & MAGNITUDE, SMALLEST, LARGEST) - SMALLEST;
    let rank = (table.read(RANKS + (bits >> 16) as usize) + bits) >> 16;
    select(value < 0.0, zero - min(rank, zero), zero + rank)
}

/// Whether to unroll a loop over a unit's share, which keeps the share in registers. A longer one
/// takes minutes to compile, and a device without planes gains nothing.
pub fn fits_registers(slots: usize, warp: usize) -> bool {
    warp > 1 && slots <= 32
}

/// The largest magnitude in the shares of a warp's units, which are `slots` long.
#[cube]
pub fn block_scale(share: &Array<f32>, #[comptime] slots: usize, #[comptime] warp: usize) -> f32 {
    // Compared as integers, a NaN is the largest magnitude of all.
    let mut largest = 0u32;
    #[unroll(fits_registers(slots, warp))]
    for slot in 0..slots {
        largest = max(largest, u32::reinterpret(share[slot]) & MAGNITUDE);
    }
    f32::reinterpret(warp_max::<u32>(largest, warp))
}

#[cube(launch, address_type = "dynamic")]
fn encode_kernel<X: Float>(
    x: LinearView<'_, X>,
    table: LinearView<'_, u32>,
    mut codes: LinearViewMut<'_, u8>,
    mut scales: LinearViewMut<'_, f32>,
    #[comptime] zero: u32,
    #[comptime] warp: usize,
    #[define(X)] _type: ElemType,
) {
    if !scales.is_in_bounds(ABSOLUTE_POS / warp) {
        terminate!();
    }
    let mut share = Array::<f32>::new(BLOCK_SIZE / warp);
    #[unroll(warp > 1)]
    for slot in 0..BLOCK_SIZE / warp {
        share[slot] = 0.0;
        if codes.is_in_bounds(position(slot, warp)) {
            share[slot] = f32::cast_from(x.read(position(slot, warp)));
        }
    }
    let scale = block_scale(&share, comptime![BLOCK_SIZE / warp], warp);
    let inverse = inverse(scale);
    #[unroll(warp > 1)]
    for slot in 0..BLOCK_SIZE / warp {
        if codes.is_in_bounds(position(slot, warp)) {
            let code = encode(&table, share[slot], inverse, zero);
            codes.write(position(slot, warp), code as u8);
        }
    }
    if ABSOLUTE_POS.is_multiple_of(warp) {
        scales.write(ABSOLUTE_POS / warp, scale);
    }
}

#[cube(launch, address_type = "dynamic")]
fn decode_kernel(
    codes: LinearView<'_, u8>,
    scales: LinearView<'_, f32>,
    table: LinearView<'_, u32>,
    mut output: LinearViewMut<'_, f32>,
) {
    if output.is_in_bounds(ABSOLUTE_POS) {
        let value =
            decode(&table, codes.read(ABSOLUTE_POS) as u32, scales.read(ABSOLUTE_POS / BLOCK_SIZE));
        output.write(ABSOLUTE_POS, value);
    }
}

impl BlockwiseKernels for CubeBackend {
    fn encode_blocks(x: CubeTensor, map: DynamicMap) -> (CubeTensor, CubeTensor) {
        let codes = empty(&x, [len(&x)], DType::U8);
        let scales = empty(&x, [len(&x).div_ceil(BLOCK_SIZE)], DType::F32);
        let grid = Grid::warps(len(&scales), &[&x, &codes]);
        launch!(encode_kernel[grid](
            view(&x),
            view(&table(map, &x)),
            view(&codes),
            view(&scales),
            map.zero(),
            grid.warp,
            element(&x),
        ));
        (codes, scales)
    }

    fn decode_blocks(codes: CubeTensor, scales: CubeTensor, map: DynamicMap) -> CubeTensor {
        let output = empty_like(&codes, DType::F32);
        let grid = Grid::units(len(&codes), &[&codes, &output]);
        launch!(decode_kernel[grid](
            view(&codes),
            view(&scales),
            view(&table(map, &codes)),
            view(&output),
        ));
        output
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    for map in [DynamicMap::Signed, DynamicMap::Unsigned] {
        CubeBackend::encode_blocks(gpu.floats([3072, 768]), map);
    }
    let (codes, scales) = (gpu.tensor([1 << 20], DType::U8), gpu.tensor([1 << 12], DType::F32));
    CubeBackend::decode_blocks(codes, scales, DynamicMap::Signed);
});
