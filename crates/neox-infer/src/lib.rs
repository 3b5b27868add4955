//! Evaluation and text generation with a GPT-NeoX model.
//!
//! [`evaluate`] scores windows of a corpus. A [`Generator`] continues prompts, choosing each token
//! with [`draw`].

mod error;
mod evaluation;
mod generation;
mod prompts;
mod sampling;
mod text_stream;

pub use error::{Error, Result};
pub use evaluation::{Score, evaluate};
pub use generation::{Completion, Generator};
pub use prompts::{read_prompt, split_prompts};
pub use sampling::draw;
