//! Writing into a folder that may be unwritable, taken or gone.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};

/// A file or folder of a run could not be written.
#[derive(Debug, thiserror::Error)]
#[error("cannot write {}: {cause}", path.display())]
pub struct WriteError {
    /// The file or folder.
    pub path: PathBuf,
    /// The system's error.
    pub cause: io::Error,
}

impl WriteError {
    /// For `map_err`.
    pub fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        |cause| Self { path: path.to_owned(), cause }
    }
}

/// The first of `name(1)`, `name(2)` and so on that does not exist.
pub fn unused_path(name: impl Fn(u64) -> PathBuf) -> PathBuf {
    (1..=u64::MAX).map(name).find(|path| !path.exists()).expect("a folder is finite")
}

/// Makes `folder`, and finds now that it is unwritable, and not when there is work to lose.
pub fn check_writable(folder: &Path) -> Result<(), WriteError> {
    let probe = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    probe.map(drop).map_err(WriteError::at(folder))
}

/// If nothing is at `path` any more, copies the open `file` there and goes on with the copy.
pub(crate) fn put_back(file: &mut File, path: &Path) -> io::Result<()> {
    if path.symlink_metadata().is_ok() {
        return Ok(());
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut old = std::mem::replace(file, File::create_new(path)?);
    old.rewind().and_then(|()| io::copy(&mut old, file)).map(drop)
}
