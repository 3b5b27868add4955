//! Cross-entropy and its gradient, in one visit to each row of logits.

#[cfg(feature = "cubecl")]
mod cube;
mod host;

#[cfg(feature = "cubecl")]
use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{DType, Int, Tensor};

use crate::autodiff::raw;

/// What is kept of a row's logits for a run of the classes: the largest, the sum of
/// e^(logit − largest), and the target's logit.
const SUMMARY: usize = 3;
/// Stands for the logit of a target that is not in the run.
const ABSENT: f32 = f32::MIN;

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

    #[fusion(meta = |logits, _, _| TensorSpec::new([SUMMARY * logits.shape[0]].into(), DType::F32))]
    fn summarize_rows(
        logits: FloatTensor<Self>,
        targets: IntTensor<Self>,
        first: usize,
    ) -> FloatTensor<Self>;

    /// Each row's loss, and its largest logit beside its sum.
    #[fusion(meta = |_, rows| (
        TensorSpec::new([*rows].into(), DType::F32),
        TensorSpec::new([2 * *rows].into(), DType::F32),
    ))]
    fn merge_summaries(
        summaries: FloatTensor<Self>,
        rows: usize,
    ) -> (FloatTensor<Self>, FloatTensor<Self>);

    #[fusion(meta = |logits, _, _, _, _, dtype| TensorSpec::new(logits.shape.clone(), *dtype))]
    fn gradient_rows(
        logits: FloatTensor<Self>,
        targets: IntTensor<Self>,
        totals: FloatTensor<Self>,
        first: usize,
        gains: FloatTensor<Self>,
        dtype: DType,
    ) -> FloatTensor<Self>;
}

/// For FP32 `[rows, classes]` logits and I32 `targets`: each row's FP32 loss, and
/// gain · (softmax − one-hot) as a tensor of `dtype`. A target that names no class gives a NaN loss.
pub(crate) fn cross_entropy(
    logits: Tensor<2>,
    targets: Tensor<1, Int>,
    gain: f32,
    dtype: DType,
) -> (Tensor<1>, Tensor<2>) {
    let (losses, grad) = Dispatch::cross_entropy_rows(raw(logits), raw(targets), gain, dtype);
    (Tensor::from_dispatch(losses), Tensor::from_dispatch(grad))
}

/// What [`Softmax::new`] needs of the `logits` for the classes from `first` on.
pub(crate) fn summarize(logits: Tensor<2>, targets: Tensor<1, Int>, first: usize) -> Tensor<1> {
    Tensor::from_dispatch(Dispatch::summarize_rows(raw(logits), raw(targets), first))
}

/// [`cross_entropy`] for logits that exist a run of classes at a time.
pub(crate) struct Softmax {
    pub losses: Tensor<1>,
    targets: Tensor<1, Int>,
    totals: Tensor<1>,
}

impl Softmax {
    /// From the [summaries](summarize) of all classes, end to end.
    pub fn new(summaries: Tensor<1>, targets: Tensor<1, Int>) -> Self {
        let (losses, totals) = Dispatch::merge_summaries(raw(summaries), targets.dims()[0]);
        Self {
            losses: Tensor::from_dispatch(losses),
            targets,
            totals: Tensor::from_dispatch(totals),
        }
    }

    /// The gradient of the `logits` for the classes from `first` on, each row times its own gain.
    pub fn gradient(
        &self,
        logits: Tensor<2>,
        first: usize,
        gains: &Tensor<1>,
        dtype: DType,
    ) -> Tensor<2> {
        let (targets, totals) = (raw(self.targets.clone()), raw(self.totals.clone()));
        Tensor::from_dispatch(Dispatch::gradient_rows(
            raw(logits),
            targets,
            totals,
            first,
            raw(gains.clone()),
            dtype,
        ))
    }
}
