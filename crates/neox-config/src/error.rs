use std::{io, path::PathBuf};

/// Why a config cannot be used. `Display` gives the whole message; there is no chain of sources.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read as text.
    #[error("cannot read the config {}: {cause}", path.display())]
    Read {
        /// The path that was tried.
        path: PathBuf,
        /// What went wrong.
        cause: io::Error,
    },
    /// A file or an argument is malformed, a key is unknown, repeated or unsupported, or what a key
    /// or flag holds cannot be used.
    #[error("{place}: {problem}")]
    Input {
        /// The file, the flag, or the key with its [origin](crate::Config::origin).
        place: String,
        /// What is wrong, with line and column where there are any.
        problem: String,
    },
    /// A key that has no default is not set, or no model or data is named.
    #[error("{0}")]
    Missing(String),
    /// No tokenizer is named.
    #[error(
        "no tokenizer in {files}: pass --tokenizer (a hub name, a tokenizer.json or `bytes`), \
         or set `vocab_file`"
    )]
    NoTokenizer {
        /// The files that were read.
        files: String,
    },
}

impl Error {
    /// An [`Error::Input`].
    pub fn input(place: impl Into<String>, problem: impl ToString) -> Self {
        Self::Input { place: place.into(), problem: problem.to_string() }
    }
}
