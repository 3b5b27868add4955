//! The renames by which checkpoints join a run's history, and leave it.
//!
//! Each is durable before the next, so `latest` never names what a power cut can undo.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::disk::{sync_file, sync_folder, unless_gone};
use super::names::{DRAFT, LATEST, name_of, step_folders};

const LATEST_DRAFT: &str = "latest.partial";

/// Gives the draft the name of `step`, and points `latest` at it. The checkpoints of `overtaken`,
/// which a run that went back has caught up with, must be neither pruned nor resumed from.
pub(super) fn publish(root: &Path, step: u64, overtaken: Vec<u64>) -> io::Result<()> {
    draft_latest(root, step)?;
    for step in overtaken.into_iter().chain([step]) {
        unless_gone(set_aside(&root.join(name_of(step)), "superseded").map(drop))?;
    }
    fs::rename(root.join(DRAFT), root.join(name_of(step)))?;
    sync_folder(root)?;
    publish_latest(root)
}

/// Sets aside the checkpoints after step `healthy`, up to that of `newest`. Returns where they
/// went, and the step of the one that is now the newest.
pub(super) fn withdraw(
    root: &Path,
    healthy: u64,
    newest: u64,
) -> io::Result<(Vec<PathBuf>, Option<u64>)> {
    let ours = step_folders(root).into_iter().filter(|(step, _)| *step <= newest);
    let (kept, spoilt): (Vec<_>, Vec<_>) = ours.partition(|(step, _)| *step <= healthy);
    let last = kept.last().map(|(step, _)| *step);
    match last {
        Some(step) => draft_latest(root, step).and_then(|()| publish_latest(root))?,
        None => unless_gone(fs::remove_file(root.join(LATEST)))?,
    }
    let moved = spoilt.iter().map(|(_, folder)| set_aside(folder, "diverged"));
    let moved = moved.collect::<io::Result<_>>()?;
    sync_folder(root).map(|()| (moved, last))
}

fn set_aside(folder: &Path, reason: &str) -> io::Result<PathBuf> {
    let aside = neox_metrics::unused_path(|n| folder.with_extension(format!("{reason}-{n}")));
    fs::rename(folder, &aside).map(|()| aside)
}

fn draft_latest(root: &Path, step: u64) -> io::Result<()> {
    let draft = root.join(LATEST_DRAFT);
    fs::write(&draft, name_of(step)).and_then(|()| sync_file(&draft))
}

fn publish_latest(root: &Path) -> io::Result<()> {
    fs::rename(root.join(LATEST_DRAFT), root.join(LATEST)).and_then(|()| sync_folder(root))
}
