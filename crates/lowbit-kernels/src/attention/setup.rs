//! What every form of attention is told.

use super::{Heads, Reach, Scoring};
use crate::Dropout;

/// All that a call of attention depends on besides tensors.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Setup {
    pub heads: Heads,
    pub scoring: Scoring,
    pub reach: Reach,
    pub dropout: Dropout,
}
