//! From floats to codes, and back.

use burn::backend::ops::FloatTensorOps;
use burn::tensor::DType;

use crate::blockwise::MAGNITUDE;
use crate::cube::*;
use crate::int8::{FINER, GOLDEN, LEAST_PEAK, PER_BIT, ROUNDER, TOP, Term, pitch};

/// Rows of which one unit finds a column's peak.
const BAND: usize = 32;
/// Codes that one unit makes of a column: a whole sector of a GPU's cache.
const RUN: usize = 32;

/// Sixteen codes, the widest load.
pub type Words = Vector<i32, Const<4>>;

/// Compared as integers, a NaN is the largest magnitude of all.
#[cube]
fn magnitude(value: f32) -> u32 {
    u32::reinterpret(value) & MAGNITUDE
}

#[cube]
fn inverse(peak: f32) -> f32 {
    select(peak >= LEAST_PEAK, TOP / peak, 0.0f32)
}

/// The code of `value`, as byte number `place` of a word.
#[cube]
fn code(value: f32, inverse: f32, #[comptime] place: usize) -> i32 {
    (i32::reinterpret(value * inverse + ROUNDER) & 0xff) << comptime![8 * place as i32]
}

/// `value` in steps, plus the dither for the `place` in its row.
#[cube]
fn dithered(value: f32, inverse: f32, peak: f32, place: usize) -> f32 {
    let bits = i32::reinterpret((u32::reinterpret(peak) + place as u32) * GOLDEN);
    clamp(value * inverse + f32::cast_from(bits) * PER_BIT, comptime![-TOP], TOP)
}

/// What rounding `value` to a code leaves, in that code's steps. By its bits, since a Vulkan driver may
/// cancel a term that is added and subtracted again.
#[cube]
fn remainder(value: f32, inverse: f32) -> f32 {
    let whole = i32::reinterpret(value * inverse + ROUNDER) - comptime![ROUNDER.to_bits() as i32];
    clamp(value * inverse - f32::cast_from(whole), -0.5f32, 0.5f32)
}

/// A vector of a row, times any gains, with zeros for outliers.
#[cube]
fn kept<X: Float, N: Size>(
    x: &LinearView<'_, Vector<X, N>>,
    gains: &ComptimeOption<Box<[Floats<N>]>>,
    start: usize,
    vector: usize,
    threshold: f32,
    #[comptime] has_threshold: bool,
) -> Floats<N> {
    let mut values = widen(x.read(start + vector));
    #[comptime]
    if let ComptimeOption::Some(gains) = gains {
        values *= gains[vector];
    }
    if has_threshold {
        #[unroll]
        for element in 0..N::value() {
            let is_kept = magnitude(values.extract(element)) < u32::reinterpret(threshold);
            values.insert(element, select(is_kept, values.extract(element), 0.0f32));
        }
    }
    values
}

/// The largest magnitude that a `row` keeps, for each unit of its warp.
#[cube]
fn row_peak<X: Float, N: Size>(
    x: &LinearView<'_, Vector<X, N>>,
    gains: &ComptimeOption<Box<[Floats<N>]>>,
    row: usize,
    vectors: usize,
    threshold: f32,
    #[comptime] has_threshold: bool,
    #[comptime] warp: usize,
) -> f32 {
    let mut largest = 0u32;
    for vector in range_stepped(ABSOLUTE_POS % warp, vectors, warp) {
        let values = kept(x, gains, row * vectors, vector, threshold, has_threshold);
        #[unroll]
        for element in 0..N::value() {
            largest = max(largest, magnitude(values.extract(element)));
        }
    }
    f32::reinterpret(warp_max::<u32>(largest, warp))
}

/// One warp per row.
#[cube(launch, address_type = "dynamic")]
fn row_peaks_kernel<X: Float, N: Size>(
    x: LinearView<'_, Vector<X, N>>,
    gains: ComptimeOption<Box<[Floats<N>]>>,
    mut peaks: LinearViewMut<'_, f32>,
    vectors: usize,
    threshold: f32,
    #[comptime] has_threshold: bool,
    #[comptime] warp: usize,
    #[define(X)] _type: ElemType,
) {
    let row = ABSOLUTE_POS / warp;
    if !peaks.is_in_bounds(row) {
        terminate!();
    }
    let peak = row_peak(&x, &gains, row, vectors, threshold, has_threshold, warp);
    if ABSOLUTE_POS.is_multiple_of(warp) {
        peaks.write(row, peak);
    }
}

