//! The sizes that decide how attention divides its work.

/// How many attention scores exist at once, where no fused kernel applies.
/// It changes no more than the order of sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionTiles {
    /// Queries per head in a tile.
    pub queries: usize,
    /// A tile takes as many samples as keep it within this many scores, and at least one.
    pub scores: usize,
}

impl Default for AttentionTiles {
    fn default() -> Self {
        Self { queries: 128, scores: 1 << 21 }
    }
}

/// Whether the fused kernels for tensor cores take heads of this size. A wider head's sums would not
/// fit in registers.
pub fn is_fusable_head(head_size: usize) -> bool {
    head_size.is_multiple_of(16) && head_size <= 256
}
