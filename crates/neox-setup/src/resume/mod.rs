//! Whether a run may go on from a checkpoint, and what the user should know if it does.

mod data;
mod outlook;
mod settings;

pub use outlook::outlook;
pub(crate) use settings::{describe_run, reconcile};
