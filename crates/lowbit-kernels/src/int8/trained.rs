//! A layer's INT8 products with a weight that is stored as codes, which they take as they are.

use burn::backend::Dispatch;
use burn::tensor::{DType, Tensor};

use super::{Int8Kernels, Int8Matrix, Term};
use crate::autodiff::raw;

impl Int8Matrix {
    /// `x · selfᵀ + bias`. A pretrained model has activations a hundred times their neighbours' size, beside
    /// which those would keep a bit or two. So `x` is two terms of codes, with 15 bits between them.
    pub(crate) fn project_in_int8(
        &self,
        x: Tensor<2>,
        bias: Option<Tensor<1>>,
        dtype: DType,
    ) -> Tensor<2> {
        let term = |term| Self::encode(x.clone(), None, term);
        let fine = term(Term::Remainder).product(self, None, None, DType::F32);
        term(Term::Whole).product(self, bias, Some(fine), dtype)
    }

    /// `grad · self`. Its sums run across the rows, so their scales go into the gradient.
    pub(crate) fn pull_back_in_int8(&self, grad: Tensor<2>, dtype: DType) -> Tensor<2> {
        let [rows, columns] = self.dims();
        let words = Tensor::from_dispatch(Dispatch::transpose_codes(raw(self.words()), columns));
        let ones = Tensor::ones([columns], (&grad.device().inner(), DType::F32));
        let transposed = Self::from_words(words, ones, rows);
        Self::encode(grad, Some(self.scales()), Term::Whole).product(&transposed, None, None, dtype)
    }
}
