//! Causal attention that never holds all the scores: fused kernels on tensor cores and on the
//! host, and a composition of products and softmax everywhere else.

pub(crate) mod boundaries;
mod cache;
#[cfg(feature = "cubecl")]
pub(crate) mod flash;
mod host;
pub(crate) mod reach;
mod sizes;
#[cfg(feature = "cubecl")]
mod tiled;

use burn::tensor::Tensor;

use crate::Dropout;
pub use boundaries::Boundaries;
pub use cache::KeyValueCache;
use reach::Masks;
pub use reach::Reach;
pub use sizes::{AttentionTiles, is_fusable_head};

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
    let masks = Masks { reach, boundaries: boundaries.cloned(), dropout };
    #[cfg(feature = "cubecl")]
    if let Some(client) = crate::cube::client_of(&qkv.device()) {
        return match flash::Plan::of(&client, qkv.dtype(), dims[3] / 3) {
            Ok(plan) => flash::attention(qkv, masks, plan),
            Err(_) => tiled::attention(qkv, masks, tiles),
        };
    }
    host::attention(qkv, masks)
}
