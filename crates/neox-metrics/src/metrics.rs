//! `metrics.jsonl`, as a run writes it.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use crate::{HeldOut, METRICS, Row, Rows, WriteError};

/// The validation losses in the metrics of `folder` by step, if it has any metrics.
pub fn validation_losses(folder: &Path) -> Option<HashMap<u64, f64>> {
    let lines = BufReader::new(File::open(folder.join(METRICS)).ok()?).split(b'\n');
    let losses = lines.map_while(Result::ok).filter_map(|line| finite_evaluation(&line));
    Some(
        losses
            .filter(|(_, it)| it.0 == HeldOut::Validation)
            .map(|(step, it)| (step, it.1))
            .collect(),
    )
}

fn finite_evaluation(line: &[u8]) -> Option<(u64, (HeldOut, f64))> {
    let Ok(Row::Evaluation(row)) = serde_json::from_slice(line) else { return None };
    row.result().1.is_finite().then(|| (row.step, row.result()))
}

/// A run's rows. By default they go nowhere.
#[derive(Default)]
pub struct Metrics {
    file: Option<Rows>,
    /// Those on record for the newest step.
    evaluations: Vec<(HeldOut, f64)>,
}

impl Metrics {
    /// Opens the file in `folder` to carry on after `step`, as [`Rows::open`] does.
    pub fn open(folder: &Path, step: u64) -> Result<(Self, Option<PathBuf>), WriteError> {
        let mut evaluations = Vec::new();
        let recall = |line: &[u8]| evaluations.extend(finite_evaluation(line).map(|it| it.1));
        let (file, moved) = Rows::open(folder.join(METRICS), step, recall)?;
        Ok((Self { file: Some(file), evaluations }, moved))
    }

    /// Adds a row.
    pub fn record(&mut self, row: &Row) -> Result<(), WriteError> {
        match row {
            Row::Step(_) => self.evaluations.clear(),
            Row::Evaluation(row) => self.evaluations.push(row.result()),
        }
        self.file.iter_mut().try_for_each(|file| file.append(row))
    }

    /// The loss already recorded for `part` at the newest step.
    pub fn evaluation(&self, part: HeldOut) -> Option<f64> {
        self.evaluations.iter().find(|(recorded, _)| *recorded == part).map(|(_, loss)| *loss)
    }

    /// Takes note that the newest step is one without a row.
    pub fn pass_over(&mut self) {
        self.evaluations.clear();
    }

    /// See [`Rows::sync`].
    pub fn sync(&mut self) -> Result<(), WriteError> {
        self.file.iter_mut().try_for_each(Rows::sync)
    }
}
