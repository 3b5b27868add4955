//! `run.json`.

use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::{MemoryUse, PhasePeaks, WriteError};

/// The name of a [`RunFile`].
pub const RUN_FILE: &str = "run.json";

/// What a run is, and its memory as planned and as measured.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RunFile {
    /// That of this format.
    pub version: u32,
    /// Its formats in a few words.
    pub label: Option<String>,
    /// Its value of `--device`.
    pub device: Option<String>,
    /// How many the model has.
    pub parameters: Option<u64>,
    /// Its steps.
    pub train_iters: Option<u64>,
    /// Those of a full batch.
    pub tokens_per_step: Option<u64>,
    /// Its plan.
    pub planned: Option<MemoryUse>,
    /// The plans of the same run at other precisions.
    pub alternatives: Vec<Alternative>,
    /// Its fullest step, once it has taken one.
    pub measured: Option<MemoryUse>,
    /// The same by phase.
    pub phase_peak_bytes: Option<PhasePeaks>,
}

/// The plan of a run at another precision.
#[derive(Debug, Serialize, Deserialize)]
pub struct Alternative {
    /// That precision in a few words.
    pub label: String,
    /// The plan.
    pub planned: MemoryUse,
}

impl RunFile {
    /// The `version` that is written.
    pub const VERSION: u32 = 1;

    /// The one in `folder`, if that has one which can be read.
    pub fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join(RUN_FILE)).ok()?).ok()
    }

    /// Writes it aside first, so that a report of a live run never reads half of it.
    pub fn write(&self, folder: &Path) -> Result<(), WriteError> {
        let path = folder.join(RUN_FILE);
        let draft = path.with_added_extension("partial");
        // The folder may have been removed since the run began.
        fs::create_dir_all(folder)
            .and_then(|()| fs::write(&draft, format!("{:#}\n", serde_json::json!(self))))
            .and_then(|()| fs::rename(&draft, &path))
            .map_err(WriteError::at(&path))
    }
}
