//! A step's verdict, reached on the device. A GPU is done with an update sooner than the host can
//! describe the next, so the host describes them all while the backward pass still runs.

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, ExtensionType};
use burn::tensor::Tensor;

use crate::autodiff::raw;

/// Multiplies the gradients of the updates that go through it, or holds all of those back. The
/// default one changes nothing.
#[derive(Clone, Debug, Default)]
pub struct Gate {
    pub(super) factor: Option<Tensor<1>>,
}

/// A [`Gate`] as the kernels take it.
#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "cubecl"))]
pub(super) enum Factor<B: Backend> {
    One,
    OnDevice(FloatTensor<B>),
}

impl Gate {
    /// The gate that undoes `loss_scale` and clips to `clip_norm`, given each gradient's FP32 sum of
    /// `squares`. It is shut if any of those is not finite. `None` on the host, which has no queue.
    pub fn new(squares: &Tensor<1>, loss_scale: f64, clip_norm: Option<f64>) -> Option<Self> {
        #[cfg(feature = "cubecl")]
        if crate::cube::client_of(&squares.device()).is_some() {
            let bound = clip_norm.map_or(f32::MAX, |it| (it as f32).min(f32::MAX));
            let factor = super::cube::gate::factor(raw(squares.clone()), loss_scale as f32, bound);
            return Some(Self { factor: Some(Tensor::from_dispatch(factor)) });
        }
        let _ = (squares, loss_scale, clip_norm);
        None
    }

    /// What it multiplies by, as `[1]`; negative if it is shut.
    pub fn factor(&self) -> Option<&Tensor<1>> {
        self.factor.as_ref()
    }

    pub(super) fn argument(&self) -> Factor<Dispatch> {
        self.factor.clone().map_or(Factor::One, |factor| Factor::OnDevice(raw(factor)))
    }
}
