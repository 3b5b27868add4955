//! Quantising the rows of a matrix that is stored by rows, or by columns.

use std::ops::BitAnd;

use burn::tensor::DType;
use bytemuck::{Pod, cast_slice};
use rayon::prelude::*;

use crate::blockwise::MAGNITUDE;
use crate::host::{Floats, Matrix, TASK, turn_words, vectorized};
use crate::int8::{FINER, GOLDEN, LEAST_PEAK, PADDING, PER_BIT, ROUNDER, TOP, Term, pitch};

/// Columns that a thread takes down a whole matrix. Its second pass finds them in the L2 cache.
const PANEL: usize = 128;
/// Such short runs must be asked for, this many rows ahead.
const AHEAD: usize = 12;
/// A longer row is fetched in time without being asked for.
const SHORT_ROW: usize = 4096;

/// Values that start on a cache line, so that what one loop has stored the next can load at once.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct OnLines<T>(T);

#[inline(always)]
fn inverse(peak: f32) -> f32 {
    if peak >= LEAST_PEAK { TOP / peak } else { 0.0 }
}

#[inline(always)]
fn code(value: f32, inverse: f32) -> u8 {
    (value * inverse + ROUNDER).to_bits() as u8
}

#[inline(always)]
fn dithered_code(value: f32, inverse: f32, peak: f32, place: u32) -> u8 {
    let dither = peak.to_bits().wrapping_add(place).wrapping_mul(GOLDEN) as i32 as f32 * PER_BIT;
    // Zero stays zero: a dither of half a step rounds to the even code.
    ((value * inverse + dither).clamp(-TOP, TOP) + ROUNDER).to_bits() as u8
}

/// Fills `values` with that `term` of a row, times any `gains`, and returns its largest magnitude.
#[inline(always)]
fn read_row(x: Matrix, row: usize, gains: Option<&[f32]>, term: Term, values: &mut [f32]) -> f32 {
    let [_, depth] = x.shape();
    if depth <= SHORT_ROW {
        x.prefetch_row(row + 2);
    }
    x.row(row).widen_inline(0, &mut values[..depth]);
    for (value, gain) in values.iter_mut().zip(gains.unwrap_or_default()) {
        *value *= gain;
    }
    if let Some(threshold) = term.threshold() {
        for value in values.iter_mut() {
            *value = if value.abs() < threshold { *value } else { 0.0 };
        }
    }
    f32::from_bits(values.iter().map(|value| value.to_bits() & MAGNITUDE).fold(0, u32::max))
}

pub fn row_peaks(x: Matrix, gains: Option<&[f32]>, term: Term, peaks: &mut [f32]) {
    let [_, depth] = x.shape();
    peaks.par_iter_mut().enumerate().with_min_len(TASK.div_ceil(depth)).for_each_init(
        || vec![0.0; depth],
        |values, (row, peak)| {
            vectorized(
                #[inline(always)]
                || *peak = read_row(x, row, gains, term, values),
            );
        },
    );
}

pub fn rows(
    x: Matrix,
    [gains, peaks]: [Option<&[f32]>; 2],
    term: Term,
    words: &mut [i32],
    scales: &mut [f32],
) {
    let [_, depth] = x.shape();
    let rows = words.par_chunks_mut(pitch(depth)).zip(scales).enumerate();
    rows.with_min_len(TASK.div_ceil(depth)).for_each_init(
        || vec![0.0; 4 * pitch(depth)],
        |values, (row, (words, scale))| {
            vectorized(
                #[inline(always)]
                || {
                    let own = read_row(x, row, gains, term, values);
                    let peak = peaks.map_or(own, |peaks| peaks[row]);
                    let (codes, inverse) =
                        (bytemuck::cast_slice_mut::<_, u8>(words), inverse(peak));
                    if term == Term::Remainder {
                        for (out, &value) in codes.iter_mut().zip(&*values) {
                            let steps = value * inverse;
                            *out = code(steps - (steps + ROUNDER - ROUNDER), FINER);
                        }
                        *scale = peak / TOP / FINER;
                    } else if term == Term::Dithered {
                        for (place, (out, &value)) in codes.iter_mut().zip(&*values).enumerate() {
                            *out = dithered_code(value, inverse, peak, place as u32);
                        }
                        *scale = peak / TOP;
                    } else {
                        for (out, &value) in codes.iter_mut().zip(&*values) {
                            *out = code(value, inverse);
                        }
                        *scale = peak / TOP;
                    }
                },
            );
        },
    );
}

