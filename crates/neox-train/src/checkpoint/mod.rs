//! The run folder: `global_step<N>/` checkpoints, and `latest`, which names the newest.
//!
//! docs/checkpoints.md states the format.

mod description;
mod disk;
mod find;
mod ledger;
mod load;
mod manifest;
mod migration;
mod prune;
mod publish;
mod save;
mod survey;
pub(crate) mod tensors;
mod write;

use std::fs;
use std::path::{Path, PathBuf};

pub(crate) use description::Description;
pub(crate) use disk::Room;
pub(crate) use load::{Checkpoint, Needs};
pub use manifest::check_manifest;
pub(crate) use manifest::{Position, Retention, Spike};
pub(crate) use migration::Migrated;
pub(crate) use save::Saver;
pub(crate) use survey::best;

pub(crate) const LATEST: &str = "latest";
const MANIFEST: &str = "manifest.json";
const MODEL: &str = "model.safetensors";
const OPTIMIZER: &str = "optimizer.safetensors";
const CONFIG: &str = "neox_config.json";
const TOKENIZER: &str = "tokenizer.json";
/// A checkpoint on its way in or out. No reader looks at it.
const DRAFT: &str = "checkpoint.partial";
const PREFIX: &str = "global_step";

fn name_of(step: u64) -> String {
    format!("{PREFIX}{step}")
}

/// `global_step007` is not a name that we give.
pub(crate) fn step_of(name: &str) -> Option<u64> {
    name.strip_prefix(PREFIX)?.parse().ok().filter(|&step| name_of(step) == name)
}

/// The `global_step<N>` folders in `root`, ascending. A root that cannot be listed has none.
fn step_folders(root: &Path) -> Vec<(u64, PathBuf)> {
    let numbered =
        |entry: fs::DirEntry| Some((step_of(entry.file_name().to_str()?)?, entry.path()));
    let mut folders: Vec<_> =
        fs::read_dir(root).into_iter().flatten().flatten().filter_map(numbered).collect();
    folders.sort();
    folders
}

/// How many checkpoints the run folder `root` holds.
pub(crate) fn count(root: &Path) -> u64 {
    step_folders(root).len() as u64
}

/// Whether `name` stays in the folder that it is joined to.
fn is_plain_name(name: &str) -> bool {
    Path::new(name).file_name().is_some_and(|last| last == name)
}

/// Refuses to save among checkpoints that this run does not continue: it would overwrite or
/// prune them.
pub(crate) fn check_not_foreign(save: &Path, resume: Option<&Checkpoint>) -> Result<(), String> {
    match step_folders(save).last() {
        Some((_, folder)) if !resume.is_some_and(|checkpoint| checkpoint.is_in(save)) => {
            Err(format!(
                "{} is from another run; set `load` to {} to resume that run, or save elsewhere",
                folder.display(),
                save.display(),
            ))
        }
        _ => Ok(()),
    }
}
