//! A layer's INT8 products with a weight that is stored as codes, which they take as they are.

use burn::backend::Dispatch;
use burn::tensor::{DType, Tensor};

use super::{Int8Kernels, Int8Matrix, Term};
use crate::Addends;
use crate::autodiff::raw;

impl Int8Matrix {
    /// `x · selfᵀ + addends`. A pretrained model has activations a hundred times their neighbours' size, beside
    /// which those would keep a bit or two. So `x` is two terms of codes, with 15 bits between them.
    pub(crate) fn project_in_int8(
        &self,
        x: Tensor<2>,
        Addends { bias, matrix }: Addends,
        dtype: DType,
    ) -> Tensor<2> {
        let term = |term| Self::encode(x.clone(), None, term);
        let fine = term(Term::Remainder).product(self, None, matrix, DType::F32);
        term(Term::Whole).product(self, bias, Some(fine), dtype)
    }

    /// `grad · self + addends`.
    pub(crate) fn pull_back_in_int8(
        &self,
        grad: Tensor<2>,
        addends: Addends,
        dtype: DType,
    ) -> Tensor<2> {
        let Transposed { codes, gains } = self.transposed();
        Self::encode(grad, Some(gains), Term::Whole).product(
            &codes,
            addends.bias,
            addends.matrix,
            dtype,
        )
    }

    pub(crate) fn transposed(&self) -> Transposed {
        let [rows, columns] = self.dims();
        let words: Tensor<2, _> =
            Tensor::from_dispatch(Dispatch::transpose_codes(raw(self.words()), columns));
        let ones = Tensor::ones([columns], (&words.device(), DType::F32));
        Transposed { codes: Self::from_words(words, ones, rows), gains: self.scales() }
    }
}

/// A weight's codes for the input's gradient. Those sums run across its rows, so the rows' scales go into the
/// gradient.
pub(crate) struct Transposed {
    codes: Int8Matrix,
    gains: Tensor<1>,
}

impl Transposed {
    /// `sums + grad · weight` in FP32, with `grad` [dithered](Int8Matrix::dither).
    pub fn add_pulled_back(&self, sums: Option<Tensor<2>>, grad: Tensor<2>) -> Tensor<2> {
        let grad = Int8Matrix::encode(grad, Some(self.gains.clone()), Term::Dithered);
        grad.product(&self.codes, None, sums, DType::F32)
    }
}
