//! What several processes do to their tensors together, whichever backend moves the bytes.

#[cfg(feature = "cuda")]
mod nccl;
mod ranks;
#[cfg(feature = "cuda")]
mod waiting;

use std::sync::Arc;
use std::time::Duration;

use burn::tensor::{Device, Tensor};

use crate::autodiff::{raw, with_backward};
pub use ranks::{Alone, Collective, Pending, Ranks};

/// The group of `ranks`, with its tensors going from one NVIDIA GPU to another through NCCL. Its
/// own backend moves NCCL's identifier and all that is on the host. Each rank needs a `device` of
/// its own.
///
/// NCCL adds in its tensors' own type, or with `in_fp32` in FP32 at twice the traffic.
///
/// # Errors
/// Why NCCL cannot be used, the same on every rank.
pub fn over_nccl(
    ranks: Arc<dyn Ranks>,
    device: &Device,
    in_fp32: bool,
) -> Result<Arc<dyn Ranks>, String> {
    #[cfg(feature = "cuda")]
    return Ok(Arc::new(nccl::Nccl::join(ranks, device, in_fp32)?));
    #[cfg(not(feature = "cuda"))]
    {
        let _ = (ranks, device, in_fp32);
        Err("this build has no CUDA backend".to_owned())
    }
}

/// For how long this process or its GPU has been waiting for other ranks in NCCL, if it is. NCCL itself
/// would wait for ever.
pub fn nccl_wait() -> Option<Duration> {
    cfg_select! {
        feature = "cuda" => waiting::longest(),
        _ => None,
    }
}

/// `map(x)` under autodiff, where `map` is linear and `transpose` takes its output's gradient to
/// its input's. Both work outside autodiff, and so may be collectives.
pub fn linear_map<const D: usize>(
    x: Tensor<D>,
    map: impl FnOnce(Tensor<D>) -> Tensor<D>,
    transpose: impl FnOnce(Tensor<D>) -> Tensor<D> + Send + 'static,
) -> Tensor<D> {
    with_backward(map(x.clone().inner()), [x.into_dispatch()], |grad| [raw(transpose(grad))])
}
