use std::path::{Path, PathBuf};

use neox_metrics::WriteError;

/// Why a model or a run could not be opened, or saved.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The config does not describe a run, or what it names cannot be used.
    #[error(transparent)]
    Config(#[from] neox_config::Error),
    /// A model in transformers' format could not be read.
    #[error(transparent)]
    Import(#[from] neox_hf::Error),
    /// A checkpoint or model is missing or damaged, or is not one that neox8 reads.
    #[error("cannot load {}: {problem}", path.display())]
    Model {
        /// The file, folder or name at fault.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A checkpoint could not be written.
    #[error(transparent)]
    Write(#[from] WriteError),
}

impl Error {
    /// Whether the user's files or flags are at fault.
    pub fn is_bad_input(&self) -> bool {
        match self {
            Self::Config(_) | Self::Model { .. } => true,
            Self::Import(error) => error.is_bad_input(),
            Self::Write(_) => false,
        }
    }

    /// What the key or flag of this `origin` names cannot be used.
    pub fn input(origin: impl Into<String>, problem: impl ToString) -> Self {
        neox_config::Error::input(origin, problem).into()
    }

    pub(crate) fn model(path: &Path, problem: impl ToString) -> Self {
        Self::Model { path: path.to_owned(), problem: problem.to_string() }
    }
}
