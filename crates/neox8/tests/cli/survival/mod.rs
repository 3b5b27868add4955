//! Runs that meet kills, signals, damaged files, full disks, each other and divergence.

mod added_tokens;
mod blow_up;
mod damage;
#[cfg(unix)]
mod disk;
pub mod divergence;
#[cfg(unix)]
mod folders;
pub mod format;
#[cfg(unix)]
mod kills;
#[cfg(unix)]
mod links;
mod retention;
#[cfg(unix)]
mod signals;
#[cfg(unix)]
mod terminal;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::Project;

/// The contents of every file under `folder`, by its path from there.
fn files(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut all = BTreeMap::new();
    for entry in folder.read_dir().unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        if entry.path().is_dir() {
            all.extend(files(&entry.path()).into_iter().map(|(path, it)| (name.join(path), it)));
        } else {
            all.insert(name, fs::read(entry.path()).unwrap());
        }
    }
    all
}

fn copy(from: &Path, to: &Path) {
    for (name, contents) in files(from) {
        fs::create_dir_all(to.join(&name).parent().unwrap()).unwrap();
        fs::write(to.join(name), contents).unwrap();
    }
}

impl Project {
    /// The name in a run's `latest`, if it has one.
    pub fn latest(&self, run: &str) -> Option<String> {
        fs::read_to_string(self.path(run).join("latest")).ok()
    }

    /// The steps of a run's checkpoints, ascending.
    pub fn saved_steps(&self, run: &str) -> Vec<u64> {
        let names = self.path(run).read_dir().unwrap().map(|entry| entry.unwrap().file_name());
        let mut steps: Vec<_> = names
            .filter_map(|name| name.to_str()?.strip_prefix("global_step")?.parse().ok())
            .collect();
        steps.sort_unstable();
        steps
    }

    /// The weights and the optimizer's state in a run's newest checkpoint.
    pub fn tensors(&self, run: &str) -> [Vec<u8>; 2] {
        let name = self.latest(run).unwrap();
        ["model", "optimizer"].map(|file| self.read(&format!("{run}/{name}/{file}.safetensors")))
    }

    /// A project with the committed run of format version 1 in `run`, and its config in `v1.yml`.
    fn with_stored_run() -> Self {
        let project = Self::new();
        let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/checkpoint-v1");
        copy(&stored, project.0.path());
        project
    }
}
