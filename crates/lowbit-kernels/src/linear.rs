//! A linear layer whose three products accumulate in FP32.

use burn::tensor::Tensor;

use crate::autodiff::{raw, with_backward};
use crate::matmul::matmul_bias;
use crate::{column_sums, matmul};

/// x · weightᵀ + bias, for `x` of `[rows, in]` and `weight` of `[out, in]`, all of one type.
pub fn linear(x: Tensor<2>, weight: Tensor<2>, bias: Option<Tensor<1>>) -> Tensor<2> {
    let dtype = x.dtype();
    let (saved_x, saved_weight) = (x.clone().inner(), weight.clone().inner());
    let (lhs, rhs) = (saved_x.clone(), saved_weight.clone().transpose());
    let backward = move |grad: Tensor<2>| {
        [
            raw(matmul(grad.clone(), saved_weight, dtype)),
            raw(matmul(grad.transpose(), saved_x, dtype)),
        ]
    };
    let (x, weight) = (x.into_dispatch(), weight.into_dispatch());
    let Some(bias) = bias else {
        return with_backward(matmul(lhs, rhs, dtype), [x, weight], backward);
    };
    assert_eq!(bias.dtype(), dtype, "a layer's input and bias have one type");
    let output = matmul_bias(lhs, rhs, bias.clone());
    with_backward(output, [x, weight, bias.into_dispatch()], move |grad| {
        let [grad_x, grad_weight] = backward(grad.clone());
        [grad_x, grad_weight, raw(column_sums(grad, dtype))]
    })
}
