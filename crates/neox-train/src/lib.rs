//! Trains a GPT-NeoX model from a config.
//!
//! [`Job`] is the whole run: a strategy of Burn's Learner takes the steps, and observers log, monitor,
//! save and evaluate between them. [`Trainer`] is its core, a model and its optimizer, for callers with
//! a loop of their own.

mod diagnosis;
mod error;
mod figures;
mod in_backward;
mod job;
mod learner;
mod loader;
mod logs;
mod meter;
mod observers;
mod process_groups;
mod profiler;
mod read_ahead;
mod reference;
mod replay;
mod rollback;
mod session;
mod trainer;

pub use error::Error;
pub use job::{Job, Trained};
pub use lowbit_ranks::World;
pub use session::Event;
pub use trainer::Trainer;
