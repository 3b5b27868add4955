use std::path::{Path, PathBuf};

use neox_metrics::WriteError;

/// Why a folder could not be read, or a file written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A folder or file is missing, damaged, or not what it should be.
    #[error("cannot read {}: {problem}", path.display())]
    Read {
        /// The folder or file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A file could not be written.
    #[error(transparent)]
    Write(#[from] WriteError),
}

impl Error {
    /// Whether the folders that were named are at fault.
    pub fn is_bad_input(&self) -> bool {
        matches!(self, Self::Read { .. })
    }

    pub(crate) fn read(path: &Path, problem: impl ToString) -> Self {
        Self::Read { path: path.to_owned(), problem: problem.to_string() }
    }
}
