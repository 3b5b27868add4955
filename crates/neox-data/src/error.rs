//! The crate's one error type.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. `Display` gives the whole message, so no variant has a `source`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused to read a file.
    #[error("cannot read {}: {cause}", path.display())]
    Read {
        /// The file.
        path: PathBuf,
        /// The system's reason.
        cause: io::Error,
    },
    /// The operating system refused to make, change or remove a file or folder.
    #[error("cannot {action} {}: {cause}", path.display())]
    Write {
        /// The verb that failed, such as "replace".
        action: &'static str,
        /// The file or folder.
        path: PathBuf,
        /// The system's reason.
        cause: io::Error,
    },
    /// A file does not hold what it should. The message names it, and any line or row.
    #[error("{0}")]
    File(String),
    /// No example is left once those that do not fit have been cut or left out.
    #[error(
        "none of the {examples} examples has anything to train on within {room} tokens; \
         raise seq_length"
    )]
    NoTargets {
        /// How many there are.
        examples: usize,
        /// The tokens that a sample has room for.
        room: u64,
    },
    /// The hub does not have the file.
    #[error("{file} was not found on {endpoint}; check the name and the revision")]
    NotOnHub {
        /// File, repository and revision, in words.
        file: String,
        /// The hub that was asked.
        endpoint: String,
    },
    /// A file could not be had from the hub for another reason.
    #[error("cannot get {file} from the Hugging Face hub: {cause}; {advice}")]
    Download {
        /// File, repository and revision, in words.
        file: String,
        /// What happened.
        cause: String,
        /// What to do about it.
        advice: &'static str,
        /// Whether the same request may work later.
        may_pass: bool,
    },
    /// An argument or an environment variable is out of range.
    #[error("{0}")]
    Invalid(String),
    /// The order of the samples that were asked for would be too large to hold.
    #[error("{0}")]
    TooManySamples(String),
}

impl Error {
    /// Whether the user's files, names or settings are at fault, and not the machine.
    pub fn is_bad_input(&self) -> bool {
        !matches!(self, Self::Write { .. })
    }

    pub(crate) fn reading(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Read { path: path.to_owned(), cause }
    }

    pub(crate) fn writing(path: &Path) -> impl Fn(io::Error) -> Self {
        Self::changing("write", path)
    }

    pub(crate) fn changing(action: &'static str, path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Write { action, path: path.to_owned(), cause }
    }

    pub(crate) fn file(path: &Path, cause: impl Display) -> Self {
        Self::File(format!("{}: {cause}", path.display()))
    }

    pub(crate) fn row(path: &Path, row: u64, cause: impl Display) -> Self {
        Self::file(path, format!("row {row}: {cause}"))
    }

    pub(crate) fn line(path: &Path, line: u64, cause: impl Display) -> Self {
        Self::File(format!("{}, line {line}: {cause}", path.display()))
    }
}
