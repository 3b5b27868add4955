//! The run folder: `global_step<N>/` checkpoints, and `latest`, which names the newest.

mod description;
mod load;
mod manifest;
mod save;
pub(crate) mod tensors;

use std::fs;
use std::path::{Path, PathBuf};

pub(crate) use description::Description;
pub(crate) use load::Checkpoint;
pub(crate) use save::Saver;

const LATEST: &str = "latest";
const MANIFEST: &str = "manifest.json";
const MODEL: &str = "model.safetensors";
const OPTIMIZER: &str = "optimizer.safetensors";
const TOKENIZER: &str = "tokenizer.json";
const PREFIX: &str = "global_step";

/// The `global_step<N>` folders in `root`, ascending. A root that cannot be listed has none.
fn step_folders(root: &Path) -> Vec<(u64, PathBuf)> {
    let numbered = |entry: fs::DirEntry| {
        Some((entry.file_name().to_str()?.strip_prefix(PREFIX)?.parse().ok()?, entry.path()))
    };
    let mut folders: Vec<_> =
        fs::read_dir(root).into_iter().flatten().flatten().filter_map(numbered).collect();
    folders.sort();
    folders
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
