//! A frozen layer with outliers, for a few rows, as in generating a token.
//!
//! That is bound by reading the weight. Its outlier columns are therefore picked from each tile
//! while the integer product has that in the cache, and not in a pass of their own.

use burn::backend::Flex;
use burn::tensor::Tensor;
use burn_flex::FlexTensor;

use super::{codes, rescaled};
use crate::autodiff::{primitive, raw};
use crate::host::integer::FEW_ROWS;
use crate::host::{dense, to_vec};
use crate::int8::Int8Matrix;

/// Sums that run side by side, so that none waits for the addition before it.
const LANES: usize = 4;

/// Whether [`product`] takes `x`.
pub fn suits(x: &Tensor<2>) -> bool {
    x.dims()[0] <= FEW_ROWS && x.clone().try_into_primitive::<Flex>().is_ok()
}

/// (`rest` + the values of `x` that reach `threshold`) · weightᵀ + bias.
pub fn product(
    x: Tensor<2>,
    rest: &Int8Matrix,
    threshold: f32,
    weight: &Int8Matrix,
    bias: Option<Tensor<1>>,
) -> Tensor<2> {
    let (dtype, width) = (x.dtype(), x.dims()[1]);
    let terms_of = |row: &[f32]| {
        let is_outlier = |(_, value): &(usize, f32)| value.abs() >= threshold || value.is_nan();
        let mut terms: Vec<_> = row.iter().copied().enumerate().filter(is_outlier).collect();
        terms.resize(terms.len().next_multiple_of(LANES), (0, 0.0));
        terms
    };
    let terms: Vec<_> = to_vec(floats(x)).chunks(width).map(terms_of).collect();
    let words = |matrix: &Int8Matrix| dense(primitive::<Flex, _>(raw(matrix.words())));
    let (words, scales) =
        ([rest, weight].map(words), [rest, weight].map(|it| to_vec(floats(it.scales()))));
    let rows = codes(&words[1]);
    let output =
        rescaled(words.clone(), &scales, bias.map(floats), dtype, |[row, first], values| {
            for (value, output) in values.iter_mut().zip(first..) {
                let (codes, mut sums): (&[i8], _) =
                    (bytemuck::cast_slice(rows.row(output)), [0.0; LANES]);
                for terms in terms[row].as_chunks::<LANES>().0 {
                    for (sum, &(column, factor)) in sums.iter_mut().zip(terms) {
                        *sum += factor * f32::from(codes[column]);
                    }
                }
                *value += sums.iter().sum::<f32>() * scales[1][output];
            }
        });
    Tensor::from_primitive::<Flex>(output)
}

fn floats<const D: usize>(x: Tensor<D>) -> FlexTensor {
    primitive::<Flex, _>(raw(x))
}
