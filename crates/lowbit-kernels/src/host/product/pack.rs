//! Copying a block of an operand into the order that the micro-kernel reads, as [`Words`].
//!
//! A block's rows are its lanes (rows of the left operand, columns of the right), and its columns
//! the terms of the sum. A step is one word of terms. Words move eight at a time, also past the
//! block's edges; those reach only steps that are not summed, or sums that are not kept.

use burn::tensor::DType;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};

use super::words::Words;
use super::{BAND, BLOCK_COLUMNS, PITCH, STEPS};
use crate::host::cpu::{self, Cpu, Eight, Kernel};
use crate::host::floats::unsupported;
use crate::host::{CACHE_LINE, Float, FloatsMut, Matrix, prefetch};

const TERMS_AHEAD: usize = 16;
/// The longest run of a block, whichever way it lies.
const MOST_TERMS: usize = 2 * STEPS;
const _: () = assert!(MOST_TERMS >= BLOCK_COLUMNS);

/// Packs panels of `WIDTH` lanes, each as `[pitch][WIDTH]`. Lanes that are dense stay so if `WIDTH`
/// is under 8, as `[WIDTH][PITCH]`; a wider `WIDTH` is a multiple of 8. `dtype` is that of the
/// product's floats, and only BF16 has two `TERMS` to a word.
pub fn pack<const WIDTH: usize, const TERMS: usize>(
    block: Matrix,
    dtype: DType,
    out: &mut [f32],
    pitch: usize,
) {
    const { assert!(WIDTH < 8 || WIDTH.is_multiple_of(8)) };
    let (own, terms) = (block.data.dtype(), block.shape()[1]);
    assert!(terms <= STEPS * TERMS && own.is_none_or(|own| own == dtype));
    cpu::dispatch(Pack::<WIDTH, TERMS> { block, dtype, out: Room { words: out, pitch } });
}

struct Pack<'a, const WIDTH: usize, const TERMS: usize> {
    block: Matrix<'a>,
    dtype: DType,
    out: Room<'a>,
}

struct Room<'a> {
    words: &'a mut [f32],
    /// The steps from one panel to the next.
    pitch: usize,
}

impl<const WIDTH: usize, const TERMS: usize> Kernel for Pack<'_, WIDTH, TERMS> {
    fn run(self, cpu: impl Cpu) {
        let Self { block, dtype, out } = self;
        let has_codes = block.data.dtype().is_none();
        if const { TERMS == 2 } {
            assert_eq!(dtype, DType::BF16);
            return match has_codes {
                true => pack_codes::<bf16, WIDTH, 2>(cpu, block, out),
                false => pack_floats::<bf16, WIDTH, 2>(cpu, block, out),
            };
        }
        match dtype {
            DType::BF16 if has_codes => pack_codes::<bf16, WIDTH, 1>(cpu, block, out),
            _ if has_codes => pack_codes::<f32, WIDTH, 1>(cpu, block, out),
            DType::F32 => pack_floats::<f32, WIDTH, 1>(cpu, block, out),
            DType::F16 => pack_floats::<f16, WIDTH, 1>(cpu, block, out),
            DType::BF16 => pack_floats::<bf16, WIDTH, 1>(cpu, block, out),
            other => unsupported(other),
        }
    }
}

fn pack_floats<E: Words<TERMS>, const WIDTH: usize, const TERMS: usize>(
    cpu: impl Cpu,
    block: Matrix,
    mut out: Room,
) {
    let data = &cast_slice::<u8, E>(block.data.bytes())[block.offset..];
    let (shape, [lane_stride, term_stride]) = (block.shape(), block.strides);
    cpu.run(
        #[inline(always)]
        move || {
            if !block.has_dense_rows() {
                deal_steps::<E, WIDTH, TERMS>(cpu, data, shape, term_stride, &mut out);
            } else if WIDTH < 8 {
                copy_lanes(cpu, data, shape, lane_stride, out.words);
            } else {
                turn_lanes::<E, WIDTH, TERMS>(cpu, data, shape, lane_stride, &mut out);
            }
        },
    );
}

