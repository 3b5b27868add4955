use serde::{Deserialize, Serialize};

/// Why a comparison could not start, or stopped. It crosses from one process to another as text.
#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// The user's files or flags are at fault.
    #[error("{0}")]
    Input(String),
    /// The work itself failed.
    #[error("{0}")]
    Run(String),
}

impl Error {
    /// Whether the user's files or flags are at fault.
    pub fn is_bad_input(&self) -> bool {
        matches!(self, Self::Input(_))
    }

    pub(crate) fn in_variant(self, name: &str) -> Self {
        let named = |problem| format!("variant `{name}`: {problem}");
        match self {
            Self::Input(problem) => Self::Input(named(problem)),
            Self::Run(problem) => Self::Run(named(problem)),
        }
    }
}

impl From<neox_config::Error> for Error {
    fn from(error: neox_config::Error) -> Self {
        Self::Input(error.to_string())
    }
}

impl From<neox_train::Error> for Error {
    fn from(error: neox_train::Error) -> Self {
        (if error.is_bad_input() { Self::Input } else { Self::Run })(error.to_string())
    }
}

impl From<neox_report::Error> for Error {
    fn from(error: neox_report::Error) -> Self {
        (if error.is_bad_input() { Self::Input } else { Self::Run })(error.to_string())
    }
}
