//! Causal attention that never holds all the scores: fused kernels on tensor cores and on the
//! host, and a composition of products and softmax everywhere else.

pub(crate) mod boundaries;
mod cache;
#[cfg(feature = "cubecl")]
pub(crate) mod flash;
mod host;
pub(crate) mod reach;
#[cfg(feature = "cubecl")]
mod tiled;

use burn::tensor::Tensor;

use crate::Dropout;
pub use boundaries::Boundaries;
pub use cache::KeyValueCache;
pub use reach::Reach;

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

/// softmax(q · k / √head size) · v, where a position sees itself and those before it in `reach`.
/// With `boundaries` it sees only its own example, and tiles of other examples' keys are skipped.
///
/// `qkv` is `[batch, positions, heads, 3 · head size]`, each head's query, key and value side by
/// side. The result is `[batch, positions, heads, head size]`. Scores are FP32: those of trained
/// models pass FP16's largest value. `dropout` masks the weights; its row is
/// (sample · heads + head) · positions + query, and its column the key.
///
/// On NVIDIA's tensor cores, 16-bit heads of a size that is a multiple of 16, up to 256, keep
/// their scores in registers, and `tiles` has no effect. Nor has it on Flex.
pub fn causal_attention(
    qkv: Tensor<4>,
    reach: Reach,
    boundaries: Option<&Boundaries>,
    dropout: Dropout,
    tiles: AttentionTiles,
) -> Tensor<4> {
    let dims = qkv.dims();
    assert!(!dims.contains(&0) && dims[3].is_multiple_of(3), "{dims:?} is no shape for q, k and v");
    assert!(tiles.queries > 0, "a tile holds at least one query");
    assert!(boundaries.is_none_or(|it| it.dims() == dims[..2]), "these are another batch's bounds");
    let boundaries = boundaries.cloned();
    #[cfg(feature = "cubecl")]
    if let Some(client) = crate::cube::client_of(&qkv.device()) {
        return match flash::Plan::of(&client, qkv.dtype(), dims[3] / 3) {
            Ok(plan) => flash::attention(qkv, reach, boundaries, dropout, plan),
            Err(_) => tiled::attention(qkv, reach, boundaries, dropout, tiles),
        };
    }
    host::attention(qkv, reach, boundaries, dropout)
}
