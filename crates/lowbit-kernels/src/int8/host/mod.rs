//! Threads take tiles of the output, and rescale each row of sums as it leaves the registers.

mod decoder;
mod encode;
pub mod picked;
mod transpose;

use burn::backend::Flex;
use burn::tensor::DType;
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::{Int8Kernels, Optional, Term, pitch};
use crate::host::integer::{self, Codes};
use crate::host::product::Work;
use crate::host::{
    Floats, FloatsMut, Matrix, MatrixMut, Rows, by_rows, dense, empty, math, row_length, slice_mut,
    to_vec, vectorized, with_dense_runs,
};

/// An output's row is asked for so many rows before it is finished: a panel of sums.
const AHEAD: usize = 6;

/// `x` with dense rows, or as it is if it has dense columns and `may_go_by_columns`; and which of the two.
fn arranged(x: FlexTensor, may_go_by_columns: bool) -> (FlexTensor, bool) {
    let x = with_dense_runs(if may_go_by_columns { x } else { dense(x) });
    let by_columns = may_go_by_columns && !Matrix::in_batch(&x, 0).has_dense_rows();
    (x, by_columns)
}

impl Int8Kernels for Flex {
    fn column_peaks(x: FlexTensor) -> FlexTensor {
        let (mut peaks, x) = (empty([row_length(&x)].into(), DType::F32), dense(x));
        encode::column_peaks(Matrix::new(Floats::of(&x), row_length(&x)), slice_mut(&mut peaks));
        peaks
    }

    fn row_peaks(x: FlexTensor, gains: Optional<Self>, term: Term) -> FlexTensor {
        let gains = gains.get().map(to_vec);
        let (x, by_columns) = arranged(x, term.suits_columns() && gains.is_none());
        let x = Matrix::in_batch(&x, 0);
        let mut peaks = empty([x.shape()[0]].into(), DType::F32);
        match by_columns {
            true => encode::column_peaks(x.transposed(), slice_mut(&mut peaks)),
            false => encode::row_peaks(x, gains.as_deref(), term, slice_mut(&mut peaks)),
        }
        peaks
    }

    fn encode_rows(
        x: FlexTensor,
        gains: Optional<Self>,
        peaks: Optional<Self>,
        term: Term,
    ) -> (FlexTensor, FlexTensor) {
        let [gains, peaks] = [gains, peaks].map(|it| it.get().map(to_vec));
        let (x, by_columns) = arranged(x, term.suits_columns() && gains.is_none());
        let (x, peaks) = (Matrix::in_batch(&x, 0), peaks.as_deref());
        let [rows, depth] = x.shape();
        let mut words = empty([rows, pitch(depth)].into(), DType::I32);
        let mut scales = empty([rows].into(), DType::F32);
        if by_columns {
            let encode = if term == Term::Dithered {
                encode::columns::<true>
            } else {
                encode::columns::<false>
            };
            encode(x.transposed(), peaks, slice_mut(&mut words), slice_mut(&mut scales));
        } else {
            let given = [gains.as_deref(), peaks];
            encode::rows(x, given, term, slice_mut(&mut words), slice_mut(&mut scales));
        }
        (words, scales)
    }

    fn transpose_codes(words: FlexTensor, columns: usize) -> FlexTensor {
        let words = dense(words);
        let mut output = empty([columns, pitch(codes(&words).count())].into(), DType::I32);
        transpose::transpose(codes(&words), slice_mut(&mut output));
        output
    }

    fn decode_columns(
        words: FlexTensor,
        scales: FlexTensor,
        columns: FlexTensor,
        dtype: DType,
    ) -> FlexTensor {
        let (words, scales, columns) = (dense(words), to_vec(scales), dense(columns));
        let columns: &[i32] = columns.as_slice().expect("indices are dense I32");
        let (words, mut output) =
            (codes(&words), empty([scales.len(), columns.len()].into(), dtype));
        by_rows(
            [Rows::write(&mut output, columns.len())],
            #[inline(always)]
            |row, [values], _| {
                let codes: &[i8] = bytemuck::cast_slice(words.row(row));
                for (value, &column) in values.iter_mut().zip(columns) {
                    *value = f32::from(codes[column as usize]);
                }
                math::multiply(values, scales[row]);
            },
        );
        output
    }

    fn integer_product(lhs: FlexTensor, rhs: FlexTensor) -> FlexTensor {
        let output = room(&lhs, &rhs, DType::I32);
        multiply(lhs, rhs, output, |_, sums, _, (), output| {
            output.into_bytes().copy_from_slice(bytemuck::cast_slice(sums));
        })
    }

