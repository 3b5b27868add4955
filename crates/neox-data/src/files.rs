//! File handling that the readers, the writers and both caches share.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::{Error, Result};

/// Appends to the last component. `with_extension` would eat the tail of a prefix like `pile.v2`.
pub(crate) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Opens a regular file, and gives its length. Pipes are refused, since inputs are read twice.
pub(crate) fn open(path: &Path) -> Result<(File, u64)> {
    let metadata = fs::metadata(path).map_err(Error::reading(path))?;
    if metadata.is_dir() {
        return Err(Error::file(path, "this is a folder, not a file"));
    }
    if !metadata.is_file() {
        return Err(Error::file(path, "this is a pipe or a device; save it as a file first"));
    }
    Ok((File::open(path).map_err(Error::reading(path))?, metadata.len()))
}

pub(crate) fn create_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).map_err(Error::changing("create the folder", path))
}

/// Creates the folder that `path` will lie in, and returns it.
pub(crate) fn create_parent(path: &Path) -> Result<&Path> {
    let parent = path.parent().unwrap_or(Path::new(""));
    create_folder(parent)?;
    Ok(parent)
}

/// A file that takes its name only once it is whole, and is removed if dropped before.
pub(crate) struct PartialFile {
    file: NamedTempFile,
    target: PathBuf,
}

impl PartialFile {
    /// Starts `<target>.<random>.partial`, creating its folder.
    pub(crate) fn create(target: PathBuf) -> Result<Self> {
        let name = Path::new(target.file_name().unwrap_or_default());
        let file = tempfile::Builder::new()
            .prefix(&with_suffix(name, "."))
            .suffix(".partial")
            // Unlike `tempfile_in`, this follows the umask, so that colleagues can read the result.
            .make_in(create_parent(&target)?, |path| File::create_new(path))
            .map_err(Error::writing(&target))?;
        Ok(Self { file, target })
    }

    /// A handle to write through.
    pub(crate) fn handle(&self) -> Result<File> {
        self.file.as_file().try_clone().map_err(Error::writing(&self.target))
    }

    /// A handle with a position of its own, at the start.
    pub(crate) fn reopen(&self) -> Result<File> {
        self.file.reopen().map_err(Error::reading(&self.target))
    }

    pub(crate) fn target(&self) -> &Path {
        &self.target
    }

    /// Waits for the disk, then gives the file its name.
    pub(crate) fn commit(self) -> Result<()> {
        let failed = Error::writing(&self.target);
        self.file.as_file().sync_all().map_err(&failed)?;
        self.file.persist(&self.target).map_err(|error| failed(error.error))?;
        Ok(())
    }
}

/// Removes a file that may not be there.
pub(crate) fn remove_if_present(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
            Err(Error::changing("replace", path)(error))
        }
        _ => Ok(()),
    }
}
