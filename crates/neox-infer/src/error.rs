//! The crate's one error type.

use burn::tensor::TensorReadError;

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why there is no score or no text. `Display` gives the whole message.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The data cannot be read, or a text cannot be tokenised.
    #[error(transparent)]
    Data(#[from] neox_data::Error),
    /// The windows hold no token that counts.
    #[error("there is no token to predict")]
    NothingToScore,
    /// A prompt leaves no room for a new token.
    #[error("the prompt has {tokens} tokens, which leaves no room in a text of at most {limit}")]
    PromptTooLong {
        /// The length of the prompt.
        tokens: usize,
        /// The most tokens that a text may have.
        limit: usize,
    },
    /// A loss or a logit is infinite or NaN.
    #[error("the model's output is not finite: its weights are broken, or overflow this precision")]
    NotFinite,
    /// A result could not be fetched.
    #[error("the device failed: {0}")]
    Device(String),
}

impl Error {
    /// Whether the user's files or flags are at fault, and not the run itself.
    pub fn is_bad_input(&self) -> bool {
        match self {
            Self::Data(error) => error.is_bad_input(),
            Self::NothingToScore | Self::PromptTooLong { .. } => true,
            Self::NotFinite | Self::Device(_) => false,
        }
    }
}

impl From<TensorReadError> for Error {
    fn from(error: TensorReadError) -> Self {
        Self::Device(error.to_string())
    }
}
