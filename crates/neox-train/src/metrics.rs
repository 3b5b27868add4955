//! `metrics.jsonl`: one row per step and per evaluation.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::memory::StepMemory;
use crate::rows::Rows;
use crate::{Breakdown, Error, Split, StepRecord};

pub(crate) const NAME: &str = "metrics";

#[derive(Deserialize)]
struct Row {
    step: u64,
    valid_loss: Option<f64>,
    test_loss: Option<f64>,
}

/// The validation losses in the metrics of `folder` by step, if it has any metrics.
pub(crate) fn validation_losses(folder: &Path) -> Option<HashMap<u64, f64>> {
    let lines = BufReader::new(File::open(Rows::path(folder, NAME)).ok()?).split(b'\n');
    let rows = lines.map_while(Result::ok).filter_map(|line| serde_json::from_slice(&line).ok());
    Some(rows.filter_map(|row: Row| Some((row.step, row.valid_loss?))).collect())
}

pub(crate) struct Metrics {
    file: Option<Rows>,
    /// The evaluations on record for the newest step.
    evaluations: Vec<(Split, f64)>,
}

impl Metrics {
    /// Metrics that go nowhere.
    pub fn discard() -> Self {
        Self { file: None, evaluations: Vec::new() }
    }

    /// Opens the file in `folder` to carry on after `step`, as [`Rows::open`] does.
    pub fn open(folder: &Path, step: u64) -> Result<(Self, Option<PathBuf>), Error> {
        let mut evaluations = Vec::new();
        let (file, moved) = Rows::open(folder, NAME, step, |line| {
            if let Ok(row) = serde_json::from_slice::<Row>(line) {
                evaluations.extend(row.valid_loss.map(|loss| (Split::Valid, loss)));
                evaluations.extend(row.test_loss.map(|loss| (Split::Test, loss)));
            }
        })?;
        Ok((Self { file: Some(file), evaluations }, moved))
    }

    pub fn record_step(
        &mut self,
        record: &StepRecord,
        memory: Option<StepMemory>,
        times: Breakdown,
    ) -> Result<(), Error> {
        self.evaluations.clear();
        let mut row = serde_json::json!(record);
        if let Some(StepMemory { at_peak, phases }) = memory {
            row["memory"] = serde_json::json!(at_peak);
            row["phase_peak_bytes"] = serde_json::json!(phases);
        }
        self.append(row, times)
    }

    pub fn record_evaluation(
        &mut self,
        step: u64,
        split: Split,
        loss: f64,
        times: Breakdown,
    ) -> Result<(), Error> {
        self.evaluations.push((split, loss));
        let key = match split {
            Split::Valid => "valid_loss",
            Split::Test => "test_loss",
        };
        self.append(serde_json::json!({ "step": step, key: loss }), times)
    }

    /// The loss already recorded for `split` at the newest step.
    pub fn evaluation(&self, split: Split) -> Option<f64> {
        self.evaluations.iter().find(|(recorded, _)| *recorded == split).map(|(_, loss)| *loss)
    }

    /// Takes note that the newest step is one without a row.
    pub fn pass_over(&mut self) {
        self.evaluations.clear();
    }

    pub fn sync(&mut self) -> Result<(), Error> {
        self.file.iter_mut().try_for_each(Rows::sync)
    }

    fn append(&mut self, mut row: serde_json::Value, times: Breakdown) -> Result<(), Error> {
        let Some(file) = &mut self.file else {
            return Ok(());
        };
        if !times.is_empty() {
            row["phase_ms"] = serde_json::json!(times);
        }
        file.append(&row)
    }
}
