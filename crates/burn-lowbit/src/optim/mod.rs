//! One optimizer for a whole module, with quantised state and mixed precision.
//!
//! A [`LowbitConfig`] joins an update rule ([`AdamWConfig`], [`LionConfig`] and others), a
//! [`StateFormat`], a [`Precision`] and a [`WeightFormat`]; a [`Group`] changes any of them for some
//! parameters. Loss scaling, skipped steps, gradient accumulation and clipping by global norm come
//! with it.

mod adopt;
mod census;
mod codes;
mod config;
mod file;
mod gradients;
mod in_backward;
mod init;
#[cfg(feature = "train")]
mod learner;
mod lowbit;
mod measure;
mod progress;
mod reduction;
mod report;
mod saved;
mod slot;
mod statistics;
mod step;
mod ties;
mod watch;
mod whole;

pub use config::{Group, LowbitConfig, Precision, Settled};
pub use gradients::{GradientSums, GradientVisitor};
pub use in_backward::InBackward;
#[cfg(feature = "train")]
pub use learner::{LossStep, LowbitModel};
pub use lowbit::{Copies, Footprint, Lowbit};
pub use lowbit_kernels::{Flat as StateTensor, Layout};
pub use lowbit_spec::rules::{RuleConfig, configs::*};
pub use lowbit_spec::{
    LossScaler, LossScalerConfig, LossScalerState, SecondMoment, StateFormat, WeightFormat,
};
pub use report::{StepOutcome, StepReport};
pub use saved::{Header, SavedParameter};
pub use whole::WholeState;
