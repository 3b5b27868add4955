//! A line of `metrics.jsonl`. A number that is not finite is written as null, and read as NaN.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize};

use crate::{Breakdown, MemoryUse, PhasePeaks, Rewards};

/// One line.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Row {
    /// A training step.
    Step(StepRow),
    /// An evaluation.
    Evaluation(EvaluationRow),
}

/// One training step.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepRow {
    /// Counted from 1, skipped steps included.
    pub step: u64,
    /// The mean over all the step's counted tokens, or its pairs, before the update.
    #[serde(deserialize_with = "number")]
    pub loss: f64,
    /// In a DPO run, those of the same pairs.
    #[serde(flatten)]
    pub rewards: Option<Rewards>,
    /// The rate that the step used, or would have.
    #[serde(default = "nan", deserialize_with = "number")]
    pub lr: f64,
    /// The scale that the step's gradients carried.
    #[serde(default = "nan", deserialize_with = "number")]
    pub loss_scale: f64,
    /// Before clipping; `None` on a skipped step.
    pub grad_norm: Option<f64>,
    /// Whether a gradient overflowed, so that the step does not count as an update.
    #[serde(default)]
    pub skipped: bool,
    /// The tensors that a skipped step had updated by then, which it can only in the backward pass.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub updated_before_skip: usize,
    /// For this step alone.
    #[serde(default = "nan", deserialize_with = "number")]
    pub tokens_per_s: f64,
    /// The most memory held so far: resident memory on a CPU, reserved memory on a GPU.
    #[serde(default)]
    pub peak_bytes: u64,
    /// With `memory_profiling`, what that was for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<MemoryUse>,
    /// With `memory_profiling`, what was in use in each phase.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase_peak_bytes: Option<PhasePeaks>,
    /// If the step was timed, the time in each phase since the row before.
    #[serde(default, skip_serializing_if = "Breakdown::is_empty")]
    pub phase_ms: Breakdown,
    /// How long the step took. This and what follows is not written.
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

/// The loss on held-out data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EvaluationRow {
    /// Steps done before it.
    pub step: u64,
    #[serde(flatten)]
    result: Loss,
    /// In a DPO run, those of the held-out pairs.
    #[serde(flatten)]
    pub rewards: Option<Rewards>,
    /// As in a [`StepRow`].
    #[serde(default, skip_serializing_if = "Breakdown::is_empty")]
    pub phase_ms: Breakdown,
    /// Whether training is over. This is not written.
    #[serde(skip)]
    pub at_end: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Loss {
    #[serde(rename = "valid_loss", deserialize_with = "number")]
    Validation(f64),
    #[serde(rename = "test_loss", deserialize_with = "number")]
    Test(f64),
}

impl EvaluationRow {
    /// The mean `loss` over the tokens of `part`, after so many steps.
    pub fn new(step: u64, part: HeldOut, loss: f64) -> Self {
        let result = if part == HeldOut::Test { Loss::Test(loss) } else { Loss::Validation(loss) };
        Self { step, result, rewards: None, phase_ms: Breakdown::default(), at_end: false }
    }

    /// The one that a `line` of the file holds, if it holds one whose loss is finite.
    pub fn finite_in(line: &[u8]) -> Option<Self> {
        let Ok(Row::Evaluation(row)) = serde_json::from_slice(line) else { return None };
        row.result().1.is_finite().then_some(row)
    }

    /// Its figures, under GPT-NeoX's names. DPO's loss has no perplexity.
    pub(crate) fn named(&self) -> Vec<(&'static str, f64)> {
        let (_, loss) = self.result();
        let others = self.rewards.map_or(vec![("lm_loss_ppl", loss.exp())], |it| it.named().into());
        [vec![("lm_loss", loss)], others].concat()
    }

    /// Which data, and its loss.
    pub fn result(&self) -> (HeldOut, f64) {
        match self.result {
            Loss::Validation(loss) => (HeldOut::Validation, loss),
            Loss::Test(loss) => (HeldOut::Test, loss),
        }
    }
}

/// The held-out parts of a corpus.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeldOut {
    /// Evaluated every `eval_interval` steps, and at the end.
    Validation,
    /// Evaluated at the end.
    Test,
}

impl fmt::Display for HeldOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Test { "test" } else { "validation" })
    }
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

fn nan() -> f64 {
    f64::NAN
}

fn number<'de, D: Deserializer<'de>>(value: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(value)?.unwrap_or(f64::NAN))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_row_is_written_as_it_was_read() {
        let lines = [
            r#"{"step":3,"loss":null,"lr":0.5,"loss_scale":8.0,"grad_norm":null,"skipped":true,"tokens_per_s":9.5,"peak_bytes":7}"#,
            r#"{"step":3,"valid_loss":2.5,"phase_ms":{"evaluation":1.5}}"#,
            r#"{"step":3,"valid_loss":0.5,"reward_accuracy":0.75,"reward_margin":1.5}"#,
            r#"{"step":3,"test_loss":null}"#,
        ];
        for line in lines {
            let row: Row = serde_json::from_str(line).unwrap();
            assert_eq!(serde_json::to_string(&row).unwrap(), line);
        }
    }
}
