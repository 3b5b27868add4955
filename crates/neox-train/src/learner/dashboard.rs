//! Burn's terminal dashboard: its curves, and its way to abort.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use burn::tensor::TensorReadError;
use burn::train::metric::{
    Metric, MetricAttributes, MetricMetadata, MetricName, Numeric, NumericAttributes, NumericEntry,
    SerializedEntry,
};
use neox_metrics::StepRow;

use crate::Error;

/// What the dashboard panics with after `q` and `k`, which is all that it does to end a run.
const KILL: &str = "Killing training from user input.";

/// Runs `train`, and turns an abort from the dashboard into an error.
pub(crate) fn unless_aborted<T>(train: impl FnOnce() -> T) -> Result<T, Error> {
    panic::catch_unwind(AssertUnwindSafe(train)).map_err(|payload| {
        if payload.downcast_ref::<&str>() != Some(&KILL) {
            panic::resume_unwind(payload);
        }
        Error::Aborted
    })
}

/// One number that a step may report.
#[derive(Clone)]
pub(crate) struct Curve {
    name: &'static str,
    read: fn(&StepRow) -> Option<f64>,
    format: fn(f64) -> String,
    /// The last finite value, which stays up until there is another.
    latest: Option<f64>,
}

/// In the order of the dashboard's tabs.
pub(crate) fn curves() -> [Curve; 7] {
    let curve = |name, read, format| Curve { name, read, format, latest: None };
    let (decimals, whole) = (|value| format!("{value:.4}"), |value| format!("{value:.0}"));
    [
        curve("Loss", |step| Some(step.loss), decimals),
        curve("Validation loss", |step| step.valid_loss_before, decimals),
        curve("Learning rate", |step| Some(step.lr), |value| format!("{value:.3e}")),
        curve("Gradient norm", |step| step.grad_norm, decimals),
        curve("Loss scale", |step| Some(step.loss_scale), whole),
        curve("Tokens/s", |step| Some(step.tokens_per_s), whole),
        curve("Peak MiB", |step| Some(step.peak_bytes as f64 / f64::from(1 << 20)), whole),
    ]
}

impl Metric for Curve {
    type Input = StepRow;

    fn name(&self) -> MetricName {
        Arc::new(self.name.to_owned())
    }

    fn attributes(&self) -> MetricAttributes {
        NumericAttributes::default().into()
    }

    fn update(
        &mut self,
        record: &StepRow,
        _: &MetricMetadata,
    ) -> Result<SerializedEntry, TensorReadError> {
        self.latest = (self.read)(record).filter(|value| value.is_finite()).or(self.latest);
        self.compute()
    }

    fn compute(&mut self) -> Result<SerializedEntry, TensorReadError> {
        let text = self.latest.map_or("none yet".to_owned(), self.format);
        Ok(SerializedEntry::new(text.clone(), text))
    }

    fn clear(&mut self) {
        self.latest = None;
    }
}

impl Numeric for Curve {
    fn value(&self) -> Option<NumericEntry> {
        self.latest.map(NumericEntry::Value)
    }

    fn running_value(&self) -> Option<NumericEntry> {
        self.value()
    }

    fn final_value(&self) -> NumericEntry {
        NumericEntry::Final(self.latest.unwrap_or(f64::NAN))
    }
}
