//! The hub cache's layout, shared with the Python library.
//!
//! ```text
//! models--<owner>--<name>/
//!   blobs/<etag>               the content
//!   blobs/<etag>.incomplete    its start, while it is being downloaded
//!   snapshots/<commit>/<file>  a link to a blob
//!   refs/<revision>            the commit that a branch or tag last stood for
//!   .no_exist/<commit>/<file>  empty, for a file that the commit lacks
//! .locks/models--<owner>--<name>/<etag>.lock
//! ```

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::{HubFile, is_commit};
use crate::progress::note;
use crate::{Error, Result, files};

/// One model's folder in the cache.
pub(super) struct RepoCache {
    folder: PathBuf,
    locks: PathBuf,
}

impl RepoCache {
    pub(super) fn new(cache: &Path, repo: &str) -> Self {
        let name = format!("models--{}", repo.replace('/', "--"));
        Self { folder: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    /// The cached file as of the last time that the hub was asked about `revision`.
    pub(super) fn find(&self, revision: &str, name: &str) -> Option<PathBuf> {
        Some(self.snapshot(&self.commit(revision)?, name)).filter(|path| path.is_file())
    }

    pub(super) fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    pub(super) fn snapshot(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(name)
    }

    /// Makes a blob appear as `name` in the snapshot of `commit`.
    pub(super) fn link(&self, commit: &str, name: &str, etag: &str) -> Result<()> {
        let snapshot = self.snapshot(commit, name);
        files::create_parent(&snapshot)?;
        if !snapshot.exists() {
            // A link may have outlived its blob.
            files::remove_if_present(&snapshot)?;
        }
        // Relative, so that the cache can be moved or mounted elsewhere.
        #[cfg(unix)]
        let linked = std::os::unix::fs::symlink(
            format!("{}blobs/{etag}", "../".repeat(1 + name.split('/').count())),
            &snapshot,
        );
        #[cfg(not(unix))]
        let linked = fs::hard_link(self.blob(etag), &snapshot);
        match linked {
            // Another process made the same link.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            linked => linked.map_err(Error::writing(&snapshot)),
        }
    }

    /// Waits until no other process, of ours or of Python's, is downloading this blob.
    pub(super) fn lock(&self, etag: &str, file: &HubFile) -> Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        files::create_parent(&path)?;
        // A colleague's lock file may be ours only to read.
        let lock = File::create(&path).or_else(|error| File::open(&path).map_err(|_| error));
        let lock = lock.map_err(Error::writing(&path))?;
        // A file system without locks costs only a second download.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            note(format_args!("waiting for another process that is downloading {file}"));
            lock.lock().map_err(Error::changing("lock", &path))?;
        }
        Ok(lock)
    }

    /// Whether any file of `revision` has been cached.
    pub(super) fn has_snapshot(&self, revision: &str) -> bool {
        self.commit(revision).is_some_and(|commit| self.snapshot(&commit, "").is_dir())
    }

    /// Whether the hub has said that `revision` lacks the file.
    pub(super) fn is_absent(&self, revision: &str, name: &str) -> bool {
        self.commit(revision).is_some_and(|commit| self.absence(&commit, name).is_file())
    }

    /// Only for the hub's own word, since transformers never asks again. A read-only cache does
    /// without.
    pub(super) fn record_absence(&self, revision: &str, commit: &str, name: &str) {
        let mark = self.absence(commit, name);
        if files::create_parent(&mark).is_ok() && fs::write(mark, "").is_ok() {
            let _ = self.record_revision(revision, commit);
        }
    }

    /// Removes a mark that has proved wrong, if the cache can be written.
    pub(super) fn forget_absence(&self, commit: &str, name: &str) {
        let _ = fs::remove_file(self.absence(commit, name));
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    /// Writes only on a change, so that a read-only cache that is up to date works.
    pub(super) fn record_revision(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        files::write_whole(self.reference(revision), commit)
    }

    fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let recorded = fs::read_to_string(self.reference(revision)).ok()?;
        Some(recorded.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    fn reference(&self, revision: &str) -> PathBuf {
        self.folder.join("refs").join(revision)
    }
}
