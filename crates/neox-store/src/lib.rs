//! A run's checkpoints, and opening a model from any source.
//!
//! A [`Saver`] writes checkpoints and prunes them, and [`Checkpoint`] finds and verifies one.
//! [`Pretrained`] is a model that has been trained, here or elsewhere.

mod checkpoint;
mod error;
pub mod foreign;
mod lock;
mod pretrained;

pub use checkpoint::*;
pub use error::Error;
pub use lock::{Holder, LOCK_FILE, Locks};
pub use pretrained::{Pretrained, computes_in, open_tokenizer, with_revision_apart};