/// One warp per row, which it reads twice unless it is given the `peaks`.
#[cube(launch, address_type = "dynamic")]
fn encode_rows_kernel<X: Float, N: Size>(
    x: LinearView<'_, Vector<X, N>>,
    gains: ComptimeOption<Box<[Floats<N>]>>,
    peaks: ComptimeOption<Box<[f32]>>,
    words: &mut [i32],
    mut scales: LinearViewMut<'_, f32>,
    vectors: usize,
    pitch: usize,
    threshold: f32,
    #[comptime] has_threshold: bool,
    #[comptime] is_remainder: bool,
    #[comptime] is_dithered: bool,
    #[comptime] per_word: usize,
    #[comptime] warp: usize,
    #[define(X)] _type: ElemType,
) {
    let (row, unit) = (ABSOLUTE_POS / warp, ABSOLUTE_POS % warp);
    if !scales.is_in_bounds(row) {
        terminate!();
    }
    #[comptime]
    let peak = match &peaks {
        ComptimeOption::Some(peaks) => peaks[row],
        ComptimeOption::None => row_peak(&x, &gains, row, vectors, threshold, has_threshold, warp),
    };
    let inverse = inverse(peak);
    for index in range_stepped(unit, pitch, warp) {
        let mut word = 0i32;
        #[unroll]
        for part in 0..per_word {
            if index * per_word + part < vectors {
                let vector = index * per_word + part;
                let values = kept(&x, &gains, row * vectors, vector, threshold, has_threshold);
                #[unroll]
                for element in 0..comptime![4 / per_word] {
                    let place = comptime![part * 4 / per_word + element];
                    let value = values.extract(element);
                    if is_remainder {
                        word |= code(remainder(value, inverse), FINER, place);
                    } else if is_dithered {
                        word |=
                            code(dithered(value, inverse, peak, 4 * index + place), 1.0f32, place);
                    } else {
                        word |= code(value, inverse, place);
                    }
                }
            }
        }
        words[row * pitch + index] = word;
    }
    if unit == 0 {
        scales.write(row, peak / comptime![if is_remainder { TOP * FINER } else { TOP }]);
    }
}

/// One unit per column of each band, so that neighbouring units read neighbouring elements.
#[cube(launch, address_type = "dynamic")]
fn band_peaks_kernel<X: Float>(
    x: LinearView<'_, X>,
    mut peaks: LinearViewMut<'_, f32>,
    rows: usize,
    columns: usize,
    #[define(X)] _type: ElemType,
) {
    if !peaks.is_in_bounds(ABSOLUTE_POS) {
        terminate!();
    }
    let (first, column) = (ABSOLUTE_POS / columns * BAND, ABSOLUTE_POS % columns);
    let mut largest = 0u32;
    for row in first..min(rows, first + BAND) {
        largest = max(largest, magnitude(f32::cast_from(x.read(row * columns + column))));
    }
    peaks.write(ABSOLUTE_POS, f32::reinterpret(largest));
}

/// One unit per run of each column, in the same order.
#[cube(launch, address_type = "dynamic")]
fn encode_columns_kernel<X: Float>(
    x: LinearView<'_, X>,
    peaks: &[f32],
    words: &mut [Words],
    scales: &mut [f32],
    depth: usize,
    columns: usize,
    runs: usize,
    #[comptime] is_dithered: bool,
    #[define(X)] _type: ElemType,
) {
    let (run, column) = (ABSOLUTE_POS / columns, ABSOLUTE_POS % columns);
    if run >= runs {
        terminate!();
    }
    let inverse = inverse(peaks[column]);
    for half in 0..RUN / 16 {
        let mut vector = Words::new(0i32);
        #[unroll]
        for step in 0..16usize {
            let row = run * RUN + half * 16 + step;
            let value = f32::cast_from(x.read(min(row, depth - 1) * columns + column));
            let steps = if is_dithered {
                dithered(value, inverse, peaks[column], row)
            } else {
                value * inverse
            };
            let byte = code(select(row < depth, steps, 0.0f32), 1.0f32, comptime![step % 4]);
            vector.insert(comptime![step / 4], vector.extract(comptime![step / 4]) | byte);
        }
        words[(column * runs + run) * (RUN / 16) + half] = vector;
    }
    if run == 0 {
        scales[column] = peaks[column] / TOP;
    }
}

#[cube(launch, address_type = "dynamic")]
fn decode_kernel<O: Float>(
    words: LinearView<'_, i32>,
    scales: LinearView<'_, f32>,
    columns: LinearView<'_, i32>,
    mut output: LinearViewMut<'_, O>,
    pitch: usize,
    #[define(O)] _type: ElemType,
) {
    if !output.is_in_bounds(ABSOLUTE_POS) {
        terminate!();
    }
    let (row, column) =
        (ABSOLUTE_POS / columns.shape(), columns.read(ABSOLUTE_POS % columns.shape()));
    let byte = words.read(row * pitch + column as usize / 4) >> (8 * (column & 3)) & 0xff;
    output
        .write(ABSOLUTE_POS, O::cast_from(f32::cast_from((byte ^ 0x80) - 0x80) * scales.read(row)));
}

