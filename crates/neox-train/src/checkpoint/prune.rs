//! Removes old checkpoints, and nothing else.

use std::fs;
use std::path::Path;

use super::manifest::Manifest;
use super::{DRAFT, MANIFEST, disk, step_folders};
use crate::Error;

/// Keeps `keep` checkpoints, counting back from that of step `newest`.
pub(super) fn prune(root: &Path, newest: u64, keep: usize) -> Result<(), Error> {
    let earlier = step_folders(root).into_iter().rev().filter(|(step, _)| *step < newest);
    let ours = earlier.filter(|(step, folder)| is_ours(folder, *step));
    for (_, folder) in ours.skip(keep.saturating_sub(1)) {
        // Renamed first, so that a kill leaves no half of it under a checkpoint's name.
        let draft = root.join(DRAFT);
        disk::remove_if_present(&draft)
            .and_then(|()| fs::rename(&folder, &draft))
            .and_then(|()| fs::remove_dir_all(&draft))
            .map_err(Error::writing(&folder))?;
    }
    Ok(())
}

/// Whether we wrote all of `folder`. Hidden files, which file managers leave, do not count.
fn is_ours(folder: &Path, step: u64) -> bool {
    let (Ok(manifest), Ok(mut entries)) = (Manifest::read(folder), fs::read_dir(folder)) else {
        return false;
    };
    let is_expected = |entry: fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_known = name == MANIFEST || manifest.files.contains_key(&name);
        (is_known || name.starts_with('.')) && entry.file_type().is_ok_and(|kind| !kind.is_dir())
    };
    !folder.is_symlink()
        && manifest.position.step == step
        && entries.all(|entry| entry.is_ok_and(is_expected))
}
