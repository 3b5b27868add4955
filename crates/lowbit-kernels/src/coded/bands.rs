//! On CubeCL a band of rows is decoded at a time, and goes to the device's own matrix product.

use std::ops::Range;

use burn::tensor::{DType, Tensor};

use crate::host::ranges;
use crate::matmul::{add_product, matmul_plus};
use crate::{Coded, convert, is_gpu};

/// The rows of a coded matrix that a CubeCL device holds in floats at once. A GPU's bands are tall, since
/// each costs launches, and going backward a pass over the sums.
pub fn rows_per_band([rows, columns]: [usize; 2], on_gpu: bool) -> usize {
    let elements: usize = if on_gpu { 1 << 24 } else { 1 << 18 };
    // Tensor cores want the sides of a product aligned.
    elements.div_ceil(columns).next_multiple_of(64).min(rows)
}

/// Each in the type of `x`.
fn bands(codes: &Coded, x: &Tensor<2>) -> impl Iterator<Item = (Range<usize>, Tensor<2>)> {
    let (height, dtype) = (rows_per_band(codes.dims(), is_gpu(&x.device())), x.dtype());
    ranges(codes.dims()[0], height)
        .map(move |run| (run.clone(), codes.rows(&run).dequantize(dtype)))
}

pub fn project(codes: &Coded, x: Tensor<2>, bias: Option<Tensor<1>>, dtype: DType) -> Tensor<2> {
    let part = |(run, weight): (_, Tensor<2>)| {
        let bias = bias.clone().map(|bias| bias.inner().slice([run]));
        matmul_plus(x.clone(), weight.transpose(), bias.into(), dtype)
    };
    let mut parts: Vec<_> = bands(codes, &x).map(part).collect();
    if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(parts, 1) }
}

pub fn pull_back(
    codes: &Coded,
    sums: Option<Tensor<2>>,
    grad: Tensor<2>,
    dtype: DType,
) -> Tensor<2> {
    let sums = bands(codes, &grad).fold(sums, |sums, (run, weight)| {
        Some(add_product(sums, grad.clone().narrow(1, run.start, run.len()), weight))
    });
    convert(sums.expect("a weight has rows"), dtype)
}
