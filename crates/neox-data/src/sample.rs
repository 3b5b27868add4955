//! What a model is given: tokens, and which of them its loss counts.

use crate::{Error, Result};

/// Most token ids in one batch.
pub(crate) const MAX_BATCH_TOKENS: usize = 1 << 28;

/// A sequence of tokens. All but the last are inputs, and all but the first are targets.
///
/// A micro batch is several of them back to back, in both lists.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sample {
    /// The token ids.
    pub tokens: Vec<u32>,
    /// For each target, whether the loss counts it.
    pub counted: Vec<bool>,
}

/// Tokens as a corpus holds them, each with whether it is trained on.
#[derive(Default)]
pub(crate) struct Stretch {
    pub ids: Vec<u32>,
    pub counted: Vec<bool>,
}

impl From<Stretch> for Sample {
    fn from(Stretch { ids, counted }: Stretch) -> Self {
        Self { tokens: ids, counted: counted.into_iter().skip(1).collect() }
    }
}

pub(crate) fn check_seq_length(seq_length: usize) -> Result<()> {
    if (1..MAX_BATCH_TOKENS).contains(&seq_length) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "seq_length is {seq_length}, but must be at least 1 and below {MAX_BATCH_TOKENS}"
    )))
}
