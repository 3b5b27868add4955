//! The hub cache's layout, shared with the Python library.
//!
//! ```text
//! models--<owner>--<name>/
//!   blobs/<etag>               the content
//!   snapshots/<commit>/<file>  a link to a blob
//!   refs/<revision>            the commit that a branch or tag last stood for
//!   .no_exist/<commit>/<file>  empty, for a file that the commit lacks
//! ```

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::is_commit;
use crate::files::{self, PartialFile};
use crate::{Error, Result};

/// One model's folder in the cache.
pub(super) struct RepoCache(PathBuf);

impl RepoCache {
    pub(super) fn new(cache: &Path, repo: &str) -> Self {
        Self(cache.join(format!("models--{}", repo.replace('/', "--"))))
    }

    /// The cached file as of the last time that the hub was asked about `revision`.
    pub(super) fn find(&self, revision: &str, name: &str) -> Option<PathBuf> {
        Some(self.snapshot(&self.commit(revision)?, name)).filter(|path| path.is_file())
    }

    pub(super) fn blob(&self, etag: &str) -> PathBuf {
        self.0.join("blobs").join(etag)
    }

    pub(super) fn snapshot(&self, commit: &str, name: &str) -> PathBuf {
        self.0.join("snapshots").join(commit).join(name)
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

    /// Whether the hub has said that `revision` lacks the file.
    pub(super) fn is_absent(&self, revision: &str, name: &str) -> bool {
        self.absence(revision, name).is_some_and(|mark| mark.is_file())
    }

    /// Lets an optional file be passed over offline. A read-only cache does without.
    pub(super) fn record_absence(&self, revision: &str, name: &str) {
        if let Some(mark) =
            self.absence(revision, name).filter(|mark| files::create_parent(mark).is_ok())
        {
            let _ = fs::write(mark, "");
        }
    }

    fn absence(&self, revision: &str, name: &str) -> Option<PathBuf> {
        Some(self.0.join(".no_exist").join(self.commit(revision)?).join(name))
    }

    /// Writes only on a change, so that a read-only cache that is up to date works.
    pub(super) fn record_revision(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let file = PartialFile::create(self.reference(revision))?;
        file.handle()?.write_all(commit.as_bytes()).map_err(Error::writing(file.target()))?;
        file.commit()
    }

    fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let recorded = fs::read_to_string(self.reference(revision)).ok()?;
        Some(recorded.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    fn reference(&self, revision: &str) -> PathBuf {
        self.0.join("refs").join(revision)
    }
}