fn panels(x: Matrix<'_>) -> impl IndexedParallelIterator<Item = Matrix<'_>> {
    let [rows, columns] = x.shape();
    let panel = move |first| x.columns(first..columns.min(first + PANEL));
    (0..columns).into_par_iter().step_by(PANEL).with_min_len(TASK.div_ceil(rows * PANEL)).map(panel)
}

pub fn column_peaks(x: Matrix, peaks: &mut [f32]) {
    panels(x).zip(peaks.par_chunks_mut(PANEL)).for_each(|(panel, peaks)| {
        peaks.copy_from_slice(&panel_peaks(panel)[..peaks.len()]);
    });
}

/// Compared as integers, a NaN is the largest magnitude of all.
fn panel_peaks(panel: Matrix) -> [f32; PANEL] {
    #[inline(always)]
    fn largest<B: Pod + Ord + BitAnd<Output = B>>(panel: Matrix, magnitude: B) -> [f32; PANEL] {
        let (mut bits, mut peaks) = (OnLines([B::zeroed(); PANEL]), [0.0; PANEL]);
        for row in 0..panel.shape()[0] {
            panel.prefetch_row(row + AHEAD);
            for (peak, &value) in bits.0.iter_mut().zip(cast_slice::<_, B>(panel.row_bytes(row))) {
                *peak = (value & magnitude).max(*peak);
            }
        }
        Floats::new(cast_slice(&bits.0), panel.row(0).dtype()).widen(0, &mut peaks);
        peaks
    }
    vectorized(
        #[inline(always)]
        || match panel.row(0).dtype() {
            DType::F32 => largest(panel, MAGNITUDE),
            _ => largest(panel, (MAGNITUDE >> 16) as u16),
        },
    )
}

/// Makes each column of `x` a row of codes. Four rows are joined into words before anything is
/// transposed, which leaves a quarter as many values to move.
pub fn columns<const DITHERED: bool>(
    x: Matrix,
    given: Option<&[f32]>,
    words: &mut [i32],
    scales: &mut [f32],
) {
    let [depth, _] = x.shape();
    let outputs = words.par_chunks_mut(PANEL * pitch(depth)).zip(scales.par_chunks_mut(PANEL));
    panels(x).zip(outputs).enumerate().for_each(|(index, (panel, (words, scales)))| {
        let OnLines(peaks) = &OnLines(match given {
            Some(all) => std::array::from_fn(|i| all.get(index * PANEL + i).map_or(0.0, |&it| it)),
            None => panel_peaks(panel),
        });
        let OnLines(inverses) = &OnLines(peaks.map(inverse));
        let OnLines(joined) = &mut OnLines([[0; PANEL]; PADDING / 4]);
        let OnLines(values) = &mut OnLines([[0.0; PANEL]; 4]);
        for (scale, peak) in scales.iter_mut().zip(peaks) {
            *scale = peak / TOP;
        }
        vectorized(
            #[inline(always)]
            || {
                for first in (0..depth).step_by(PADDING) {
                    for (words, first) in joined.iter_mut().zip((first..).step_by(4)) {
                        for (values, row) in values.iter_mut().zip(first..) {
                            panel.prefetch_row(row + AHEAD);
                            match row < depth {
                                true => panel.row(row).widen_inline(0, &mut values[..scales.len()]),
                                false => values.fill(0.0),
                            }
                        }
                        for i in 0..PANEL {
                            let mut word = 0;
                            for (values, step) in values.iter().zip(0..4) {
                                let (value, place) = (values[i], first as u32 + step);
                                let code = match DITHERED {
                                    true => dithered_code(value, inverses[i], peaks[i], place),
                                    false => code(value, inverses[i]),
                                };
                                word |= i32::from(code) << (8 * step);
                            }
                            words[i] = word;
                        }
                    }
                    let target = (&mut words[first / 4..], pitch(depth));
                    turn_words((joined.as_flattened(), PANEL), [PADDING / 4, scales.len()], target);
                }
            },
        );
    });
}