    fn rescaled_product(
        lhs: FlexTensor,
        rhs: FlexTensor,
        lhs_scales: FlexTensor,
        rhs_scales: FlexTensor,
        bias: Optional<Self>,
        addend: Optional<Self>,
        dtype: DType,
    ) -> FlexTensor {
        let (scales, addend) = ([lhs_scales, rhs_scales].map(to_vec), addend.get().map(dense));
        let (is_in_place, width) = (
            addend.as_ref().is_some_and(|it| it.dtype() == dtype && it.is_unique()),
            scales[1].len(),
        );
        let (output, addend) = match addend {
            Some(addend) if is_in_place => (addend, None),
            addend => (room(&lhs, &rhs, dtype), addend),
        };
        let addend = addend.as_ref().map(Floats::of);
        rescaled(
            [lhs, rhs],
            &scales,
            bias.get(),
            output,
            #[inline(always)]
            |[row, first], values, output, terms: &mut Vec<f32>| {
                terms.resize(values.len(), 0.0);
                match addend {
                    Some(addend) => {
                        addend.prefetch((row + AHEAD) * width + first, values.len());
                        addend.widen_inline(row * width + first, terms);
                    }
                    None if is_in_place => output.widen_inline(0, terms),
                    None => return,
                }
                math::add(values, terms);
            },
        )
    }
}

fn room(lhs: &FlexTensor, rhs: &FlexTensor, dtype: DType) -> FlexTensor {
    empty([lhs, rhs].map(|words| words.layout().shape()[0]).into(), dtype)
}

/// `add(place, values, output, kept)` has its turn on each run of a row, between the scales and the bias.
fn rescaled<K: Default>(
    [lhs, rhs]: [FlexTensor; 2],
    [left, right]: &[Vec<f32>; 2],
    bias: Option<FlexTensor>,
    output: FlexTensor,
    add: impl Fn([usize; 2], &mut [f32], Floats, &mut K) + Sync,
) -> FlexTensor {
    let bias = bias.map(to_vec);
    multiply(lhs, rhs, output, |[row, first], sums, values, kept, mut output| {
        let left = left[row];
        vectorized(
            #[inline(always)]
            || {
                // One scale at a time: their product may leave FP32's range.
                for ((value, &sum), right) in values.iter_mut().zip(sums).zip(&right[first..]) {
                    *value = sum as f32 * left * right;
                }
                add([row, first], values, output.as_floats(), kept);
                if let Some(bias) = &bias {
                    math::add(values, &bias[first..]);
                }
                output.narrow_inline(0, values);
            },
        );
    })
}

fn codes(words: &FlexTensor) -> Codes<'_> {
    Codes { words: words.as_slice().expect("words are dense I32"), pitch: row_length(words) }
}

/// Calls `finish(place, sums, scratch, kept, output)` for each run of a row, which starts at
/// `place`. The runs of a tile have the same columns, and share `kept`.
fn multiply<K: Default>(
    lhs: FlexTensor,
    rhs: FlexTensor,
    mut output: FlexTensor,
    finish: impl Fn([usize; 2], &[i32], &mut [f32], &mut K, FloatsMut) + Sync,
) -> FlexTensor {
    let (lhs, rhs, kernel) = (dense(lhs), dense(rhs), integer::best());
    let (lhs, rhs) = (codes(&lhs), codes(&rhs));
    let (rows, columns) = (lhs.count(), rhs.count());
    let dtype = output.dtype();
    // A word takes about as long as a float does.
    let work = Work { products: 1, rows, columns, depth: lhs.pitch };
    let shape = work.best_tile(rayon::current_num_threads(), kernel.columns(), kernel.depth());

    let data = match dtype {
        DType::I32 => {
            FloatsMut::new(bytemuck::cast_slice_mut(slice_mut::<i32>(&mut output)), dtype)
        }
        _ => FloatsMut::of(&mut output),
    };
    let tiles: Vec<_> = MatrixMut::new(data, columns).tiles(shape).collect();
    tiles.into_par_iter().with_max_len(1).for_each(|(mut tile, [rows, columns])| {
        let (mut scratch, mut kept) = (vec![0.0; columns.len()], K::default());
        kernel.multiply(lhs.rows(rows.clone()), rhs.rows(columns.clone()), &mut |row, sums| {
            tile.prefetch_row(row + AHEAD);
            finish([rows.start + row, columns.start], sums, &mut scratch, &mut kept, tile.row(row));
        });
    });
    output
}
