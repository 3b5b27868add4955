use burn::backend::Flex;
use burn::tensor::DType;
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::map::{LARGEST, MAGNITUDE, SMALLEST};
use super::{BLOCK_SIZE, BlockwiseKernels, DynamicMap};
use crate::host::{Floats, Rows, TASK, by_rows, dense, empty_like, slice_mut, vectorized};

const TOP_HALF: usize = cfg!(target_endian = "little") as usize;

#[inline(always)]
pub fn decode(map: DynamicMap, codes: &[u8], scale: f32, values: &mut [f32]) {
    let table = map.values();
    let value = |code: u8| table[usize::from(code)] * scale;
    let ((codes, code_tail), (values, value_tail)) =
        (codes[..values.len()].as_chunks::<8>(), values.as_chunks_mut::<8>());
    // Eight at a time, so that the products and the stores are vectors.
    for (values, codes) in values.iter_mut().zip(codes) {
        *values = std::array::from_fn(|i| value(codes[i]));
    }
    for (out, &code) in value_tail.iter_mut().zip(code_tail) {
        *out = value(code);
    }
}

/// Writes one block's codes, and returns its scale.
#[inline(always)]
pub fn encode(map: DynamicMap, values: &[f32], codes: &mut [u8]) -> f32 {
    // Compared as integers, a NaN is the largest magnitude of all.
    let scale =
        f32::from_bits(values.iter().fold(0, |max, value| max.max(value.to_bits() & MAGNITUDE)));
    // The reciprocal of a subnormal may be infinite.
    let inverse = if scale >= f32::MIN_POSITIVE { 1.0 / scale } else { 0.0 };
    for (values, codes) in values.chunks(BLOCK_SIZE).zip(codes.chunks_mut(BLOCK_SIZE)) {
        nearest_codes(map, values, inverse, codes);
    }
    scale
}

#[inline(always)]
fn nearest_codes(map: DynamicMap, values: &[f32], inverse: f32, codes: &mut [u8]) {
    let (ranks, zero) = (&map.codec().ranks, map.zero());
    // Three loops, so that the look-ups do not keep the arithmetic around them from vectorising.
    let (mut bits, mut entries) = ([0u32; BLOCK_SIZE], [0u32; BLOCK_SIZE]);
    for (bits, value) in bits.iter_mut().zip(values) {
        *bits = ((value * inverse).to_bits() & MAGNITUDE).clamp(SMALLEST, LARGEST) - SMALLEST;
    }
    // Loading the top halves is faster than shifting vectors and taking them apart.
    for (entry, halves) in entries.iter_mut().zip(bytemuck::cast_slice::<_, [u16; 2]>(&bits)) {
        *entry = ranks[usize::from(halves[TOP_HALF]) % ranks.len()];
    }
    for (((code, &value), &bits), entry) in codes.iter_mut().zip(values).zip(&bits).zip(&entries) {
        let rank = (entry.wrapping_add(bits) >> 16) as i32;
        *code = (zero as i32 + if value < 0.0 { -rank } else { rank }).max(0) as u8;
    }
}

impl BlockwiseKernels for Flex {
    fn encode_blocks(x: FlexTensor, map: DynamicMap) -> (FlexTensor, FlexTensor) {
        let x = dense(x);
        let x = Floats::of(&x);
        let mut codes = FlexTensor::empty([x.len()].into(), DType::U8);
        let mut scales = FlexTensor::empty([x.len().div_ceil(BLOCK_SIZE)].into(), DType::F32);
        let blocks =
            slice_mut(&mut codes).par_chunks_mut(BLOCK_SIZE).zip(slice_mut::<f32>(&mut scales));
        blocks.enumerate().with_min_len(TASK / BLOCK_SIZE).for_each(|(block, (codes, scale))| {
            let values = &mut [0.0; BLOCK_SIZE][..codes.len()];
            x.widen(block * BLOCK_SIZE, values);
            *scale = vectorized(
                #[inline(always)]
                || encode(map, values, codes),
            );
        });
        (codes, scales)
    }

    fn decode_blocks(codes: FlexTensor, scales: FlexTensor, map: DynamicMap) -> FlexTensor {
        let (mut output, codes, scales) =
            (empty_like(&codes, DType::F32), dense(codes), dense(scales));
        let codes: &[u8] = codes.as_slice().expect("codes are dense U8");
        let scales: &[f32] = scales.as_slice().expect("scales are dense F32");
        by_rows(
            [Rows::write(&mut output, BLOCK_SIZE)],
            #[inline(always)]
            |block, [values], _| decode(map, &codes[block * BLOCK_SIZE..], scales[block], values),
        );
        output
    }
}
