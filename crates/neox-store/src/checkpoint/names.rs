//! What the folders and files of a run are called.

use std::fs;
use std::path::{Path, PathBuf};

pub(crate) const LATEST: &str = "latest";
pub(super) const MANIFEST: &str = "manifest.json";
pub(super) const MODEL: &str = "model.safetensors";
/// In a LoRA run, all weights but the adapters.
pub(super) const FROZEN: &str = "frozen.safetensors";
pub(super) const OPTIMIZER: &str = "optimizer.safetensors";
pub(super) const CONFIG: &str = "neox_config.json";
pub(super) const TOKENIZER: &str = "tokenizer.json";
pub(super) const REFERENCE: &str = "reference.bin";
/// A checkpoint on its way in or out. No reader looks at it.
pub(super) const DRAFT: &str = "checkpoint.partial";
const PREFIX: &str = "global_step";

pub(super) fn name_of(step: u64) -> String {
    format!("{PREFIX}{step}")
}

/// `global_step007` is not a name that we give.
pub(crate) fn step_of(name: &str) -> Option<u64> {
    name.strip_prefix(PREFIX)?.parse().ok().filter(|&step| name_of(step) == name)
}

/// The `global_step<N>` folders in `root`, ascending. A root that cannot be listed has none.
pub(crate) fn step_folders(root: &Path) -> Vec<(u64, PathBuf)> {
    let numbered =
        |entry: fs::DirEntry| Some((step_of(entry.file_name().to_str()?)?, entry.path()));
    let mut folders: Vec<_> =
        fs::read_dir(root).into_iter().flatten().flatten().filter_map(numbered).collect();
    folders.sort();
    folders
}

/// How many checkpoints the run folder `root` holds.
pub fn count_checkpoints(root: &Path) -> u64 {
    step_folders(root).len() as u64
}

/// Whether `name` stays in the folder that it is joined to.
pub(super) fn is_plain_name(name: &str) -> bool {
    Path::new(name).file_name().is_some_and(|last| last == name)
}
