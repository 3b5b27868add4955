//! What each checkpoint of a run folder is kept for, and which is the best.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use neox_metrics::validation_losses;
use serde_json::Value;

use super::description::whole;
use super::manifest::Manifest;
use super::names::{CONFIG, step_folders};
use super::{Retention, prune};

/// One checkpoint whose manifest is whole and agrees with its name.
pub(super) struct Entry {
    pub step: u64,
    pub folder: PathBuf,
    /// `None` for one that has been linked or added to, which is the user's.
    pub retention: Option<Retention>,
    pub valid_loss: Option<f64>,
    /// Losses compare only where this is the same.
    pub validation_fingerprint: String,
}

/// The checkpoint with the lowest validation loss.
pub struct Best {
    pub(super) step: u64,
    /// Where it is.
    pub folder: PathBuf,
    /// That loss.
    pub loss: f64,
}

/// The best of those in `root` whose losses compare with the last on record; of equals, the first.
pub fn best_checkpoint(root: &Path) -> Option<Best> {
    best_up_to(root, u64::MAX)
}

/// The same among those up to step `newest`.
pub(super) fn best_up_to(root: &Path, newest: u64) -> Option<Best> {
    let mut entries = survey(root, step_folders(root));
    entries.retain(|entry| entry.valid_loss.is_some() && entry.step <= newest);
    let fingerprint = entries.last()?.validation_fingerprint.clone();
    entries
        .into_iter()
        .filter(|entry| entry.validation_fingerprint == fingerprint)
        .filter_map(|it| Some(Best { step: it.step, loss: it.valid_loss?, folder: it.folder }))
        .min_by(|a, b| a.loss.total_cmp(&b.loss))
}

/// Reads the manifests of `folders`, which are in `root`.
pub(super) fn survey(root: &Path, folders: Vec<(u64, PathBuf)>) -> Vec<Entry> {
    let logged = OnceCell::new();
    let entry = |(step, folder): (u64, PathBuf)| {
        let manifest = Manifest::read(&folder).ok().filter(|it| it.position.step == step)?;
        let (retention, valid_loss) = match manifest.retention {
            Some(retention) => (retention, manifest.valid_loss),
            None => {
                let config: Value =
                    serde_json::from_slice(&fs::read(folder.join(CONFIG)).ok()?).ok()?;
                let losses = logged.get_or_init(|| logged_losses(root, &config));
                (implied_retention(&manifest, &config), losses.get(&step).copied())
            }
        };
        Some(Entry {
            step,
            retention: prune::is_ours(&folder, step, &manifest).then_some(retention),
            folder,
            valid_loss,
            validation_fingerprint: manifest.description.validation_fingerprint,
        })
    };
    folders.into_iter().filter_map(entry).collect()
}

/// For a manifest that records no retention, what the `config` of its run says of its step.
fn implied_retention(manifest: &Manifest, config: &Value) -> Retention {
    let last = manifest.description.last_step(config);
    let listed = config["extra_save_iters"].as_array().into_iter().flatten().filter_map(whole);
    match listed.chain(last).any(|step| step == manifest.position.step) {
        true => Retention::Permanent,
        false => Retention::Recent,
    }
}

/// The run folder may have been moved since its `log_dir` was named, so its own metrics come first.
fn logged_losses(root: &Path, config: &Value) -> HashMap<u64, f64> {
    let folders = [Some(root), config["log_dir"].as_str().map(Path::new)];
    folders.into_iter().flatten().find_map(validation_losses).unwrap_or_default()
}
