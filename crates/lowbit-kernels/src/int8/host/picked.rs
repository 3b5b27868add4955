//! A frozen layer with outliers, as in generating tokens.
//!
//! That is bound by reading the weight. Its outlier columns are therefore picked from each tile
//! while the integer product has that in the cache, and not in a pass of their own. A row's sum has
//! only its own outliers, so it is the same in any batch.

use burn::backend::Flex;
use burn::tensor::Tensor;
use burn_flex::FlexTensor;

use super::{codes, rescaled, room};
use crate::autodiff::{primitive, raw};
use crate::host::integer::FEW_ROWS;
use crate::host::{dense, math, to_vec};
use crate::int8::Int8Matrix;
use crate::invariance::is_batch_invariant;

/// Sums that run side by side, so that none waits for the addition before it.
const CHAINS: usize = 4;
/// Outputs whose sums are worked out together.
const RUN: usize = 16;

/// Whether [`product`] takes `x`.
pub fn suits(x: &Tensor<2>) -> bool {
    (x.dims()[0] <= FEW_ROWS || is_batch_invariant())
        && x.clone().try_into_primitive::<Flex>().is_ok()
}

/// (`rest` + the values of `x` that reach `threshold`) · weightᵀ + bias. Those lie in `columns`.
pub fn product(
    x: Tensor<2>,
    rest: &Int8Matrix,
    threshold: f32,
    columns: &[usize],
    weight: &Int8Matrix,
    bias: Option<Tensor<1>>,
) -> Tensor<2> {
    let (dtype, width) = (x.dtype(), x.dims()[1]);
    // Each outlier, with its column's place in `columns`.
    let terms_of = |row: &[f32]| {
        let is_outlier = |(_, value): &(usize, f32)| value.abs() >= threshold || value.is_nan();
        let values = columns.iter().map(|&column| row[column]);
        let mut terms: Vec<_> = values.enumerate().filter(is_outlier).collect();
        terms.resize(terms.len().next_multiple_of(CHAINS), (0, 0.0));
        terms
    };
    let terms: Vec<_> = to_vec(floats(x)).chunks(width).map(terms_of).collect();
    let words = |matrix: &Int8Matrix| dense(primitive::<Flex, _>(raw(matrix.words())));
    let (words, scales) =
        ([rest, weight].map(words), [rest, weight].map(|it| to_vec(floats(it.scales()))));
    let rows = codes(&words[1]);
    // The codes of some outputs as `[run][column][output]`.
    let pick = |first: usize, count: usize| {
        let mut picked = vec![[0; RUN]; count.div_ceil(RUN) * columns.len()];
        for output in 0..count {
            let codes: &[i8] = bytemuck::cast_slice(rows.row(first + output));
            for (run, &column) in picked[output / RUN * columns.len()..].iter_mut().zip(columns) {
                run[output % RUN] = codes[column];
            }
        }
        picked
    };
    let output = rescaled(
        words.clone(),
        &scales,
        bias.map(floats),
        room(&words[0], &words[1], dtype),
        #[inline(always)]
        |[row, first], values, _, picked: &mut Option<Vec<_>>| {
            if terms[row].is_empty() {
                return;
            }
            let picked = picked.get_or_insert_with(|| pick(first, values.len()));
            let runs = values.chunks_mut(RUN).zip(scales[1][first..].chunks(RUN));
            for ((values, scales), codes) in runs.zip(picked.chunks_exact(columns.len())) {
                let totals = weighted_sum(&terms[row], codes);
                for ((value, total), scale) in values.iter_mut().zip(totals).zip(scales) {
                    *value += total * scale;
                }
            }
        },
    );
    Tensor::from_primitive::<Flex>(output)
}

#[inline(always)]
fn weighted_sum(terms: &[(usize, f32)], codes: &[[i8; RUN]]) -> [f32; RUN] {
    let mut chains = [[0.0; RUN]; CHAINS];
    for terms in terms.as_chunks::<CHAINS>().0 {
        for (sums, &(column, factor)) in chains.iter_mut().zip(terms) {
            let codes = codes[column];
            *sums = math::lanes(|i| sums[i] + factor * f32::from(codes[i]));
        }
    }
    math::lanes(|i| chains.iter().map(|sums| sums[i]).sum())
}

fn floats<const D: usize>(x: Tensor<D>) -> FlexTensor {
    primitive::<Flex, _>(raw(x))
}
