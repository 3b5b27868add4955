//! `metrics.jsonl`.

use std::path::Path;

use serde::{Deserialize, Deserializer};

use super::Shares;
use crate::series::Point;
use crate::{Error, read_rows};

pub(super) const FILE: &str = "metrics.jsonl";

/// The steps and validations of a run.
#[derive(Debug, Default)]
pub struct Metrics {
    /// In order, each once.
    pub(crate) steps: Vec<Row>,
    /// NaN where the loss was not finite.
    pub(crate) validations: Vec<Point>,
    pub(super) damaged: u64,
}

#[derive(Debug, Deserialize)]
pub(crate) struct Row {
    pub step: u64,
    #[serde(default, deserialize_with = "null_as_nan")]
    pub loss: Option<f64>,
    #[serde(default, deserialize_with = "null_as_nan")]
    valid_loss: Option<f64>,
    pub lr: Option<f64>,
    pub loss_scale: Option<f64>,
    pub grad_norm: Option<f64>,
    #[serde(default)]
    pub skipped: bool,
    pub tokens_per_s: Option<f64>,
    pub peak_bytes: Option<u64>,
    pub memory: Option<Shares>,
    pub phase_ms: Option<Shares>,
}

/// A loss of null was not finite; a row without the key is about something else.
fn null_as_nan<'de, D: Deserializer<'de>>(value: D) -> Result<Option<f64>, D::Error> {
    Ok(Some(Option::deserialize(value)?.unwrap_or(f64::NAN)))
}

impl Metrics {
    /// Reads those of the run in `folder`. A run that has not started has none.
    pub fn read(folder: &Path) -> Result<Self, Error> {
        let mut metrics = Self::default();
        metrics.damaged = read_rows(&folder.join(FILE), |row| metrics.add(row))?;
        Ok(metrics)
    }

    /// Where a file goes back to an earlier step, as two joined ones do, the later rows count.
    fn add(&mut self, row: Row) {
        if row.loss.is_none() && row.valid_loss.is_none() {
            return;
        }
        self.validations.truncate(self.validations.partition_point(|&(step, _)| step < row.step));
        self.validations.extend(row.valid_loss.map(|loss| (row.step, loss)));
        if row.loss.is_some() {
            self.steps.truncate(self.steps.partition_point(|earlier| earlier.step < row.step));
            self.steps.push(row);
        }
    }

    /// The number of the newest step. One that a rollback passed over may have only a validation.
    pub fn steps_done(&self) -> u64 {
        let validated = self.validations.last().map_or(0, |&(step, _)| step);
        self.steps.last().map_or(0, |row| row.step).max(validated)
    }

    /// How many steps overflowed, and were skipped.
    pub fn skipped(&self) -> u64 {
        self.steps.iter().filter(|row| row.skipped).count() as u64
    }

    /// The newest validation loss.
    pub fn valid_loss(&self) -> Option<f64> {
        self.validations.last().map(|&(_, loss)| loss)
    }

    /// The most memory that the run has held.
    pub fn peak_bytes(&self) -> Option<u64> {
        self.steps.iter().filter_map(|row| row.peak_bytes).max()
    }

    /// One figure of each step where it is finite.
    pub(crate) fn series(&self, figure: impl Fn(&Row) -> Option<f64>) -> Vec<Point> {
        let point = |row: &Row| Some((row.step, figure(row).filter(|value| value.is_finite())?));
        self.steps.iter().filter_map(point).collect()
    }
}
