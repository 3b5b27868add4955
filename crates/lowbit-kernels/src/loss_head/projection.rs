//! The head's three products, in floats or in INT8. All give FP32.

use std::cell::OnceCell;

use burn::tensor::{DType, Tensor};

use crate::int8::Transposed;
use crate::matmul::add_product;
use crate::{Arithmetic, Int8Matrix, MAX_INT8_DEPTH, Operand};

/// Rows of the head's weight. They are quantised once, for all chunks of tokens.
#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Projection {
    Floats(Operand),
    Codes(Int8Matrix, OnceCell<Transposed>),
}

fn is_int8(arithmetic: Arithmetic, depth: usize) -> bool {
    arithmetic == Arithmetic::Int8 && depth <= MAX_INT8_DEPTH
}

impl Projection {
    pub fn new(weight: Operand, arithmetic: Arithmetic) -> Self {
        match weight.dims().iter().all(|&depth| is_int8(arithmetic, depth)) {
            true => Self::Codes(Int8Matrix::quantize(weight.to_floats()), OnceCell::new()),
            false => Self::Floats(weight),
        }
    }

    pub fn project(&self, x: Tensor<2>) -> Tensor<2> {
        match self {
            Self::Floats(weight) => weight.project(x, DType::F32),
            Self::Codes(codes, _) => Int8Matrix::quantize(x).product(codes, None, None, DType::F32),
        }
    }

    pub fn add_pulled_back(&self, sums: Option<Tensor<2>>, grad: Tensor<2>) -> Tensor<2> {
        match self {
            Self::Floats(weight) => weight.add_pulled_back(sums, grad),
            Self::Codes(codes, turned) => {
                turned.get_or_init(|| codes.transposed()).add_pulled_back(sums, grad)
            }
        }
    }
}

/// `sums + gradᵀ · x`. In INT8 each class has a scale of its own, so a rare one keeps its digits.
pub fn add_weight_gradient(
    sums: Option<Tensor<2>>,
    grad: Tensor<2>,
    x: Tensor<2>,
    arithmetic: Arithmetic,
) -> Tensor<2> {
    if !is_int8(arithmetic, x.dims()[0]) {
        return add_product(sums, grad.transpose(), x);
    }
    let (by_class, by_column) =
        (Int8Matrix::dither(grad.transpose()), Int8Matrix::quantize(x.transpose()));
    by_class.product(&by_column, None, sums, DType::F32)
}
