//! One optimizer for a whole module, with quantised state and mixed precision.
//!
//! A [`LowbitConfig`] joins an update rule ([`AdamWConfig`], [`LionConfig`] and others), a
//! [`StateFormat`], a [`Precision`] and a [`WeightFormat`]; a [`Group`] changes any of them for some
//! parameters. Loss scaling, skipped steps, gradient accumulation and clipping by global norm come
//! with it.

mod config;
mod file;
mod gradients;
mod init;
#[cfg(feature = "train")]
mod learner;
mod lowbit;
mod measure;
mod reduction;
mod saved;
mod statistics;
mod step;
mod watch;
mod whole;

pub use config::{Group, LowbitConfig, Precision, Settled};
pub use gradients::GradientSums;
#[cfg(feature = "train")]
pub use learner::{LossStep, LowbitModel};
pub use lowbit::{Copies, Footprint, Lowbit};
pub use lowbit_kernels::{Layout, StateTensor};
pub use lowbit_spec::rules::{RuleConfig, configs::*};
pub use lowbit_spec::{LossScaler, LossScalerConfig, LossScalerState, StateFormat, WeightFormat};
pub use saved::{Header, SavedParameter};
pub use step::{StepOutcome, StepReport};
pub use whole::WholeState;