fn words_and_scales(x: &CubeTensor) -> (CubeTensor, CubeTensor) {
    let rows = x.meta.shape()[0];
    (empty(x, [rows, pitch(row_length(x))], DType::I32), empty(x, [rows], DType::F32))
}

pub fn row_peaks(x: CubeTensor, gains: Option<CubeTensor>, term: Term) -> CubeTensor {
    let (peaks, width) = (empty(&x, [x.meta.shape()[0]], DType::F32), vector_width(&[&x]).min(4));
    let grid = Grid::warps(len(&peaks), &[&x]);
    launch!(row_peaks_kernel[grid](
        width,
        view(&x),
        gains.map(|gains| buffer(&dense(gains))).into(),
        view(&peaks),
        row_length(&x) / width,
        term.threshold().unwrap_or_default(),
        term.threshold().is_some(),
        grid.warp,
        element(&x),
    ));
    peaks
}

pub fn by_rows(
    x: CubeTensor,
    [gains, peaks]: [Option<CubeTensor>; 2],
    term: Term,
) -> (CubeTensor, CubeTensor) {
    // With strides, these variants spill registers.
    let x = if term == Term::Dithered || peaks.is_some() { dense(x) } else { x };
    let ((words, scales), width) = (words_and_scales(&x), vector_width(&[&x]).min(4));
    let grid = Grid::warps(len(&scales), &[&x, &words]);
    launch!(encode_rows_kernel[grid](
        width,
        view(&x),
        gains.map(|gains| buffer(&dense(gains))).into(),
        peaks.map(|peaks| buffer(&dense(peaks))).into(),
        buffer(&words),
        view(&scales),
        row_length(&x) / width,
        row_length(&words),
        term.threshold().unwrap_or_default(),
        term.threshold().is_some(),
        term == Term::Remainder,
        term == Term::Dithered,
        4 / width,
        grid.warp,
        element(&x),
    ));
    (words, scales)
}

pub fn column_peaks(mut x: CubeTensor) -> CubeTensor {
    loop {
        let (rows, columns) = (len(&x) / row_length(&x), row_length(&x));
        let peaks = match rows.div_ceil(BAND) {
            1 => empty(&x, [columns], DType::F32),
            bands => empty(&x, [bands, columns], DType::F32),
        };
        let grid = Grid::units(len(&peaks), &[&x, &peaks]);
        launch!(band_peaks_kernel[grid](view(&x), view(&peaks), rows, columns, element(&x)));
        if rows <= BAND {
            return peaks;
        }
        x = peaks;
    }
}

/// For a matrix that is stored by columns.
pub fn by_columns(
    x: CubeTensor,
    peaks: Option<CubeTensor>,
    term: Term,
) -> (CubeTensor, CubeTensor) {
    let ((words, scales), depth) = (words_and_scales(&x), row_length(&x));
    let (stored, runs) = (CubeBackend::float_swap_dims(x, 0, 1), 4 * pitch(depth) / RUN);
    let peaks = peaks.map_or_else(|| column_peaks(stored.clone()), dense);
    let grid = Grid::units(runs * len(&scales), &[&stored, &words]);
    launch!(encode_columns_kernel[grid](
        view(&stored),
        buffer(&peaks),
        buffer(&words),
        buffer(&scales),
        depth,
        len(&scales),
        runs,
        term == Term::Dithered,
        element(&stored),
    ));
    (words, scales)
}

pub fn decode(
    words: CubeTensor,
    scales: CubeTensor,
    columns: CubeTensor,
    dtype: DType,
) -> CubeTensor {
    let output = empty(&words, [len(&scales), len(&columns)], dtype);
    let grid = Grid::units(len(&output), &[&words, &output]);
    launch!(decode_kernel[grid](
        view(&words),
        view(&scales),
        view(&columns),
        view(&output),
        row_length(&words),
        element(&output),
    ));
    output
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let x = gpu.floats([8192, 768]);
    by_rows(x.clone(), [None, None], Term::Whole);
    by_rows(x.clone(), [None, Some(row_peaks(x.clone(), None, Term::Whole))], Term::Whole);
    by_rows(x.clone(), [None, None], Term::Remainder);
    by_rows(x.clone(), [Some(gpu.tensor([768], DType::F32)), None], Term::Dithered);
    by_columns(x.clone(), None, Term::Dithered);
    let (words, scales) = by_rows(x, [None, None], Term::Below(6.0));
    decode(words, scales, gpu.tensor([12], DType::I32), gpu.dtype);
});
