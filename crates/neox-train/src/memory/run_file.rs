//! `run.json`: what a run is, and its memory as planned and as measured.

use std::fs;
use std::path::PathBuf;

use neox_config::Run;
use serde_json::{Value, json};

use super::{MemoryUse, PhasePeaks};
use crate::{DeviceChoice, Error, Plan};

const VERSION: u32 = 1;

pub(crate) struct RunFile {
    path: PathBuf,
    contents: Value,
}

impl RunFile {
    /// Writes the file, unless the run has no `log_dir`. A run that `resumes` keeps the
    /// measurements on record until it has its own.
    pub fn create(
        run: &Run,
        vocab: usize,
        device: DeviceChoice,
        resumes: bool,
    ) -> Result<Option<Self>, Error> {
        let Some(folder) = &run.log_dir else {
            return Ok(None);
        };
        let (path, plan) = (folder.join("run.json"), Plan::new(run, vocab, device)?);
        let alternatives: Vec<_> = Plan::alternatives(run, vocab, device)?
            .iter()
            .map(|other| json!({ "label": other.label, "planned": other.memory }))
            .collect();
        let earlier = resumes.then(|| serde_json::from_slice(&fs::read(&path).ok()?).ok());
        let earlier: Value = earlier.flatten().unwrap_or_default();
        let contents = json!({
            "version": VERSION,
            "label": plan.label,
            "device": device.to_string(),
            "parameters": plan.parameters,
            "train_iters": run.steps.train,
            "tokens_per_step": run.batch.global() * run.batch.seq_length,
            "planned": plan.memory,
            "alternatives": alternatives,
            "measured": earlier["measured"],
            "phase_peak_bytes": earlier["phase_peak_bytes"],
        });
        let file = Self { path, contents };
        file.write().map(|()| Some(file))
    }

    pub fn record(&mut self, measured: MemoryUse, phases: &PhasePeaks) -> Result<(), Error> {
        self.contents["measured"] = json!(measured);
        self.contents["phase_peak_bytes"] = json!(phases);
        self.write()
    }

    /// Aside first, so that a report of a live run never reads half of it.
    fn write(&self) -> Result<(), Error> {
        let draft = self.path.with_added_extension("partial");
        // The folder may have been removed since the run began.
        (self.path.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| fs::write(&draft, format!("{:#}\n", self.contents)))
            .and_then(|()| fs::rename(&draft, &self.path))
            .map_err(Error::writing(&self.path))
    }
}
