//! Starts a backward pass in the middle of a network.

use burn::tensor::{DType, Gradients, Tensor};

use crate::accumulate;
use crate::autodiff::{raw, with_backward};

/// Runs the backward pass from `output`, whose own gradient is `grad`.
///
/// This lets a caller take a network backward one piece at a time, to recompute each piece or
/// to fold its gradients into running sums before the next.
pub fn backward_from<const D: usize>(output: Tensor<D>, grad: Tensor<D>) -> Gradients {
    assert_eq!(output.shape(), grad.shape(), "a gradient has its tensor's shape");
    // Burn seeds the root with ones. With no elements, that costs no launch.
    let root = Tensor::<1>::empty([0], (&output.device().inner(), DType::F32));
    let pass = |seed: Tensor<1>| {
        // Until a kernel takes the seed, Fusion holds all later work back to fuse with it.
        accumulate(seed.clone(), seed);
        [raw(grad)]
    };
    with_backward(root, [output.into_dispatch()], pass).backward()
}
