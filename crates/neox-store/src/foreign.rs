//! Keeps a run from replacing files of the user's, or of another run, that have the names of a run's own.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use neox_metrics::{METRICS, PRECISION, RUN_FILE};
use serde_json::Value;

use crate::Checkpoint;
use crate::checkpoint::names::{LATEST, step_folders, step_of};

/// Far more than a `run.json` or a `latest` of ours has.
const MOST_BYTES: u64 = 1 << 20;

/// Refuses a `log_dir` in which the run would change a file that neox8 did not write. A run that
/// `resumes` has been there before, whatever has become of its `run.json`.
pub fn check_logs(folder: &Path, resumes: bool) -> Result<(), String> {
    let run_file = folder.join(RUN_FILE);
    let parsed = start_of(&run_file).and_then(|it| serde_json::from_reader::<_, Value>(it).ok());
    let is_ours =
        |json: Value| ["version", "planned", "label"].iter().all(|key| json.get(key).is_some());
    match parsed.map(is_ours) {
        Some(true) => Ok(()),
        Some(false) => Err(refusal(run_file)),
        None if resumes => Ok(()),
        // A run writes `run.json` before the others.
        None => {
            let logs = [METRICS, PRECISION].map(|name| folder.join(name));
            let taken = [run_file].into_iter().chain(logs).find(|path| holds_something(path));
            taken.map(refusal).map_or(Ok(()), Err)
        }
    }
}

/// The same for the `save` folder of a run that has no checkpoint there.
pub fn check_latest(folder: &Path) -> Result<(), String> {
    let (path, mut name) = (folder.join(LATEST), String::new());
    let is_ours = start_of(&path).is_some_and(|mut file| file.read_to_string(&mut name).is_ok())
        && step_of(name.trim()).is_some();
    if holds_something(&path) && !is_ours { Err(refusal(path)) } else { Ok(()) }
}

/// Refuses to save among checkpoints that this run does not continue: it would overwrite or
/// prune them.
pub fn check_checkpoints(save: &Path, resume: Option<&Checkpoint>) -> Result<(), String> {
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

fn start_of(path: &Path) -> Option<impl Read + use<>> {
    Some(BufReader::new(File::open(path).ok()?.take(MOST_BYTES)))
}

fn holds_something(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|file| !file.is_file() || file.len() > 0)
}

fn refusal(path: PathBuf) -> String {
    format!(
        "{} is not from a run of neox8, which would replace it; move it, or use another folder",
        path.display()
    )
}
