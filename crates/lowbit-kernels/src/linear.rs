//! A linear layer, each of whose three products is taken in floats or in INT8.

use burn::tensor::{DType, Tensor};

use crate::autodiff::{is_tracked, raw, with_partial_backward};
use crate::{MAX_INT8_DEPTH, Operand, column_sums, int8_matmul};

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
    /// By [`matmul`](crate::matmul), in the operands' type with FP32 sums.
    Float,
    /// By [`int8_matmul`], or from the codes of a weight that is stored in INT8.
    Int8,
}

/// x · weightᵀ + bias, for `x` of `[rows, in]` and `weight` of `[out, in]`, all of one type.
///
/// An input that is not tracked costs no product going backward, and nothing is kept for it.
pub fn linear(x: Tensor<2>, weight: impl Into<Operand>, bias: Option<Tensor<1>>) -> Tensor<2> {
    mixed_linear(x, weight, bias, |_, _, _| Arithmetic::Float)
}

/// [`linear`], where `choose` is shown each product just before it is taken, with its left operand and
/// its right: the weight, or for the weight's gradient the input.
pub fn mixed_linear(
    x: Tensor<2>,
    weight: impl Into<Operand>,
    bias: Option<Tensor<1>>,
    choose: impl Fn(LinearProduct, &Tensor<2>, &Operand) -> Arithmetic + Send + 'static,
) -> Tensor<2> {
    let (weight, dtype) = (weight.into(), x.dtype());
    assert!(
        bias.iter().all(|bias| bias.dtype() == dtype),
        "a layer's input and bias have one type"
    );
    let is_empty = x.dims().contains(&0) || weight.dims().contains(&0);
    let multiply = move |product: LinearProduct, lhs: Tensor<2>, rhs: Operand, bias| {
        let arithmetic = if is_empty { Arithmetic::Float } else { choose(product, &lhs, &rhs) };
        product.take(arithmetic, lhs, &rhs, bias, dtype)
    };
    let (values, weights) = (x.clone().inner(), weight.clone().inner());
    let output = multiply(LinearProduct::Output, values.clone(), weights.clone(), bias.clone());

    let (weights, values) =
        (is_tracked(&x).then_some(weights), weight.is_tracked().then_some(values));
    let trains_bias = bias.as_ref().is_some_and(is_tracked);
    let bias = bias.map_or_else(|| raw(output.clone()), Tensor::into_dispatch);
    with_partial_backward(output, [x.into_dispatch(), weight.input(), bias], move |grad| {
        let product = |product, lhs, rhs| raw(multiply(product, lhs, rhs, None));
        [
            weights.map(|rhs| product(LinearProduct::InputGradient, grad.clone(), rhs)),
            values.map(|x| {
                product(LinearProduct::WeightGradient, grad.clone().transpose(), x.into())
            }),
            trains_bias.then(|| raw(column_sums(grad, dtype))),
        ]
    })
}

impl LinearProduct {
    /// This product of the operands that [`mixed_linear`] shows, plus an output's `bias`.
    pub fn take(
        self,
        arithmetic: Arithmetic,
        lhs: Tensor<2>,
        rhs: &Operand,
        bias: Option<Tensor<1>>,
        dtype: DType,
    ) -> Tensor<2> {
        // A longer sum has to go in parts, which `int8_matmul` quantises one by one.
        let stored = rhs.int8().filter(|_| lhs.dims()[1] <= MAX_INT8_DEPTH);
        match (arithmetic, self, bias) {
            (Arithmetic::Float, Self::Output, Some(bias)) => rhs.project_with_bias(lhs, bias),
            (Arithmetic::Float, Self::Output, None) => rhs.project(lhs, dtype),
            (Arithmetic::Float, ..) => rhs.pull_back(lhs, dtype),
            (Arithmetic::Int8, Self::Output, bias) => match stored {
                Some(codes) => codes.project_in_int8(lhs, bias, dtype),
                None => int8_matmul(lhs, rhs.to_floats().transpose(), bias, dtype),
            },
            (Arithmetic::Int8, ..) => match stored {
                Some(codes) => codes.pull_back_in_int8(lhs, dtype),
                None => int8_matmul(lhs, rhs.to_floats(), None, dtype),
            },
        }
    }
}
