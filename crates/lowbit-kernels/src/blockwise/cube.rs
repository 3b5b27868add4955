//! A team takes one block, and each of its units every `team`-th element of that block.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use burn::backend::ops::IntTensorOps;
use burn::tensor::{DType, TensorData};
use burn_cubecl::CubeDevice;

use super::map::{LARGEST, MAGNITUDE, SMALLEST};
use super::{BLOCK_SIZE, BlockwiseKernels, DynamicMap};
use crate::cube::*;

/// Where the ranks start in a table.
const RANKS: usize = 256;

/// A map's values as bits, then its ranks; uploaded once per device.
pub fn table(map: DynamicMap, device: &CubeDevice) -> CubeTensor {
    static TABLES: LazyLock<Mutex<HashMap<(DynamicMap, CubeDevice), CubeTensor>>> =
        LazyLock::new(Mutex::default);
    let upload = || {
        let codec = map.codec();
        let words: Vec<u32> =
            codec.values.map(f32::to_bits).into_iter().chain(codec.ranks).collect();
        let shape = [words.len()];
        CubeBackend::int_from_data(TensorData::new(words, shape), device)
    };
    let mut tables = TABLES.lock().unwrap_or_else(PoisonError::into_inner);
    tables.entry((map, device.clone())).or_insert_with(upload).clone()
}

/// Where element `slot` of this unit's share lies in the tensor.
#[cube]
pub fn position(slot: usize, #[comptime] team: usize) -> usize {
    ABSOLUTE_POS / team * BLOCK_SIZE + slot * team + ABSOLUTE_POS % team
}

#[cube]
pub fn decode(table: &LinearView<'_, u32>, code: u8, scale: f32) -> f32 {
    f32::reinterpret(table.read(code as usize)) * scale
}

/// Writes the codes and the scale of the team's block. `share` is zero past the tensor's end.
#[cube]
pub fn encode(
    table: &LinearView<'_, u32>,
    share: &Array<f32>,
    codes: &mut LinearViewMut<'_, u8>,
    scales: &mut LinearViewMut<'_, f32>,
    #[comptime] zero: u32,
    #[comptime] team: usize,
) {
    // Compared as integers, a NaN is the largest magnitude of all.
    let mut largest = 0u32;
    #[unroll(team > 1)]
    for slot in 0..BLOCK_SIZE / team {
        largest = max(largest, u32::reinterpret(share[slot]) & MAGNITUDE);
    }
    let scale = f32::reinterpret(team_max::<u32>(largest, team));
    // The reciprocal of a subnormal may be infinite.
    let inverse = select(scale >= comptime![f32::MIN_POSITIVE], 1.0 / scale, 0.0f32);
    #[unroll(team > 1)]
    for slot in 0..BLOCK_SIZE / team {
        let (i, value) = (position(slot, team), share[slot]);
        if codes.is_in_bounds(i) {
            let bits =
                clamp(u32::reinterpret(value * inverse) & MAGNITUDE, SMALLEST, LARGEST) - SMALLEST;
            let rank = (table.read(RANKS + (bits >> 16) as usize) + bits) >> 16;
            codes.write(i, select(value < 0.0, zero - min(rank, zero), zero + rank) as u8);
        }
    }
    if ABSOLUTE_POS.is_multiple_of(team) {
        scales.write(ABSOLUTE_POS / team, scale);
    }
}

#[cube(launch, address_type = "dynamic")]
fn encode_kernel<X: Float>(
    x: LinearView<'_, X>,
    table: LinearView<'_, u32>,
    mut codes: LinearViewMut<'_, u8>,
    mut scales: LinearViewMut<'_, f32>,
    #[comptime] zero: u32,
    #[comptime] team: usize,
    #[define(X)] _type: ElemType,
) {
    if !scales.is_in_bounds(ABSOLUTE_POS / team) {
        terminate!();
    }
    let mut share = Array::<f32>::new(BLOCK_SIZE / team);
    #[unroll(team > 1)]
    for slot in 0..BLOCK_SIZE / team {
        share[slot] = 0.0;
        if x.is_in_bounds(position(slot, team)) {
            share[slot] = f32::cast_from(x.read(position(slot, team)));
        }
    }
    encode(&table, &share, &mut codes, &mut scales, zero, team);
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
            decode(&table, codes.read(ABSOLUTE_POS), scales.read(ABSOLUTE_POS / BLOCK_SIZE));
        output.write(ABSOLUTE_POS, value);
    }
}

impl BlockwiseKernels for CubeBackend {
    fn encode_blocks(x: CubeTensor, map: DynamicMap) -> (CubeTensor, CubeTensor) {
        let codes = empty(&x, [len(&x)], DType::U8);
        let scales = empty(&x, [len(&x).div_ceil(BLOCK_SIZE)], DType::F32);
        let grid = Grid::teams(len(&scales), &[&x, &codes]);
        encode_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            view(&x),
            view(&table(map, &x.device)),
            view(&codes),
            view(&scales),
            map.zero(),
            grid.team,
            element(&x),
        );
        (codes, scales)
    }

    fn decode_blocks(codes: CubeTensor, scales: CubeTensor, map: DynamicMap) -> CubeTensor {
        let output = empty_like(&codes, DType::F32);
        let grid = Grid::units(len(&codes), &[&codes, &output]);
        decode_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            view(&codes),
            view(&scales),
            view(&table(map, &codes.device)),
            view(&output),
        );
        output
    }
}
