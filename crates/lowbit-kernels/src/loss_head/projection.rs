//! The head's three products, in floats or in INT8. All give FP32.

use std::ops::Range;

use burn::tensor::{DType, Tensor};

use crate::int8::Term;
use crate::matmul::add_product;
use crate::{Arithmetic, Int8Matrix, MAX_INT8_DEPTH, Operand, Ranks};

/// Rows of the head's weight. They are quantised once, for all chunks of tokens, but transposed for each:
/// beside the logits, a second copy would raise the step's peak.
#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Projection {
    Floats(Operand),
    Codes(Int8Matrix),
}

fn is_int8(arithmetic: Arithmetic, depth: usize) -> bool {
    arithmetic == Arithmetic::Int8 && depth <= MAX_INT8_DEPTH
}

impl Projection {
    pub fn new(weight: Operand, arithmetic: Arithmetic) -> Self {
        match weight.dims().iter().all(|&depth| is_int8(arithmetic, depth)) {
            true => Self::Codes(Int8Matrix::quantize(weight.to_floats())),
            false => Self::Floats(weight),
        }
    }

    pub fn project(&self, x: Tensor<2>) -> Tensor<2> {
        match self {
            Self::Floats(weight) => weight.project(x, DType::F32),
            Self::Codes(codes) => Int8Matrix::quantize(x).product(codes, None, None, DType::F32),
        }
    }

    /// Any `sharers` have the other classes of the same sums.
    pub fn add_pulled_back(
        &self,
        sums: Option<Tensor<2>>,
        grad: Tensor<2>,
        sharers: Option<&dyn Ranks>,
    ) -> Tensor<2> {
        match self {
            Self::Floats(weight) => weight.add_pulled_back(sums, grad),
            Self::Codes(codes) => {
                codes.pull_back_in_int8((grad, Term::Dithered), sums, DType::F32, sharers)
            }
        }
    }
}

/// Some tokens' share in the weight's gradient: their logits' gradient, transposed, times their input.
#[expect(clippy::large_enum_variant, reason = "there is one for each chunk")]
pub enum Share {
    Floats([Tensor<2>; 2]),
    /// Each class has a scale of its own, so a rare one keeps its digits.
    Codes([Int8Matrix; 2]),
}

impl Share {
    pub fn new(grad: Tensor<2>, x: Tensor<2>, arithmetic: Arithmetic) -> Self {
        match is_int8(arithmetic, x.dims()[0]) {
            true => Self::Codes([
                Int8Matrix::dither(grad.transpose()),
                Int8Matrix::quantize(x.transpose()),
            ]),
            false => Self::Floats([grad.transpose(), x]),
        }
    }

    /// That in the rows of some `classes`.
    pub fn of(&self, classes: &Range<usize>) -> Self {
        let (first, count) = (classes.start, classes.len());
        match self {
            Self::Floats([grad, x]) => {
                Self::Floats([grad.clone().narrow(0, first, count), x.clone()])
            }
            Self::Codes([grad, x]) => Self::Codes([grad.rows(first, count), x.clone()]),
        }
    }

    pub fn added_to(self, sums: Option<Tensor<2>>) -> Tensor<2> {
        match self {
            Self::Floats([grad, x]) => add_product(sums, grad, x),
            Self::Codes([grad, x]) => grad.product(&x, None, sums, DType::F32),
        }
    }
}
