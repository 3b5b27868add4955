//! Cross-entropy and its gradient, in one visit to each row of logits.

#[cfg(feature = "cubecl")]
mod cube;
mod host;

#[cfg(feature = "cubecl")]
use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{DType, Int, IntDType, Tensor};

use crate::autodiff::raw;

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait CrossEntropyKernels: Backend {
    #[fusion(meta = |logits, targets, _, dtype| (
        TensorSpec::new(targets.shape.clone(), DType::F32),
        TensorSpec::new(logits.shape.clone(), *dtype),
    ))]
    fn cross_entropy_rows(
        logits: FloatTensor<Self>,
        targets: IntTensor<Self>,
        gain: f32,
        dtype: DType,
    ) -> (FloatTensor<Self>, FloatTensor<Self>);
}

/// For FP32 `[rows, classes]` logits: each row's FP32 loss, and gain · (softmax − one-hot) as a
/// tensor of `dtype`. A target that names no class gives a NaN loss.
pub(crate) fn cross_entropy(
    logits: Tensor<2>,
    targets: Tensor<1, Int>,
    gain: f32,
    dtype: DType,
) -> (Tensor<1>, Tensor<2>) {
    let targets = raw(targets.cast(IntDType::I32));
    let (losses, grad) = Dispatch::cross_entropy_rows(raw(logits), targets, gain, dtype);
    (Tensor::from_dispatch(losses), Tensor::from_dispatch(grad))
}
