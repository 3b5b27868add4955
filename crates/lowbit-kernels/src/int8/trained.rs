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
        let Addends { bias, matrix } = addends;
        let grad = Self::encode(grad, Some(self.scales()), Term::Whole);
        grad.product(&self.transposed_codes(), bias, matrix, dtype)
    }

    /// `sums + grad · self` in FP32, with `grad` [dithered](Self::dither).
    pub(crate) fn add_dithered_pull_back(
        &self,
        sums: Option<Tensor<2>>,
        grad: Tensor<2>,
    ) -> Tensor<2> {
        let grad = Self::encode(grad, Some(self.scales()), Term::Dithered);
        grad.product(&self.transposed_codes(), None, sums, DType::F32)
    }

    /// For the input's gradient. Those sums run across the rows, so the rows' scales go into the gradient.
    fn transposed_codes(&self) -> Self {
        let [rows, columns] = self.dims();
        let words: Tensor<2, _> =
            Tensor::from_dispatch(Dispatch::transpose_codes(raw(self.words()), columns));
        let ones = Tensor::ones([columns], (&words.device(), DType::F32));
        Self::from_words(words, ones, rows)
    }
}
