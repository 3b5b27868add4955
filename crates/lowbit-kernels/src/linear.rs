//! A linear layer, each of whose three products is taken in floats or in INT8.

use burn::tensor::{DType, Tensor};

use crate::autodiff::{is_tracked, raw, with_partial_backward};
use crate::fork::{Skipped, fork};
use crate::int8::{Term, int8_term};
use crate::matmul::weight_and_bias_gradients;
use crate::{Addends, MAX_INT8_DEPTH, Operand, column_sums};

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
    /// By [`int8_matmul`](crate::int8_matmul), or from the codes of a weight that is stored in INT8.
    Int8,
}

/// x · weightᵀ + addends, for `x` of `[rows, in]` and `weight` of `[out, in]`, all of one type.
///
/// An input that is not tracked costs no product going backward, and nothing is kept for it.
pub fn linear(x: Tensor<2>, weight: impl Into<Operand>, addends: impl Into<Addends>) -> Tensor<2> {
    mixed_linear(x, weight, addends, |_, _, _| Arithmetic::Float)
}

/// x · weightᵀ, and `x` for another use, whose gradient is then added by this layer's product. The
/// first result must have a part in any loss that the second has.
pub fn linear_fork(x: Tensor<2>, weight: impl Into<Operand>) -> (Tensor<2>, Tensor<2>) {
    let in_floats = |_, _: &_, _: &_| Arithmetic::Float;
    fork(x, |x, skipped| layer(x, weight.into(), Addends::default(), skipped, in_floats))
}

/// [`linear`], where `choose` is shown each product just before it is taken, with its left operand and
/// its right: the weight, or for the weight's gradient the input.
pub fn mixed_linear(
    x: Tensor<2>,
    weight: impl Into<Operand>,
    addends: impl Into<Addends>,
    choose: impl Fn(LinearProduct, &Tensor<2>, &Operand) -> Arithmetic + Send + 'static,
) -> Tensor<2> {
    layer(x, weight.into(), addends.into(), Skipped::default(), choose)
}

fn layer(
    x: Tensor<2>,
    weight: Operand,
    addends: Addends,
    skipped: Skipped,
    choose: impl Fn(LinearProduct, &Tensor<2>, &Operand) -> Arithmetic + Send + 'static,
) -> Tensor<2> {
    use LinearProduct::{InputGradient, Output, WeightGradient};

    let dtype = x.dtype();
    let is_empty = x.dims().contains(&0) || weight.dims().contains(&0);
    let choose = move |product, lhs: &Tensor<2>, rhs: &Operand| match is_empty {
        true => Arithmetic::Float,
        false => choose(product, lhs, rhs),
    };
    let (values, weights) = (x.clone().inner(), weight.clone().inner());
    let arithmetic = choose(Output, &values, &weights);
    let output = Output.take(arithmetic, values.clone(), &weights, addends.clone(), dtype);

    let (weights, values) =
        (is_tracked(&x).then(|| weight.kept()), weight.is_tracked().then_some(values));
    let ([trains_bias, tracks_matrix], [bias, matrix]) = addends.into_inputs(&output);
    with_partial_backward(output, [x.into_dispatch(), weight.input(), bias, matrix], move |grad| {
        let grad_x = weights.map(|weights| weights()).map(|weights| {
            let (arithmetic, addends) =
                (choose(InputGradient, &grad, &weights), Addends::matrix(skipped.take()));
            InputGradient.take(arithmetic, grad.clone(), &weights, addends, dtype)
        });
        let (mut grad_weight, mut grad_bias) = (None, None);
        if let Some(x) = values {
            let (lhs, rhs) = (grad.clone().transpose(), x.clone().into());
            grad_weight = Some(match choose(WeightGradient, &lhs, &rhs) {
                Arithmetic::Float if trains_bias => {
                    let (of_weight, of_bias) = weight_and_bias_gradients(grad.clone(), x);
                    grad_bias = Some(of_bias);
                    of_weight
                }
                arithmetic => WeightGradient.take(arithmetic, lhs, &rhs, Addends::default(), dtype),
            });
        }
        let grad_bias = grad_bias.or_else(|| trains_bias.then(|| column_sums(grad.clone(), dtype)));
        [
            grad_x.map(raw),
            grad_weight.map(raw),
            grad_bias.map(raw),
            tracks_matrix.then(|| raw(grad)),
        ]
    })
}

impl LinearProduct {
    /// This product of the operands that [`mixed_linear`] shows, plus any `addends`. With those, `dtype` is
    /// that of `lhs`.
    pub fn take(
        self,
        arithmetic: Arithmetic,
        lhs: Tensor<2>,
        rhs: &Operand,
        addends: impl Into<Addends>,
        dtype: DType,
    ) -> Tensor<2> {
        // A longer sum has to go in parts, which `int8_matmul` quantises one by one.
        let stored = rhs.int8().filter(|_| lhs.dims()[1] <= MAX_INT8_DEPTH);
        let addends = addends.into();
        addends.check([lhs.dims()[0], rhs.dims()[usize::from(self != Self::Output)]], dtype);
        let sharers = rhs.sharers(usize::from(self == Self::Output));
        match (arithmetic, self, stored) {
            (Arithmetic::Float, Self::Output, _) => rhs.project_plus(lhs, addends, dtype),
            (Arithmetic::Float, ..) => rhs.pull_back_plus(lhs, addends, dtype),
            (_, Self::Output, Some(codes)) => codes.project_in_int8(lhs, addends, dtype, sharers),
            (_, Self::Output, None) => {
                int8_term([lhs, rhs.to_floats().transpose()], addends, dtype, sharers)
            }
            (_, _, Some(codes)) => {
                codes.pull_back_in_int8((lhs, Term::Whole), addends.matrix, dtype, sharers)
            }
            (_, _, None) => int8_term([lhs, rhs.to_floats()], addends, dtype, sharers),
        }
    }
}
