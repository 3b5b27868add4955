//! The hidden folder that an export is written in, and those that killed exports left behind.

use std::fs::{self, DirEntry, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::config;

const PREFIX: &str = ".tmp";
const RANDOM_LEN: usize = 6;
const SUFFIX: &str = ".partial";
/// Locked while its draft is being written. The system lets go when the process ends.
const LOCK: &str = "lock";
/// What the draft's files are renamed to once they are whole and begin to move out.
const WHOLE: &str = "whole";

/// Removed when it is dropped.
pub(crate) struct Draft {
    files: PathBuf,
    // Before the folder, since Windows removes no open file.
    _lock: File,
    folder: TempDir,
}

impl Draft {
    pub(crate) fn create(parent: &Path) -> io::Result<Self> {
        fs::create_dir_all(parent)?;
        let folder = tempfile::Builder::new()
            .prefix(PREFIX)
            .rand_bytes(RANDOM_LEN)
            .suffix(SUFFIX)
            .tempdir_in(parent)?;
        let lock = File::create_new(folder.path().join(LOCK))?;
        // Where there are no locks, no other export can take this one either, and so leaves it be.
        let _ = lock.lock();
        let files = folder.path().join("files");
        fs::create_dir(&files)?;
        Ok(Self { files, _lock: lock, folder })
    }

    /// The folder to fill.
    pub(crate) fn path(&self) -> &Path {
        &self.files
    }

    /// Moves the files to the folder that the draft lies in, with `last` after all others.
    pub(super) fn move_out(&self, last: &str) -> io::Result<()> {
        fs::rename(&self.files, self.folder.path().join(WHOLE))?;
        move_whole_files(self.folder.path(), last)
    }
}

fn move_whole_files(draft: &Path, last: &str) -> io::Result<()> {
    let (from, to) = (draft.join(WHOLE), draft.join(".."));
    let names = fs::read_dir(&from)?.map(|entry| Ok(entry?.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    if names.iter().any(|name| to.join(name).exists()) {
        return Err(io::ErrorKind::DirectoryNotEmpty.into());
    }
    names.sort_by_key(|name| name == last);
    names.iter().try_for_each(|name| fs::rename(from.join(name), to.join(name)))
}

pub(super) fn is_draft(entry: &DirEntry) -> bool {
    let name = entry.file_name();
    let random = name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.strip_suffix(SUFFIX));
    random.is_some_and(|random| random.len() == RANDOM_LEN)
        && entry.file_type().is_ok_and(|kind| kind.is_dir())
}

/// Removes the drafts in `folder` that no export is writing. One that cannot be removed, such as
/// another user's, stands in nobody's way.
pub(crate) fn remove_abandoned(folder: &Path) {
    for draft in entries(folder).filter(is_draft).map(|entry| entry.path()) {
        // An export takes its lock before it writes anything else.
        let has_begun = entries(&draft).any(|entry| entry.file_name() != LOCK);
        let is_free = || match File::options().write(true).open(draft.join(LOCK)) {
            Ok(lock) => lock.try_lock().is_ok(),
            Err(error) => error.kind() == io::ErrorKind::NotFound,
        };
        if has_begun && is_free() {
            // One that was killed among its last moves has left half a model, and holds the rest.
            let _ = move_whole_files(&draft, config::FILE);
            let _ = fs::remove_dir_all(&draft);
        }
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}
