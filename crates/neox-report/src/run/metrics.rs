//! `metrics.jsonl`.

use std::path::Path;

use neox_metrics::{HeldOut, METRICS, Row, StepRow};

use crate::series::Point;
use crate::{Error, read_rows};

/// The steps and validations of a run.
#[derive(Debug, Default)]
pub struct Metrics {
    /// In order, each once.
    pub(crate) steps: Vec<StepRow>,
    /// NaN where the loss was not finite.
    pub(crate) validations: Vec<Point>,
    pub(super) damaged: u64,
}

impl Metrics {
    /// Reads those of the run in `folder`. A run that has not started has none.
    pub fn read(folder: &Path) -> Result<Self, Error> {
        let mut metrics = Self::default();
        metrics.damaged = read_rows(&folder.join(METRICS), |row| metrics.add(row))?;
        Ok(metrics)
    }

    /// Where a file goes back to an earlier step, as two joined ones do, the later rows count.
    fn add(&mut self, row: Row) {
        let step = match &row {
            Row::Step(row) => row.step,
            Row::Evaluation(row) if row.result().0 == HeldOut::Validation => row.step,
            Row::Evaluation(_) => return,
        };
        self.validations.truncate(self.validations.partition_point(|&(earlier, _)| earlier < step));
        match row {
            Row::Step(row) => {
                self.steps.truncate(self.steps.partition_point(|earlier| earlier.step < step));
                self.steps.push(row);
            }
            Row::Evaluation(row) => self.validations.push((step, row.result().1)),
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

    /// The validation with the lowest loss; of equals, the first.
    pub(crate) fn best(&self) -> Option<Point> {
        let finite = self.validations.iter().copied().filter(|(_, loss)| loss.is_finite());
        finite.min_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// The most memory that the run has held.
    pub fn peak_bytes(&self) -> Option<u64> {
        self.steps.iter().map(|row| row.peak_bytes).max().filter(|&bytes| bytes > 0)
    }

    /// One figure of each step where it is finite.
    pub(crate) fn series(&self, figure: impl Fn(&StepRow) -> Option<f64>) -> Vec<Point> {
        let point =
            |row: &StepRow| Some((row.step, figure(row).filter(|value| value.is_finite())?));
        self.steps.iter().filter_map(point).collect()
    }
}
