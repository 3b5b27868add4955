//! The crate's one error type.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model cannot be read or written. `Display` gives the whole message.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or a model is missing, damaged or unsupported.
    #[error("{place}: {problem}")]
    Input {
        /// The file, the folder or the name on the hub.
        place: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A download failed, or the tokenizer cannot be used.
    #[error(transparent)]
    Data(#[from] neox_data::Error),
    /// No family computes what the model does.
    #[error(
        "none of transformers' classes can express this model: the nearest, {nearest}, has no {}",
        lacking.join(", no ")
    )]
    Inexpressible {
        /// The class that lacks the least.
        nearest: &'static str,
        /// What it lacks.
        lacking: Vec<String>,
    },
    /// llama.cpp would not compute what the model or its tokenizer does, for each of these reasons.
    #[error("GGUF cannot express this model: for it, llama.cpp has no {}", .0.join(", no "))]
    NotInLlamaCpp(Vec<String>),
    /// The export could not be written.
    #[error("cannot write {}: {cause}", path.display())]
    Write {
        /// The file or folder.
        path: PathBuf,
        /// The system's reason.
        cause: io::Error,
    },
}

impl Error {
    /// Whether the user's files or flags are at fault, and not the disk.
    pub fn is_bad_input(&self) -> bool {
        match self {
            Self::Input { .. } | Self::Inexpressible { .. } | Self::NotInLlamaCpp(_) => true,
            Self::Data(error) => error.is_bad_input(),
            Self::Write { .. } => false,
        }
    }

    pub(crate) fn input(place: impl Display, problem: impl Display) -> Self {
        Self::Input { place: place.to_string(), problem: problem.to_string() }
    }

    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        Self::input(path.display(), problem)
    }

    /// For `map_err`.
    pub(crate) fn writing(path: &Path) -> impl Fn(io::Error) -> Self {
        |cause| Self::Write { path: path.to_owned(), cause }
    }
}
