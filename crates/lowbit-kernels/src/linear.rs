//! A linear layer whose three products accumulate in FP32.

use burn::tensor::Tensor;

use crate::autodiff::{raw, with_backward};
use crate::matmul::matmul_bias;
use crate::{column_sums, matmul};

/// x · weightᵀ + bias, for `x` of `[rows, in]` and `weight` of `[out, in]`, all of one type.
pub fn linear(x: Tensor<2>, weight: Tensor<2>, bias: Tensor<1>) -> Tensor<2> {
    let dtype = x.dtype();
    assert_eq!(bias.dtype(), dtype, "a layer's input and bias have one type");
    let (saved_x, saved_weight) = (x.clone().inner(), weight.clone().inner());
    let output = matmul_bias(saved_x.clone(), saved_weight.clone().transpose(), bias.clone());
    let inputs = [x.into_dispatch(), weight.into_dispatch(), bias.into_dispatch()];
    with_backward(output, inputs, move |grad| {
        [
            raw(matmul(grad.clone(), saved_weight, dtype)),
            raw(matmul(grad.clone().transpose(), saved_x, dtype)),
            raw(column_sums(grad, dtype)),
        ]
    })
}
