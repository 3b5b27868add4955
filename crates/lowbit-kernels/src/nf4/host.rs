use burn::backend::Flex;
use burn::tensor::DType;
use burn_flex::FlexTensor;
use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;

use super::{BLOCK, NF4_LEVELS, Nf4Kernels, WORDS, midpoints};
use crate::blockwise::MAGNITUDE;
use crate::host::cpu::{self, Cpu, Kernel};
use crate::host::math::lanes;
use crate::host::{Decoder, Floats, Rows, TASK, by_rows, dense, empty, slice_mut, vectorized};
use crate::{BLOCK_SIZE, DynamicMap};

impl Nf4Kernels for Flex {
    fn encode_nf4(x: FlexTensor) -> (FlexTensor, FlexTensor) {
        let x = dense(x);
        let (x, midpoints) = (Floats::of(&x), midpoints());
        let count = x.len().div_ceil(BLOCK);
        let mut words = empty([count * WORDS].into(), DType::I32);
        let mut peaks = empty([count].into(), DType::F32);
        let bytes = cast_slice_mut(slice_mut::<i32>(&mut words)).as_chunks_mut().0;
        let blocks = bytes.par_iter_mut().zip(slice_mut::<f32>(&mut peaks));
        blocks.enumerate().with_min_len(TASK / BLOCK).for_each(|(block, (bytes, peak))| {
            let mut values = [0.0; BLOCK];
            x.widen(block * BLOCK, &mut values[..BLOCK.min(x.len() - block * BLOCK)]);
            (*bytes, *peak) = vectorized(
                #[inline(always)]
                || encode(&values, &midpoints),
            );
        });
        (words, peaks)
    }

    fn decode_nf4(
        words: FlexTensor,
        scale_codes: FlexTensor,
        scale_peaks: FlexTensor,
        offset: FlexTensor,
        rows: FlexTensor,
        columns: usize,
        dtype: DType,
    ) -> FlexTensor {
        let (parts, rows) = ([words, scale_codes, scale_peaks, offset].map(dense), dense(rows));
        let (blocks, rows) = (Blocks::new(&parts), rows.as_slice::<i32>().expect("they are I32"));
        let mut output = empty([rows.len(), columns].into(), dtype);
        by_rows([Rows::write(&mut output, columns)], |place, [values], _| {
            blocks.decode(rows[place] as usize * columns, values);
        });
        output
    }
}

/// A block's codes and its peak.
#[inline(always)]
fn encode(values: &[f32; BLOCK], midpoints: &[f32; 15]) -> ([u8; BLOCK / 2], f32) {
    // Compared as integers, a NaN is the largest magnitude of all.
    let peak = f32::from_bits(values.iter().map(|it| it.to_bits() & MAGNITUDE).fold(0, u32::max));
    // The reciprocal of a subnormal may be infinite.
    let inverse = if peak >= f32::MIN_POSITIVE { 1.0 / peak } else { 0.0 };
    let codes: [u32; BLOCK] = lanes(|i| {
        midpoints.iter().map(|&midpoint| u32::from(values[i] * inverse > midpoint)).sum()
    });
    (lanes(|i| (codes[2 * i] << 4 | codes[2 * i + 1]) as u8), peak)
}

/// A matrix's dense tensors.
pub struct Blocks<'a> {
    codes: &'a [[u8; BLOCK / 2]],
    scale_codes: &'a [u8],
    scale_peaks: &'a [f32],
    offset: f32,
    map: &'static [f32; 256],
}

impl<'a> Blocks<'a> {
    pub fn new([words, scale_codes, scale_peaks, offset]: &'a [FlexTensor; 4]) -> Self {
        const CHECKED: &str = "a matrix checks its types";
        Self {
            codes: cast_slice(words.as_slice::<i32>().expect(CHECKED)).as_chunks().0,
            scale_codes: scale_codes.as_slice().expect(CHECKED),
            scale_peaks: scale_peaks.as_slice().expect(CHECKED),
            offset: offset.as_slice().expect(CHECKED)[0],
            map: DynamicMap::Signed.values(),
        }
    }

    #[inline(always)]
    fn decode_block(&self, cpu: impl Cpu, block: usize, out: &mut [f32; BLOCK]) {
        let share = self.map[usize::from(self.scale_codes[block])];
        let scale = share * self.scale_peaks[block / BLOCK_SIZE] + self.offset;
        let table = lanes(|code| NF4_LEVELS[code] * scale);
        for (out, &bytes) in out.as_chunks_mut().0.iter_mut().zip(self.codes[block].as_chunks().0) {
            *out = cpu.look_up_nibbles(&table, bytes);
        }
    }
}

impl Decoder for Blocks<'_> {
    fn bits(&self) -> usize {
        4
    }

    fn bytes(&self) -> &[u8] {
        self.codes.as_flattened()
    }

    fn decode(&self, start: usize, out: &mut [f32]) {
        cpu::dispatch(Decode { blocks: self, start, out });
    }
}

struct Decode<'a> {
    blocks: &'a Blocks<'a>,
    start: usize,
    out: &'a mut [f32],
}

impl Kernel for Decode<'_> {
    fn run(self, cpu: impl Cpu) {
        let Self { blocks, mut start, mut out } = self;
        cpu.run(
            #[inline(always)]
            move || {
                while !out.is_empty() {
                    let (block, skipped) = (start / BLOCK, start % BLOCK);
                    let part;
                    (part, out) = out.split_at_mut(out.len().min(BLOCK - skipped));
                    if let Some(whole) = part.first_chunk_mut() {
                        blocks.decode_block(cpu, block, whole);
                    } else {
                        let mut whole = [0.0; BLOCK];
                        blocks.decode_block(cpu, block, &mut whole);
                        part.copy_from_slice(&whole[skipped..][..part.len()]);
                    }
                    start += part.len();
                }
            },
        );
    }
}
