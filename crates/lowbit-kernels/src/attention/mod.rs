//! Causal attention that never holds all the scores: fused kernels on tensor cores and on the
//! host, and a composition of products and softmax everywhere else.

#[cfg(feature = "cubecl")]
mod flash;
mod host;
mod tiled;

use burn::tensor::Tensor;

use crate::Dropout;
pub use tiled::AttentionTiles;

/// softmax(q · k / √head size) · v, where a position sees itself and those before it.
///
/// `qkv` is `[batch, positions, heads, 3 · head size]`, each head's query, key and value side by
/// side. The result is `[batch, positions, heads, head size]`. Scores are FP32: those of trained
/// models pass FP16's largest value. `dropout` masks the weights; its row is
/// (sample · heads + head) · positions + query, and its column the key.
///
/// On NVIDIA's tensor cores, 16-bit heads of a size that is a multiple of 16, up to 128, keep
/// their scores in registers, and `tiles` has no effect. Nor has it on Flex.
pub fn causal_attention(qkv: Tensor<4>, dropout: Dropout, tiles: AttentionTiles) -> Tensor<4> {
    let dims = qkv.dims();
    assert!(!dims.contains(&0) && dims[3].is_multiple_of(3), "{dims:?} is no shape for q, k and v");
    assert!(tiles.queries > 0, "a tile holds at least one query");
    if let Some(output) = host::attention(&qkv, dropout) {
        return output;
    }
    #[cfg(feature = "cubecl")]
    if let Some(plan) = flash::Plan::of(&qkv) {
        return flash::attention(qkv, dropout, plan);
    }
    tiled::attention(qkv, dropout, tiles)
}
