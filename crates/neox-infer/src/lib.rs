//! Evaluation and text generation with a GPT-NeoX model.
//!
//! [`evaluate`] scores windows of a corpus. A [`Generator`] continues prompts in batches,
//! choosing each token with [`draw`]. An [`Examiner`] checks a model's answers.

mod batch;
mod error;
mod evaluation;
mod exact_match;
mod expected;
mod generation;
mod preferences;
mod prompts;
mod sampling;
mod stop;
mod text;
mod text_stream;

pub use batch::{Batch, Progress};
pub use error::{Error, Result};
pub use evaluation::{Score, evaluate};
pub use exact_match::{Attempt, Examiner, Tally};
pub use generation::Generator;
pub use preferences::{Agreement, evaluate_preferences};
pub use prompts::{read_prompt, split_prompts};
pub use sampling::draw;
pub use text::{Completion, Prompt};
