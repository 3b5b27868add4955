//! The host's products decode a weight as they pack it, in the L1 cache.

use burn::backend::Flex;
use burn::tensor::{DType, Tensor};
use burn_flex::FlexTensor;

use crate::Coded;
use crate::autodiff::{primitive, raw};
use crate::host::product::{Product, Start};
use crate::host::{Floats, FloatsMut, Matrix, MatrixMut, dense, empty, row_length, to_vec};
use crate::invariance::is_batch_invariant;
use crate::matmul::host::run;

pub fn project(codes: &Coded, x: FlexTensor, bias: Option<Tensor<1>>, dtype: DType) -> Tensor<2> {
    let bias = bias.map(|bias| to_vec(primitive::<Flex, _>(raw(bias))));
    let start = Start::bias(bias.as_deref());
    let output = empty([x.layout().shape()[0], codes.dims()[0]].into(), dtype);
    multiply(codes, x, start, output, |Product { lhs, rhs, start, output }| {
        let product = Product { lhs, rhs: rhs.transposed(), start, output };
        if is_batch_invariant() { product.run_as_dots() } else { run(vec![product]) }
    })
}

pub fn pull_back(
    codes: &Coded,
    sums: Option<Tensor<2>>,
    grad: FlexTensor,
    dtype: DType,
) -> Tensor<2> {
    let (start, output) = match sums {
        Some(sums) => (Start::Output, dense(primitive::<Flex, _>(raw(sums)))),
        None => (Start::ZERO, empty([grad.layout().shape()[0], codes.dims()[1]].into(), dtype)),
    };
    multiply(codes, grad, start, output, |product| run(vec![product]))
}

/// `take` is given the weight as it is stored.
fn multiply(
    codes: &Coded,
    lhs: FlexTensor,
    start: Start,
    mut result: FlexTensor,
    take: impl FnOnce(Product),
) -> Tensor<2> {
    if result.layout().num_elements() > 0 {
        let (lhs, columns) = (dense(lhs), row_length(&result));
        let lhs = Matrix::new(Floats::of(&lhs), row_length(&lhs));
        let output = MatrixMut::new(FloatsMut::of(&mut result), columns);
        let with = |rhs: Matrix| take(Product { lhs, rhs, start, output });
        match codes {
            Coded::Int8(matrix) => matrix.on_host(with),
            Coded::Nf4(matrix) => matrix.on_host(with),
        }
    }
    Tensor::from_primitive::<Flex>(result)
}
