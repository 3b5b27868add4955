//! FP32 sums of 16-bit tensors, in a fixed order and with no FP32 copy of the input.

#[cfg(feature = "cubecl")]
mod cube;
mod host;
mod squares;

#[cfg(feature = "cubecl")]
use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{DType, Tensor};

use crate::autodiff::raw;
pub use squares::SquareSums;

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
pub(crate) trait ReduceKernels: Backend {
    #[fusion(meta = |x, dtype| TensorSpec::new([x.shape[1]].into(), *dtype))]
    fn sum_columns(x: FloatTensor<Self>, dtype: DType) -> FloatTensor<Self>;
}

/// The FP32 sum down each column of `[rows, columns]`, rounded to `dtype`. Not differentiable.
pub fn column_sums(x: Tensor<2>, dtype: DType) -> Tensor<1> {
    Tensor::from_dispatch(Dispatch::sum_columns(raw(x), dtype))
}
