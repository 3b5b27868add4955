//! Products of floats with a matrix that is stored as codes. None makes a float copy of the whole.

mod bands;
mod host;
mod matrix;

use burn::backend::Flex;
use burn::tensor::{DType, Tensor};

pub use bands::rows_per_band;
pub use matrix::Coded;

impl Coded {
    /// `x · selfᵀ + bias` as a tensor of `dtype`, which with a bias is that of `x`.
    pub(crate) fn project(&self, x: Tensor<2>, bias: Option<Tensor<1>>, dtype: DType) -> Tensor<2> {
        let (left, right) = (x.dims(), self.dims());
        assert!(left[1] == right[1], "cannot multiply {left:?} by the transpose of {right:?}");
        assert!(bias.iter().all(|it| it.dims() == [right[0]]), "a bias has one value per column");
        match x.clone().inner().try_into_primitive::<Flex>() {
            Ok(x) => host::project(self, x, bias, dtype),
            Err(_) => bands::project(self, x, bias, dtype),
        }
    }

    /// `sums + grad · self` as a tensor of `dtype`. That and the sums are FP32 if there are any.
    pub(crate) fn pull_back(
        &self,
        sums: Option<Tensor<2>>,
        grad: Tensor<2>,
        dtype: DType,
    ) -> Tensor<2> {
        let (left, right) = (grad.dims(), self.dims());
        assert!(left[1] == right[0], "cannot multiply {left:?} by {right:?}");
        let fits = |sums: &Tensor<2>| sums.dims() == [left[0], right[1]];
        assert!(sums.iter().all(fits), "the product does not fit the sums");
        match grad.clone().inner().try_into_primitive::<Flex>() {
            Ok(grad) => host::pull_back(self, sums, grad, dtype),
            Err(_) => bands::pull_back(self, sums, grad, dtype),
        }
    }
}
