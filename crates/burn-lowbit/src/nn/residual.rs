//! Residual connections.

use burn::tensor::Tensor;
use lowbit_kernels::{add, residual};

use crate::parallel::TensorGroup;

/// Adds branches to the residual stream, and going backward sums the stream's gradients in place.
/// The branches of a [`TensorGroup`]'s ranks are summed on the way.
#[derive(Clone, Debug, Default)]
pub struct Residual(pub TensorGroup);

impl Residual {
    /// `x + branch(x)`.
    pub fn forward<const D: usize>(
        &self,
        x: Tensor<D>,
        branch: impl FnOnce(Tensor<D>) -> Tensor<D>,
    ) -> Tensor<D> {
        residual(x, |x| self.0.leave(branch(x)))
    }

    /// `x + first(x) + second(x)`.
    pub fn forward_both<const D: usize>(
        &self,
        x: Tensor<D>,
        first: impl FnOnce(Tensor<D>) -> Tensor<D>,
        second: impl FnOnce(Tensor<D>) -> Tensor<D>,
    ) -> Tensor<D> {
        match self.0.size() {
            1 => add(residual(x.clone(), first), second(x)),
            // One sum over the ranks serves both branches.
            _ => self.forward(x, |x| add(first(x.clone()), second(x))),
        }
    }
}
