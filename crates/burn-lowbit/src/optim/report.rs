//! What a step tells its caller.

use crate::monitor::{Reading, Warning};

/// What one [step](crate::Lowbit::step) saw and did.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepReport {
    /// The mean of the micro batches' losses, on all replicas; NaN if none was noted.
    pub loss: f64,
    /// The scale that the step's gradients carried.
    pub loss_scale: f64,
    /// Whether the weights moved.
    pub outcome: StepOutcome,
    /// In a skipped step [in the backward pass](super::InBackward), how many parameters had been
    /// updated before the overflow showed. They stay so. In any other step it is 0.
    pub updated_before_skip: usize,
    /// What low precision cost, if the [monitor](crate::LowbitConfig::monitor) read this step.
    pub reading: Option<Reading>,
    /// What it has found wrong for the first time.
    pub warnings: Vec<Warning>,
}

/// Whether a step moved the weights.
#[derive(Clone, Debug, PartialEq)]
pub enum StepOutcome {
    /// It did.
    Applied {
        /// The L2 norm of all gradients, without the loss scale and before clipping.
        gradient_norm: f64,
        /// Parameters whose weight or state had to be copied first, because a clone of the
        /// module or the optimizer still refers to it.
        copied: usize,
    },
    /// A gradient was not finite. No weight, moment or update count changed, but for those of
    /// [`updated_before_skip`](StepReport::updated_before_skip).
    Skipped {
        /// The path of the first such parameter.
        parameter: String,
    },
}
