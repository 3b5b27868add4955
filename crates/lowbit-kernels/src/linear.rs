//! A linear layer, each of whose three products is taken in floats or in INT8.

use burn::tensor::Tensor;

use crate::autodiff::{is_tracked, raw, with_partial_backward};
use crate::matmul::matmul_bias;
use crate::{column_sums, int8_matmul, matmul};

/// The products of a linear layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LinearProduct {
    /// The input times the transposed weight.
    Output,
    /// The output's gradient times the weight.
    InputGradient,
    /// The transposed gradient of the output times the input.
    WeightGradient,
}

/// How a product is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Arithmetic {
    /// By [`matmul`], in the operands' type with FP32 sums.
    Float,
    /// By [`int8_matmul`].
    Int8,
}

/// x · weightᵀ + bias, for `x` of `[rows, in]` and `weight` of `[out, in]`, all of one type.
///
/// An input that is not tracked costs no product going backward, and nothing is kept for it.
pub fn linear(x: Tensor<2>, weight: Tensor<2>, bias: Option<Tensor<1>>) -> Tensor<2> {
    mixed_linear(x, weight, bias, |_, _, _| Arithmetic::Float)
}

/// [`linear`], where `choose` is shown each product with its operands just before it is taken.
pub fn mixed_linear(
    x: Tensor<2>,
    weight: Tensor<2>,
    bias: Option<Tensor<1>>,
    choose: impl Fn(LinearProduct, &Tensor<2>, &Tensor<2>) -> Arithmetic + Send + 'static,
) -> Tensor<2> {
    let dtype = x.dtype();
    assert!(
        bias.iter().all(|bias| bias.dtype() == dtype),
        "a layer's input and bias have one type"
    );
    let is_empty = x.dims().contains(&0) || weight.dims().contains(&0);
    let multiply = move |product, lhs: Tensor<2>, rhs: Tensor<2>, bias| match bias {
        _ if !is_empty && choose(product, &lhs, &rhs) == Arithmetic::Int8 => {
            int8_matmul(lhs, rhs, bias, dtype)
        }
        Some(bias) => matmul_bias(lhs, rhs, bias),
        None => matmul(lhs, rhs, dtype),
    };
    let (values, weights) = (x.clone().inner(), weight.clone().inner());
    let output =
        multiply(LinearProduct::Output, values.clone(), weights.clone().transpose(), bias.clone());

    let (weights, values) =
        (is_tracked(&x).then_some(weights), is_tracked(&weight).then_some(values));
    let trains_bias = bias.as_ref().is_some_and(is_tracked);
    let bias = bias.map_or_else(|| raw(output.clone()), Tensor::into_dispatch);
    with_partial_backward(output, [x.into_dispatch(), weight.into_dispatch(), bias], move |grad| {
        let product = |product, lhs, rhs| raw(multiply(product, lhs, rhs, None));
        [
            weights.map(|rhs| product(LinearProduct::InputGradient, grad.clone(), rhs)),
            values.map(|rhs| product(LinearProduct::WeightGradient, grad.clone().transpose(), rhs)),
            trains_bias.then(|| raw(column_sums(grad, dtype))),
        ]
    })
}
