//! Cross-entropy and its gradient, in one visit to each row of logits.

#[cfg(feature = "cubecl")]
mod cube;
mod host;

#[cfg(feature = "cubecl")]
use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{DType, Int, IntDType, Tensor};

use crate::Ranks;
use crate::autodiff::raw;

/// What a rank tells the others of a row: its largest logit, the sum of e^(logit − largest), and
/// the target's logit, which counts only from the rank that has it.
const SUMMARY: usize = 3;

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

    #[fusion(meta = |logits, _| TensorSpec::new([SUMMARY * logits.shape[0]].into(), DType::F32))]
    fn summarize_rows(logits: FloatTensor<Self>, targets: IntTensor<Self>) -> FloatTensor<Self>;

    /// `summaries` are those of all ranks, end to end.
    #[fusion(meta = |logits, targets, _, _, _, dtype| (
        TensorSpec::new(targets.shape.clone(), DType::F32),
        TensorSpec::new(logits.shape.clone(), *dtype),
    ))]
    fn finish_rows(
        logits: FloatTensor<Self>,
        targets: IntTensor<Self>,
        summaries: FloatTensor<Self>,
        rank: usize,
        gain: f32,
        dtype: DType,
    ) -> (FloatTensor<Self>, FloatTensor<Self>);
}

/// For FP32 `[rows, classes]` logits: each row's FP32 loss, and gain · (softmax − one-hot) as a
/// tensor of `dtype`. A target that names no class gives a NaN loss. With `ranks`, each has an
/// equal shard of the classes.
pub(crate) fn cross_entropy(
    logits: Tensor<2>,
    targets: Tensor<1, Int>,
    gain: f32,
    dtype: DType,
    ranks: Option<&dyn Ranks>,
) -> (Tensor<1>, Tensor<2>) {
    let (logits, targets) = (raw(logits), raw(targets.cast(IntDType::I32)));
    let (losses, grad) = match ranks {
        None => Dispatch::cross_entropy_rows(logits, targets, gain, dtype),
        Some(ranks) => {
            let own = Dispatch::summarize_rows(logits.clone(), targets.clone());
            let all = raw(ranks.gather(Tensor::<1>::from_dispatch(own)));
            Dispatch::finish_rows(logits, targets, all, ranks.rank(), gain, dtype)
        }
    };
    (Tensor::from_dispatch(losses), Tensor::from_dispatch(grad))
}
