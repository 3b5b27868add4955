//! The phases of a run, and time summed by phase.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use neox_model::Pass;
use serde::{Serialize, Serializer};

/// A part of a run that is timed on its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    /// Building or reading the model, and its optimizer. It has a peak of memory, but no time.
    Loading,
    /// Waiting for a step's tokens, and sending them to the device.
    Data,
    Model(Pass),
    /// The gradient norm and the update.
    Optimizer,
    Evaluation,
    Saving,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Self::Loading => "loading",
            Self::Data => "data",
            Self::Model(Pass::Forward) => "forward",
            Self::Model(Pass::LossHead) => "loss_head",
            Self::Model(Pass::Backward) => "backward",
            Self::Optimizer => "optimizer",
            Self::Evaluation => "evaluation",
            Self::Saving => "saving",
        }
    }
}

/// Time by phase. It displays as a log line, and serialises as a map; both are in milliseconds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Breakdown(BTreeMap<Phase, Duration>);

impl Breakdown {
    pub(crate) fn add(&mut self, phase: Phase, time: Duration) {
        *self.0.entry(phase).or_default() += time;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn mean_over(mut self, steps: u32) -> Self {
        self.0.values_mut().for_each(|time| *time /= steps);
        self
    }

    fn milliseconds(&self) -> impl Iterator<Item = (&'static str, f64)> {
        self.0.iter().map(|(phase, time)| (phase.name(), time.as_nanos() as f64 / 1e6))
    }
}

impl fmt::Display for Breakdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("time (ms)")?;
        self.milliseconds().try_for_each(|(name, time)| write!(f, " | {name}: {time:.2}"))
    }
}

impl Serialize for Breakdown {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.milliseconds())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mean_lists_the_phases_that_ran_in_the_order_of_a_step() {
        let mut totals = Breakdown::default();
        totals.add(Phase::Saving, Duration::from_millis(9));
        totals.add(Phase::Model(Pass::Backward), Duration::from_millis(3));
        totals.add(Phase::Model(Pass::Forward), Duration::from_micros(500));
        totals.add(Phase::Model(Pass::Backward), Duration::from_millis(5));
        let mean = totals.mean_over(2);
        assert_eq!(mean.to_string(), "time (ms) | forward: 0.25 | backward: 4.00 | saving: 4.50");
        let json = serde_json::to_string(&mean).unwrap();
        assert_eq!(json, r#"{"forward":0.25,"backward":4.0,"saving":4.5}"#);
    }
}
