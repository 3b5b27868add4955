//! What a run folder says of its run. Any of its files may be missing or half written.

mod metrics;
mod precision;

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use crate::{Error, read_json};
pub use metrics::Metrics;
pub(crate) use precision::{Layer, Precision, READINGS, Reading};

const DESCRIPTION: &str = "run.json";

/// Bytes or milliseconds, by the name of a category or a phase.
pub(crate) type Shares = BTreeMap<String, f64>;

pub(crate) struct Run {
    pub name: String,
    pub description: Description,
    pub metrics: Metrics,
    pub precision: Precision,
    /// What could not be read.
    pub notices: Vec<String>,
}

/// `run.json`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Description {
    pub label: Option<String>,
    pub device: Option<String>,
    pub parameters: Option<u64>,
    pub train_iters: Option<u64>,
    pub planned: Option<Shares>,
    pub measured: Option<Shares>,
    pub phase_peak_bytes: Option<Shares>,
    pub alternatives: Vec<Alternative>,
}

/// The plan of the same run at another precision.
#[derive(Deserialize)]
pub(crate) struct Alternative {
    pub label: String,
    pub planned: Shares,
}

impl Run {
    pub fn is_in(folder: &Path) -> bool {
        [metrics::FILE, DESCRIPTION].iter().any(|file| folder.join(file).exists())
    }

    pub fn read(name: String, folder: &Path) -> Result<Self, Error> {
        let (metrics, precision) = (Metrics::read(folder)?, Precision::read(folder)?);
        let damage = [(metrics::FILE, metrics.damaged), (precision::FILE, precision.damaged)];
        let mut notices: Vec<_> = damage
            .iter()
            .filter(|(_, lines)| *lines > 0)
            .map(|(file, lines)| {
                format!("{}: lines left out as unreadable: {lines}", folder.join(file).display())
            })
            .collect();
        let description = read_json(&folder.join(DESCRIPTION)).unwrap_or_else(|error| {
            notices.push(error.to_string());
            None
        });
        Ok(Self { name, description: description.unwrap_or_default(), metrics, precision, notices })
    }
}
