//! The phases of a run, and time summed by phase.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A part of a run that is measured on its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// Building or reading the model, and its optimizer. It has a peak of memory, but no time.
    Loading,
    /// Waiting for a step's tokens, and sending them to the device.
    Data,
    /// The embeddings and the blocks.
    Forward,
    /// The final norm, the logits and the loss, forward and backward.
    LossHead,
    /// The blocks and the embeddings, with any recomputation.
    Backward,
    /// The gradient norm and the update.
    Optimizer,
    /// The loss on held-out data.
    Evaluation,
    /// Writing a checkpoint.
    Saving,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// Milliseconds by phase. It displays as a log line.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Breakdown(pub BTreeMap<Phase, f64>);

impl Breakdown {
    /// Adds to the time of `phase`.
    pub fn add(&mut self, phase: Phase, time: Duration) {
        let nanoseconds = (self.0.get(&phase).unwrap_or(&0.0) * 1e6).round();
        self.0.insert(phase, (nanoseconds + time.as_nanos() as f64) / 1e6);
    }

    /// Whether nothing was timed.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each time divided among so many `steps`.
    pub fn mean_over(mut self, steps: u32) -> Self {
        self.0.values_mut().for_each(|time| *time /= f64::from(steps));
        self
    }
}

impl fmt::Display for Breakdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("time (ms)")?;
        self.0.iter().try_for_each(|(phase, time)| write!(f, " | {phase}: {time:.2}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mean_lists_the_phases_that_ran_in_the_order_of_a_step() {
        let mut totals = Breakdown::default();
        totals.add(Phase::Saving, Duration::from_millis(9));
        totals.add(Phase::Backward, Duration::from_millis(3));
        totals.add(Phase::Forward, Duration::from_micros(500));
        totals.add(Phase::Backward, Duration::from_millis(5));
        let mean = totals.mean_over(2);
        assert_eq!(mean.to_string(), "time (ms) | forward: 0.25 | backward: 4.00 | saving: 4.50");
        let json = serde_json::to_string(&mean).unwrap();
        assert_eq!(json, r#"{"forward":0.25,"backward":4.0,"saving":4.5}"#);
    }
}
