//! What a run folder says of its run. Any of its files may be missing or half written.

mod metrics;
mod precision;

use std::path::Path;

use neox_metrics::{METRICS, PRECISION, RUN_FILE, RunFile};

use crate::{Error, read_json};
pub use metrics::Metrics;
pub(crate) use precision::{Layer, Precision, READINGS, Reading};

pub(crate) struct Run {
    pub name: String,
    pub description: RunFile,
    pub metrics: Metrics,
    pub precision: Precision,
    /// What could not be read.
    pub notices: Vec<String>,
}

impl Run {
    pub fn is_in(folder: &Path) -> bool {
        [METRICS, RUN_FILE].iter().any(|file| folder.join(file).exists())
    }

    pub fn read(name: String, folder: &Path) -> Result<Self, Error> {
        let (metrics, precision) = (Metrics::read(folder)?, Precision::read(folder)?);
        let damage = [(METRICS, metrics.damaged), (PRECISION, precision.damaged)];
        let mut notices: Vec<_> = damage
            .iter()
            .filter(|(_, lines)| *lines > 0)
            .map(|(file, lines)| {
                format!("{}: lines left out as unreadable: {lines}", folder.join(file).display())
            })
            .collect();
        let description = read_json(&folder.join(RUN_FILE)).unwrap_or_else(|error| {
            notices.push(error.to_string());
            None
        });
        Ok(Self { name, description: description.unwrap_or_default(), metrics, precision, notices })
    }
}
