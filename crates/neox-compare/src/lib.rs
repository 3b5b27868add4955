//! Trains variants of one run, and measures their loss, memory, speed and energy.
//!
//! A process's peak memory never falls, so each [`Variant`] trains in a process of its own. A
//! [`Study`] starts those from a command that its caller supplies, which must call [`serve`].

mod error;
mod preset;
mod protocol;
mod record;
mod study;
mod task;
mod usage;
mod variant;
mod worker;

pub use error::Error;
pub use study::Study;
pub use variant::{Sweep, Variant};
pub use worker::serve;
