//! Quantising the rows of a matrix that is stored by rows, or by columns.

use rayon::prelude::*;

use crate::blockwise::MAGNITUDE;
use crate::host::{Matrix, TASK, turn_words, vectorized};
use crate::int8::{FINER, GOLDEN, LEAST_PEAK, PADDING, PER_BIT, ROUNDER, TOP, Term, pitch};

/// Columns that a thread takes down a whole matrix. Its second pass finds them in the L2 cache.
const PANEL: usize = 128;
/// Such short runs must be asked for, this many rows ahead.
const AHEAD: usize = 12;

/// Compared as integers, a NaN is the largest magnitude of all.
#[inline(always)]
fn larger(peak: f32, value: f32) -> f32 {
    f32::from_bits(peak.to_bits().max(value.to_bits() & MAGNITUDE))
}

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
    ((value * inverse + dither).clamp(-TOP, TOP) + ROUNDER).to_bits() as u8
}

pub fn rows(x: Matrix, gains: Option<&[f32]>, term: Term, words: &mut [i32], scales: &mut [f32]) {
    let [_, depth] = x.shape();
    let rows = words.par_chunks_mut(pitch(depth)).zip(scales).enumerate();
    rows.with_min_len(TASK.div_ceil(depth)).for_each_init(
        || vec![0.0; 4 * pitch(depth)],
        |values, (row, (words, scale))| {
            vectorized(
                #[inline(always)]
                || {
                    x.row(row).widen_inline(0, &mut values[..depth]);
                    for (value, gain) in values.iter_mut().zip(gains.unwrap_or_default()) {
                        *value *= gain;
                    }
                    if let Some(threshold) = term.threshold() {
                        for value in values.iter_mut() {
                            *value = if value.abs() < threshold { *value } else { 0.0 };
                        }
                    }
                    let magnitudes = values.iter().map(|value| value.to_bits() & MAGNITUDE);
                    let peak = f32::from_bits(magnitudes.fold(0, u32::max));
                    let (codes, inverse) =
                        (bytemuck::cast_slice_mut::<_, u8>(words), inverse(peak));
                    if term == Term::Remainder {
                        for (out, &value) in codes.iter_mut().zip(&*values) {
                            let steps = value * inverse;
                            *out = code(steps - (steps + ROUNDER - ROUNDER), FINER);
                        }
                        *scale = peak / TOP / FINER;
                    } else if term == Term::Dithered {
                        for ((out, &value), place) in
                            codes.iter_mut().zip(&*values).zip(0..depth as u32)
                        {
                            *out = dithered_code(value, inverse, peak, place);
                        }
                        codes[depth..].fill(0);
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

fn panel_peaks(panel: Matrix) -> [f32; PANEL] {
    let ([rows, columns], mut peaks, mut values) = (panel.shape(), [0.0; PANEL], [0.0; PANEL]);
    vectorized(
        #[inline(always)]
        || {
            for row in 0..rows {
                panel.prefetch_row(row + AHEAD);
                panel.row(row).widen_inline(0, &mut values[..columns]);
                for (peak, &value) in peaks.iter_mut().zip(&values) {
                    *peak = larger(*peak, value);
                }
            }
        },
    );
    peaks
}

/// Makes each column of `x` a row of codes. Four rows are joined into words before anything is
/// transposed, which leaves a quarter as many values to move.
pub fn columns(x: Matrix, is_dithered: bool, words: &mut [i32], scales: &mut [f32]) {
    let [depth, _] = x.shape();
    let outputs = words.par_chunks_mut(PANEL * pitch(depth)).zip(scales.par_chunks_mut(PANEL));
    panels(x).zip(outputs).for_each(|(panel, (words, scales))| {
        let peaks = panel_peaks(panel);
        let (inverses, mut values) = (peaks.map(inverse), [0.0; PANEL]);
        for (scale, peak) in scales.iter_mut().zip(peaks) {
            *scale = peak / TOP;
        }
        vectorized(
            #[inline(always)]
            || {
                for first in (0..depth).step_by(PADDING) {
                    let mut joined = [[0; PANEL]; PADDING / 4];
                    for (step, row) in (first..depth).take(PADDING).enumerate() {
                        panel.prefetch_row(row + AHEAD);
                        panel.row(row).widen_inline(0, &mut values[..scales.len()]);
                        let (words, shift) = (&mut joined[step / 4], 8 * (step % 4));
                        for i in 0..PANEL {
                            let code = match is_dithered {
                                true => dithered_code(values[i], inverses[i], peaks[i], row as u32),
                                false => code(values[i], inverses[i]),
                            };
                            words[i] |= i32::from(code) << shift;
                        }
                    }
                    let target = (&mut words[first / 4..], pitch(depth));
                    turn_words((joined.as_flattened(), PANEL), [PADDING / 4, scales.len()], target);
                }
            },
        );
    });
}
