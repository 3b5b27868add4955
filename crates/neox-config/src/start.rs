//! Where a run's first weights come from.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A run resumes if there is a checkpoint to resume from, else starts from its base if it has one,
/// else from random weights.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Start {
    /// The model that is fine-tuned.
    pub base: Option<Base>,
    /// Where the run's own checkpoints are looked for.
    pub resume: Option<Resume>,
}

/// A trained model whose weights alone are taken: `--from`, or `load` with `finetune`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Base {
    /// A folder, or a name on the Hugging Face hub.
    pub name: String,
    /// The hub's branch, tag or commit.
    pub revision: Option<String>,
    /// Which checkpoint of a run folder; by default a fine-tune's best, and otherwise the newest.
    pub step: Option<StepChoice>,
}

impl fmt::Display for Base {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.revision.iter().try_for_each(|revision| write!(f, " at revision {revision}"))?;
        self.step.iter().try_for_each(|step| write!(f, " at step {step}"))
    }
}

/// The checkpoint that a run carries on from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resume {
    /// A run folder, or one checkpoint.
    pub folder: PathBuf,
    /// Which checkpoint of a run folder; the newest by default.
    pub step: Option<StepChoice>,
    /// Whether the optimizer's state, the loss scale and the place in the learning rate schedule
    /// are restored with the weights and the step.
    pub optimizer: bool,
}

/// One of the checkpoints of a run folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StepChoice {
    /// That with the lowest validation loss.
    Best,
    /// The newest.
    Last,
    /// That of this step.
    #[serde(untagged)]
    Number(u64),
}

impl StepChoice {
    pub(crate) const EXPECTED: &str = "a whole number, `best` or `last`";

    pub(crate) fn named(word: &str) -> Option<Self> {
        [Self::Best, Self::Last].into_iter().find(|choice| choice.to_string() == word)
    }
}

impl FromStr for StepChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let choice = text.parse().ok().map(Self::Number).or_else(|| Self::named(text));
        choice.ok_or_else(|| format!("expected {}", Self::EXPECTED))
    }
}

impl fmt::Display for StepChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Best => f.write_str("best"),
            Self::Last => f.write_str("last"),
            Self::Number(step) => step.fmt(f),
        }
    }
}
