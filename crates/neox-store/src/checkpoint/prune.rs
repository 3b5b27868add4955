//! Removes old checkpoints, and nothing else.

use std::path::Path;
use std::{fs, io};

use super::disk::{remove_if_present, unless_gone};
use super::manifest::Manifest;
use super::names::{DRAFT, MANIFEST, OPTIMIZER, name_of};
use super::write;

/// Removes the checkpoint of `step`, if all of it is as we wrote it.
pub(super) fn remove(root: &Path, step: u64) -> io::Result<()> {
    let (folder, draft) = (root.join(name_of(step)), root.join(DRAFT));
    if !Manifest::read(&folder).is_ok_and(|manifest| is_ours(&folder, step, &manifest)) {
        return Ok(());
    }
    // Renamed first, so that a kill leaves no half of it under a checkpoint's name.
    unless_gone(
        remove_if_present(&draft)
            .and_then(|()| fs::rename(&folder, &draft))
            .and_then(|()| fs::remove_dir_all(&draft)),
    )
}

/// Removes the optimizer's state from the checkpoint of `step`, which stays whole without it.
pub(super) fn remove_optimizer(root: &Path, step: u64) -> io::Result<()> {
    let folder = root.join(name_of(step));
    if !Manifest::read(&folder).is_ok_and(|manifest| is_ours(&folder, step, &manifest)) {
        return Ok(());
    }
    write::amend(&folder, |manifest| manifest.files.remove(OPTIMIZER).is_some())?;
    unless_gone(fs::remove_file(folder.join(OPTIMIZER)))
}

/// Whether we wrote all of `folder`. Hidden files, which file managers leave, do not count.
pub(super) fn is_ours(folder: &Path, step: u64, manifest: &Manifest) -> bool {
    let Ok(mut entries) = fs::read_dir(folder) else {
        return false;
    };
    let is_expected = |entry: fs::DirEntry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_known = name == MANIFEST || name == OPTIMIZER || manifest.files.contains_key(&name);
        (is_known || name.starts_with('.')) && entry.file_type().is_ok_and(|kind| !kind.is_dir())
    };
    !folder.is_symlink()
        && manifest.position.step == step
        && entries.all(|entry| entry.is_ok_and(is_expected))
}
