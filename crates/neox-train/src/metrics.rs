//! `metrics.jsonl`: one row per step and per evaluation.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::memory::StepMemory;
use crate::{Breakdown, Error, Split, StepRecord};

const FILE: &str = "metrics.jsonl";

#[derive(Deserialize)]
struct Row {
    step: u64,
    valid_loss: Option<f64>,
    test_loss: Option<f64>,
}

pub(crate) struct Metrics {
    file: Option<(PathBuf, File)>,
    /// The evaluations on record for the newest step.
    evaluations: Vec<(Split, f64)>,
}

impl Metrics {
    /// Metrics that go nowhere.
    pub fn discard() -> Self {
        Self { file: None, evaluations: Vec::new() }
    }

    /// Opens the file in `folder` to carry on after `step`.
    ///
    /// Rows past that step are about to be trained again. They move to a file of their own,
    /// whose path is returned, so that each step is in `metrics.jsonl` once and none is lost.
    pub fn open(folder: &Path, step: u64) -> Result<(Self, Option<PathBuf>), Error> {
        let path = folder.join(FILE);
        let open = || {
            fs::create_dir_all(folder)?;
            let mut file = OpenOptions::new()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .open(&path)?;
            let (kept, evaluations) = scan(&file, step)?;
            let moved = (kept < file.metadata()?.len())
                .then(|| move_tail(&mut file, kept, folder))
                .transpose()?;
            file.seek(SeekFrom::End(0))?;
            Ok((Self { file: Some((path.clone(), file)), evaluations }, moved))
        };
        open().map_err(Error::writing(&path))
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

    fn append(&mut self, mut row: serde_json::Value, times: Breakdown) -> Result<(), Error> {
        let Some((path, file)) = &mut self.file else {
            return Ok(());
        };
        if !times.is_empty() {
            row["phase_ms"] = serde_json::json!(times);
        }
        file.write_all(format!("{row}\n").as_bytes()).map_err(Error::writing(path))
    }
}

/// The length of the whole rows up to `step`, and the evaluations at that step.
fn scan(file: &File, step: u64) -> io::Result<(u64, Vec<(Split, f64)>)> {
    let (mut reader, mut line) = (BufReader::new(file), Vec::new());
    let (mut kept, mut evaluations) = (0, Vec::new());
    while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        // A line that is not a row is somebody's edit, and stays.
        if let Ok(row) = serde_json::from_slice::<Row>(&line) {
            if row.step > step {
                break;
            }
            if row.step == step {
                evaluations.extend(row.valid_loss.map(|loss| (Split::Valid, loss)));
                evaluations.extend(row.test_loss.map(|loss| (Split::Test, loss)));
            }
        }
        kept += line.len() as u64;
        line.clear();
    }
    Ok((kept, evaluations))
}

fn move_tail(file: &mut File, kept: u64, folder: &Path) -> io::Result<PathBuf> {
    let path = crate::unused_path(|n| folder.join(format!("metrics.superseded-{n}.jsonl")));
    file.seek(SeekFrom::Start(kept))?;
    io::copy(file, &mut File::create_new(&path)?)?;
    file.set_len(kept)?;
    Ok(path)
}
