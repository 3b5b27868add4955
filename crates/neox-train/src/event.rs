//! What a run tells its caller.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use crate::Breakdown;

/// Something that happened in a run.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// A line for the user, such as what was resumed or saved.
    Note(String),
    /// A training step ended.
    Step(StepRecord),
    /// An evaluation ended.
    Evaluation(Evaluation),
    /// The mean time by phase of the steps that were timed since the last such event.
    Breakdown(Breakdown),
}

/// One training step, as its row in `metrics.jsonl` has it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct StepRecord {
    /// Counted from 1, skipped steps included.
    pub step: u64,
    /// The mean over all the step's counted tokens, before the update.
    pub loss: f64,
    /// The rate that the step used, or would have.
    pub lr: f64,
    /// The scale that the step's gradients carried.
    pub loss_scale: f64,
    /// Before clipping; `None` on a skipped step.
    pub grad_norm: Option<f64>,
    /// Whether a gradient overflowed, so that nothing was updated.
    pub skipped: bool,
    /// For this step alone.
    pub tokens_per_s: f64,
    /// The most memory held so far: resident memory on a CPU, reserved memory on a GPU.
    pub peak_bytes: u64,
    /// How long the step took.
    #[serde(skip)]
    pub elapsed: Duration,
    /// The rate of the next update.
    #[serde(skip)]
    pub next_lr: f64,
    /// The loss scale of the next step.
    #[serde(skip)]
    pub next_loss_scale: f64,
    /// The result of the validation just before this step, if there was one.
    #[serde(skip)]
    pub valid_loss_before: Option<f64>,
}

/// The held-out parts of a corpus.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    /// Evaluated every `eval_interval` steps, and at the end.
    Valid,
    /// Evaluated at the end.
    Test,
}

impl fmt::Display for Split {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Valid => "validation",
            Self::Test => "test",
        })
    }
}

/// The loss on held-out data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Evaluation {
    /// Steps done before it.
    pub step: u64,
    /// Which data.
    pub split: Split,
    /// The mean over its tokens.
    pub loss: f64,
    /// Whether training is over.
    pub at_end: bool,
}