/// Eight lanes, or one step, are decoded at a time, and packed from the L1 cache. For a product of BF16
/// they are rounded to that on every CPU, so that they can be paired where that pays.
fn pack_codes<E: Float + Words<TERMS>, const WIDTH: usize, const TERMS: usize>(
    cpu: impl Cpu,
    block: Matrix,
    mut out: Room,
) {
    assert!(WIDTH >= 8, "only a right operand has codes");
    let [lanes, terms] = block.shape();
    cpu.run(
        #[inline(always)]
        move || {
            let mut floats = [0.0; MOST_TERMS];
            let mut decode = |codes: Matrix, row: usize, out: &mut [E]| {
                if E::DTYPE == DType::F32 {
                    return codes.widen_row(row, cast_slice_mut(out));
                }
                let floats = &mut floats[..out.len()];
                codes.widen_row(row, floats);
                FloatsMut::new(cast_slice_mut(out), E::DTYPE).narrow(0, floats);
            };
            if block.has_dense_rows() {
                let mut room = [[E::zeroed(); MOST_TERMS]; 8];
                for first in (0..lanes).step_by(8) {
                    for (lane, run) in (first..lanes).zip(&mut room) {
                        decode(block, lane, &mut run[..terms]);
                    }
                    let runs = room.each_ref().map(|run| &run[..terms]);
                    turn_eight::<E, WIDTH, TERMS>(cpu, runs, first, 0, &mut out);
                }
            } else {
                let mut room = [[E::zeroed(); BLOCK_COLUMNS]; TERMS];
                for step in 0..terms.div_ceil(TERMS) {
                    let mut runs: [&[E]; TERMS] = [&[]; _];
                    for ((term, run), room) in (step * TERMS..terms).zip(&mut runs).zip(&mut room) {
                        decode(block.transposed(), term, &mut room[..lanes]);
                        *run = room;
                    }
                    deal_step::<E, WIDTH, TERMS>(cpu, runs, lanes, step, &mut out);
                }
            }
        },
    );
}

/// A lane's terms for eight words at a time, and the rest.
type Split<'a, E, const TERMS: usize> = (&'a [Eight<[E; TERMS]>], &'a [E]);

#[inline(always)]
fn split<E, const TERMS: usize>(lane: &[E]) -> Split<'_, E, TERMS> {
    let whole = lane.as_chunks().0.as_chunks().0;
    (whole, &lane[whole.len() * 8 * TERMS..])
}

#[inline(always)]
fn copy_lanes<E: Words<TERMS>, const TERMS: usize>(
    cpu: impl Cpu,
    data: &[E],
    [lanes, terms]: [usize; 2],
    stride: usize,
    out: &mut [f32],
) {
    for (lane, out) in out.as_chunks_mut::<PITCH>().0[..lanes].iter_mut().enumerate() {
        let (whole, tail) = split(&data[lane * stride..][..terms]);
        let out = out.as_chunks_mut().0;
        for (out, eight) in out.iter_mut().zip(whole) {
            *out = E::along(cpu, eight);
        }
        if !tail.is_empty() {
            out[whole.len()] = E::along(cpu, &padded(tail));
        }
    }
}

/// Transposes dense lanes, a square of eight by eight words at a time.
#[inline(always)]
fn turn_lanes<E: Words<TERMS>, const WIDTH: usize, const TERMS: usize>(
    cpu: impl Cpu,
    data: &[E],
    [lanes, terms]: [usize; 2],
    stride: usize,
    out: &mut Room,
) {
    for first in (0..lanes).step_by(8) {
        let mut runs: Eight<&[E]> = Default::default();
        for (lane, run) in (first..).zip(&mut runs) {
            *run = &data[lane.min(lanes - 1) * stride..][..terms];
        }
        turn_eight::<E, WIDTH, TERMS>(cpu, runs, first, 8 * stride, out);
    }
}

