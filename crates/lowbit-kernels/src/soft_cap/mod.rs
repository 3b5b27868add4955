//! cap · tanh(x / cap), which bounds logits softly.

#[cfg(feature = "cubecl")]
mod cube;
mod host;

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::Tensor;

use crate::Scoring;
use crate::autodiff::raw;

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait SoftCapKernels: Backend {
    #[fusion(dtype = x, shape = x)]
    fn cap_softly(x: FloatTensor<Self>, scoring: Scoring) -> FloatTensor<Self>;

    #[fusion(dtype = grad, shape = grad)]
    fn cap_gradient(
        grad: FloatTensor<Self>,
        capped: FloatTensor<Self>,
        scoring: Scoring,
    ) -> FloatTensor<Self>;
}

/// Caps FP32 `logits` in place, if there is a `cap`. Not differentiable.
pub fn soft_cap(logits: Tensor<2>, cap: Option<f32>) -> Tensor<2> {
    match cap {
        Some(_) => {
            Tensor::from_dispatch(Dispatch::cap_softly(raw(logits), Scoring { scale: 1.0, cap }))
        }
        None => logits,
    }
}

/// Takes `grad` back through the `cap` that gave `capped`, in place.
pub(crate) fn soft_cap_gradient(grad: Tensor<2>, capped: Tensor<2>, cap: Option<f32>) -> Tensor<2> {
    let scoring = Scoring { scale: 1.0, cap };
    match cap {
        Some(_) => Tensor::from_dispatch(Dispatch::cap_gradient(raw(grad), raw(capped), scoring)),
        None => grad,
    }
}
