//! Quantising is a kernel of its own, since each operand is read many times. Rescaling is part of
//! the product.

mod encode;
mod product;
mod tiles;

use burn::tensor::DType;

use super::{Int8Kernels, Optional, Outliers};
use crate::cube::*;
pub use tiles::Cores;

/// Sixteen codes, the widest load.
type Words = Vector<i32, Const<4>>;

impl Int8Kernels for CubeBackend {
    fn column_peaks(x: CubeTensor) -> CubeTensor {
        encode::column_peaks(x)
    }

    fn encode_rows(x: CubeTensor, Outliers(threshold): Outliers) -> (CubeTensor, CubeTensor) {
        match (threshold, &x.meta.strides()[..]) {
            (None, &[1, across]) if across > 1 => encode::by_columns(x),
            _ => encode::by_rows(x, threshold),
        }
    }

    fn decode_columns(
        words: CubeTensor,
        scales: CubeTensor,
        columns: CubeTensor,
        dtype: DType,
    ) -> CubeTensor {
        encode::decode(words, scales, columns, dtype)
    }

    fn integer_product(lhs: CubeTensor, rhs: CubeTensor) -> CubeTensor {
        product::multiply(Cores::of(&lhs.client), [lhs, rhs], None, DType::I32)
    }

    fn rescaled_product(
        lhs: CubeTensor,
        rhs: CubeTensor,
        lhs_scales: CubeTensor,
        rhs_scales: CubeTensor,
        bias: Optional<Self>,
        addend: Optional<Self>,
        dtype: DType,
    ) -> CubeTensor {
        let scales = [lhs_scales, rhs_scales];
        let terms = product::Terms { scales, bias: bias.get(), addend: addend.get() };
        product::multiply(Cores::of(&lhs.client), [lhs, rhs], Some(terms), dtype)
    }
}