/// Does so for the lanes from `first` on, which have one length. The next eight are `following` so
/// many elements later.
#[inline(always)]
fn turn_eight<E: Words<TERMS>, const WIDTH: usize, const TERMS: usize>(
    cpu: impl Cpu,
    lanes: Eight<&[E]>,
    first: usize,
    following: usize,
    out: &mut Room,
) {
    let terms = lanes[0].len();
    let mut runs: Eight<Split<E, TERMS>> = Default::default();
    for (lane, run) in lanes.into_iter().zip(&mut runs) {
        *run = split(&lane[..terms]);
    }
    let steps = &mut out.words.as_chunks_mut::<WIDTH>().0[first / WIDTH * out.pitch..];
    let squares = steps.as_chunks_mut::<8>().0;
    for (index, out) in squares[..terms.div_ceil(8 * TERMS)].iter_mut().enumerate() {
        let mut square = [[0.0; 8]; 8];
        if index < terms / TERMS / 8 {
            for (row, (whole, _)) in square.iter_mut().zip(runs) {
                prefetch(whole[index].as_ptr().cast::<E>().wrapping_add(following).cast());
                *row = E::along(cpu, &whole[index]);
            }
        } else {
            for (row, (_, tail)) in square.iter_mut().zip(runs) {
                *row = E::along(cpu, &padded(tail));
            }
        }
        for (out, values) in out.iter_mut().zip(cpu.transpose(square)) {
            out.as_chunks_mut().0[first % WIDTH / 8] = values;
        }
    }
}

/// Deals dense terms out to the panels, a step at a time.
#[inline(always)]
fn deal_steps<E: Words<TERMS>, const WIDTH: usize, const TERMS: usize>(
    cpu: impl Cpu,
    data: &[E],
    [lanes, terms]: [usize; 2],
    stride: usize,
    out: &mut Room,
) {
    for step in 0..terms.div_ceil(TERMS).min(STEPS) {
        let mut runs: [&[E]; TERMS] = [&[]; _];
        for (term, run) in (step * TERMS..terms).zip(&mut runs) {
            *run = &data[term * stride..];
            // A term is too short to keep many misses in flight by itself.
            let ahead = run.as_ptr().wrapping_add(TERMS_AHEAD * stride).cast::<u8>();
            for line in (0..lanes * size_of::<E>() + CACHE_LINE - 1).step_by(CACHE_LINE) {
                prefetch(ahead.wrapping_add(line));
            }
        }
        // A whole band of the left operand needs no checks.
        if WIDTH < 8 && lanes == BAND && runs.iter().all(|run| run.len() >= BAND + 8) {
            let mut band = Room { words: &mut out.words[..BAND * PITCH], pitch: PITCH };
            deal_step::<E, WIDTH, TERMS>(
                cpu,
                runs.map(|run| &run[..BAND + 8]),
                BAND,
                step,
                &mut band,
            );
        } else {
            deal_step::<E, WIDTH, TERMS>(cpu, runs, lanes, step, out);
        }
    }
}

/// What a run lacks counts as zeros. In a panel narrower than 8, a step spills into the next one,
/// which is stored after it.
#[inline(always)]
fn deal_step<E: Words<TERMS>, const WIDTH: usize, const TERMS: usize>(
    cpu: impl Cpu,
    runs: [&[E]; TERMS],
    lanes: usize,
    step: usize,
    out: &mut Room,
) {
    let moved = WIDTH.next_multiple_of(8);
    for panel in 0..lanes.div_ceil(WIDTH) {
        let (first, place) = (panel * WIDTH, (panel * out.pitch + step) * WIDTH);
        let out = out.words[place..][..moved].as_chunks_mut().0;
        if runs.iter().all(|run| first + moved <= run.len()) {
            let runs = runs.map(|run| run[first..first + moved].as_chunks().0);
            for (eight, out) in out.iter_mut().enumerate() {
                *out = E::across(cpu, runs.map(|run| &run[eight]));
            }
        } else {
            for (lane, out) in (first..).step_by(8).zip(out) {
                let terms = runs.map(|run| padded::<E, 1>(run.get(lane..).unwrap_or_default()));
                *out = E::across(cpu, terms.each_ref().map(bytemuck::cast_ref));
            }
        }
    }
}

/// As many of `values` as fit, followed by zeros.
#[cold]
fn padded<E: Pod, const TERMS: usize>(values: &[E]) -> Eight<[E; TERMS]> {
    let (mut whole, len) = ([[E::zeroed(); TERMS]; 8], values.len().min(8 * TERMS));
    whole.as_flattened_mut()[..len].copy_from_slice(&values[..len]);
    whole
}
