//! Copying a block of an operand into the order that the micro-kernel reads, as FP32.
//!
//! A block's rows are its lanes (rows of the left operand, columns of the right), and its columns
//! the steps of the sum. Values move eight at a time, also past the block's edges; those reach
//! only steps that are not summed, or sums that are not kept.

use std::array::from_fn;

use burn::tensor::DType;
use bytemuck::cast_slice;
use half::{bf16, f16};

use super::{BLOCK_COLUMNS, DEPTH, PITCH};
use crate::host::cpu::{self, Cpu, Eight, Kernel};
use crate::host::floats::unsupported;
use crate::host::{CACHE_LINE, Float, Matrix, prefetch};

const STEPS_AHEAD: usize = 8;

/// Packs panels of `WIDTH` lanes, each as `[PITCH][WIDTH]`. Lanes that are dense stay so if `WIDTH`
/// is under 8, as `[WIDTH][PITCH]`; a wider `WIDTH` is a multiple of 8.
pub fn pack<const WIDTH: usize>(block: Matrix, out: &mut [f32]) {
    const { assert!(WIDTH < 8 || WIDTH.is_multiple_of(8)) };
    assert!(block.shape()[1] <= DEPTH);
    cpu::dispatch(Pack::<WIDTH> { block, out });
}

struct Pack<'a, const WIDTH: usize> {
    block: Matrix<'a>,
    out: &'a mut [f32],
}

impl<const WIDTH: usize> Kernel for Pack<'_, WIDTH> {
    fn run(self, cpu: impl Cpu) {
        match self.block.data.dtype() {
            Some(DType::F32) => self.run_on::<f32>(cpu),
            Some(DType::F16) => self.run_on::<f16>(cpu),
            Some(DType::BF16) => self.run_on::<bf16>(cpu),
            Some(other) => unsupported(other),
            None => self.run_on_codes(cpu),
        }
    }
}

