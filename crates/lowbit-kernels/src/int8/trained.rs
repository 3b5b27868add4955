//! A layer's INT8 products with a weight that is stored as codes, which they take as they are.

use burn::backend::Dispatch;
use burn::tensor::{DType, Tensor};

use super::{Int8Kernels, Int8Matrix, Term};
use crate::autodiff::raw;
use crate::{Addends, Ranks};

impl Int8Matrix {
    /// `x · selfᵀ + addends`. A pretrained model has activations a hundred times their neighbours' size, beside
    /// which those would keep a bit or two. So `x` is two terms of codes, with 15 bits between them.
    pub(crate) fn project_in_int8(
        &self,
        x: Tensor<2>,
        Addends { bias, matrix }: Addends,
        dtype: DType,
        sharers: Option<&dyn Ranks>,
    ) -> Tensor<2> {
        let term = |term| Self::encode(x.clone(), None, term, sharers);
        let fine = term(Term::Remainder).product(self, None, matrix, DType::F32);
        term(Term::Whole).product(self, bias, Some(fine), dtype)
    }

    /// `sums + grad · self`, from that `term` of `grad`.
    pub(crate) fn pull_back_in_int8(
        &self,
        (grad, term): (Tensor<2>, Term),
        sums: Option<Tensor<2>>,
        dtype: DType,
        sharers: Option<&dyn Ranks>,
    ) -> Tensor<2> {
        let grad = Self::encode(grad, Some(self.scales()), term, sharers);
        grad.product(&self.transposed_codes(), None, sums, dtype)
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
