//! Updates of a model's many biases and gains. Each is over before a GPU can be told of the next,
//! so those that are alike share a launch.

use burn::tensor::Tensor;

use super::{Gate, ParameterState, Step};

/// What [`optimizer_step`](super::optimizer_step) takes, for a weight of rank 1.
#[derive(Debug)]
pub struct VectorUpdate {
    /// Updated in place, unless it is shared.
    pub weight: Tensor<1>,
    /// Its gradient.
    pub grad: Tensor<1>,
    /// Its moments.
    pub state: ParameterState,
    /// The settings of this update.
    pub step: Step,
}

impl VectorUpdate {
    pub(super) fn run_alone(self, gate: &Gate) -> (Tensor<1>, ParameterState) {
        gate.step(self.weight, self.grad, self.state, &self.step)
    }
}

/// [`optimizer_step`](super::optimizer_step) for each, with the results in their order.
///
/// On CubeCL, short vectors with FP32 moments share launches where their device, types, formats
/// and settings are the same.
pub fn optimizer_steps(updates: Vec<VectorUpdate>) -> Vec<(Tensor<1>, ParameterState)> {
    Gate::default().steps(updates)
}

impl Gate {
    /// [`optimizer_steps`] through this gate, which must be on the weights' device.
    pub fn steps(&self, updates: Vec<VectorUpdate>) -> Vec<(Tensor<1>, ParameterState)> {
        #[cfg(feature = "cubecl")]
        if updates.iter().any(|update| crate::cube::client_of(&update.weight.device()).is_some()) {
            return super::shared::run(updates, self);
        }
        updates.into_iter().map(|update| update.run_alone(self)).collect()
    }
}
