//! How much memory a run will take, worked out from its description alone.
//!
//! The parameter list gives each stage's weights and state, and the kernels give its activations.
//! A [`Plan`] then follows the very schedule that the run will, over sizes in place of tensors.

mod activations;
mod advice;
mod blame;
mod blocks;
mod fit;
mod layouts;
mod methods;
mod plan;
mod state;
mod step;
mod traffic;

pub use advice::{Advice, Advisor};
pub use fit::{Fitter, micro_batches};
pub use plan::Plan;
pub use step::{phase_of, schedule};
pub use traffic::Traffic;