impl<const WIDTH: usize> Pack<'_, WIDTH> {
    fn run_on<E: Float>(self, cpu: impl Cpu) {
        let Self { block, out } = self;
        let data = &cast_slice::<u8, E>(block.data.bytes())[block.offset..];
        let (shape, [lane_stride, step_stride]) = (block.shape(), block.strides);
        cpu.run(
            #[inline(always)]
            move || {
                if !block.has_dense_rows() {
                    deal_steps::<E, WIDTH>(cpu, data, shape, step_stride, out);
                } else if WIDTH < 8 {
                    copy_lanes(cpu, data, shape, lane_stride, out);
                } else {
                    turn_lanes::<E, WIDTH>(cpu, data, shape, lane_stride, out);
                }
            },
        );
    }

    /// Eight lanes, or one step, are decoded at a time, and packed from the L1 cache.
    fn run_on_codes(self, cpu: impl Cpu) {
        assert!(WIDTH >= 8, "only a right operand has codes");
        let Self { block, out } = self;
        let [lanes, steps] = block.shape();
        cpu.run(
            #[inline(always)]
            move || {
                if block.has_dense_rows() {
                    let mut room = [[0.0; DEPTH]; 8];
                    for first in (0..lanes).step_by(8) {
                        for (lane, run) in (first..lanes).zip(&mut room) {
                            block.widen_row(lane, &mut run[..steps]);
                        }
                        let runs = room.each_ref().map(|run| &run[..steps]);
                        turn_eight::<f32, WIDTH>(cpu, runs, first, out);
                    }
                } else {
                    let out = &mut out[..lanes.next_multiple_of(WIDTH) * PITCH];
                    let mut run = [0.0; BLOCK_COLUMNS];
                    for step in 0..steps {
                        block.transposed().widen_row(step, &mut run[..lanes]);
                        deal_step::<f32, WIDTH>(cpu, &run, step, out);
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn copy_lanes<E: Float>(
    cpu: impl Cpu,
    data: &[E],
    [lanes, steps]: [usize; 2],
    stride: usize,
    out: &mut [f32],
) {
    for (lane, out) in out.as_chunks_mut::<PITCH>().0[..lanes].iter_mut().enumerate() {
        let (whole, tail) = data[lane * stride..][..steps].as_chunks();
        let out = out.as_chunks_mut().0;
        for (out, eight) in out.iter_mut().zip(whole) {
            *out = E::widen(cpu, eight);
        }
        if !tail.is_empty() {
            out[whole.len()] = E::widen(cpu, &padded(tail));
        }
    }
}

/// Transposes dense lanes, a square of eight by eight at a time.
#[inline(always)]
fn turn_lanes<E: Float, const WIDTH: usize>(
    cpu: impl Cpu,
    data: &[E],
    [lanes, steps]: [usize; 2],
    stride: usize,
    out: &mut [f32],
) {
    for first in (0..lanes).step_by(8) {
        let mut runs: Eight<&[E]> = Default::default();
        for (lane, run) in (first..).zip(&mut runs) {
            *run = &data[lane.min(lanes - 1) * stride..][..steps];
        }
        turn_eight::<E, WIDTH>(cpu, runs, first, out);
    }
}

/// Does so for the lanes from `first` on, which have one length.
#[inline(always)]
fn turn_eight<E: Float, const WIDTH: usize>(
    cpu: impl Cpu,
    lanes: Eight<&[E]>,
    first: usize,
    out: &mut [f32],
) {
    let steps = lanes[0].len();
    let mut runs: Eight<(&[Eight<E>], &[E])> = Default::default();
    for (lane, run) in lanes.into_iter().zip(&mut runs) {
        *run = lane[..steps].as_chunks();
    }
    let panels = out.as_chunks_mut::<WIDTH>().0.as_chunks_mut::<PITCH>().0;
    let squares = panels[first / WIDTH].as_chunks_mut::<8>().0;
    for (index, out) in squares[..steps.div_ceil(8)].iter_mut().enumerate() {
        let mut square = [[0.0; 8]; 8];
        if index < steps / 8 {
            for (row, (whole, _)) in square.iter_mut().zip(runs) {
                *row = E::widen(cpu, &whole[index]);
            }
        } else {
            for (row, (_, tail)) in square.iter_mut().zip(runs) {
                *row = E::widen(cpu, &padded(tail));
            }
        }
        for (out, values) in out.iter_mut().zip(cpu.transpose(square)) {
            out.as_chunks_mut().0[first % WIDTH / 8] = values;
        }
    }
}

/// Deals each dense step out to the panels.
#[inline(always)]
fn deal_steps<E: Float, const WIDTH: usize>(
    cpu: impl Cpu,
    data: &[E],
    [lanes, steps]: [usize; 2],
    stride: usize,
    out: &mut [f32],
) {
    let out = &mut out[..lanes.next_multiple_of(WIDTH) * PITCH];
    for step in 0..steps.min(DEPTH) {
        let run = &data[step * stride..];
        // A step is too short to keep many misses in flight by itself.
        let ahead = run.as_ptr().wrapping_add(STEPS_AHEAD * stride).cast::<u8>();
        for line in (0..lanes * size_of::<E>() + CACHE_LINE - 1).step_by(CACHE_LINE) {
            prefetch(ahead.wrapping_add(line));
        }
        deal_step::<E, WIDTH>(cpu, run, step, out);
    }
}

/// In a panel narrower than 8, a step spills into the next one, which is stored after it.
#[inline(always)]
fn deal_step<E: Float, const WIDTH: usize>(cpu: impl Cpu, run: &[E], step: usize, out: &mut [f32]) {
    let moved = WIDTH.next_multiple_of(8);
    for (index, panel) in out.chunks_exact_mut(WIDTH * PITCH).enumerate() {
        let out = panel[step * WIDTH..][..moved].as_chunks_mut().0;
        if let Some(values) = run.get(index * WIDTH..index * WIDTH + moved) {
            for (out, eight) in out.iter_mut().zip(values.as_chunks().0) {
                *out = E::widen(cpu, eight);
            }
        } else {
            for (out, values) in out.iter_mut().zip(run[index * WIDTH..].chunks(8)) {
                *out = E::widen(cpu, &padded(values));
            }
        }
    }
}

/// At most eight values, followed by zeros.
#[cold]
fn padded<E: Float>(values: &[E]) -> Eight<E> {
    from_fn(|i| values.get(i).copied().unwrap_or(E::zeroed()))
}
