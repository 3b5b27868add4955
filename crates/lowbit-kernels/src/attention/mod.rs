//! Causal attention that never holds all the scores: fused kernels on tensor cores and on the
//! host, and a composition of products and softmax everywhere else.

pub(crate) mod boundaries;
mod by_head;
mod cache;
#[cfg(feature = "cubecl")]
pub(crate) mod flash;
mod heads;
mod host;
pub(crate) mod reach;
pub(crate) mod scoring;
mod setup;
mod sizes;
#[cfg(feature = "cubecl")]
mod tiled;

use burn::tensor::Tensor;

use crate::rotary::rotate;
use crate::{Dropout, RotaryTable};
pub use boundaries::Boundaries;
pub use by_head::map_queries_and_keys;
pub use cache::{KeyValueCache, Piece, Pieces};
pub use heads::Heads;
pub use reach::Reach;
pub use scoring::Scoring;
use setup::Setup;
pub use sizes::{AttentionTiles, is_fusable_head};

/// Where a batch's tokens stand. The default is one sequence in each sample, with nothing to turn.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placement<'a> {
    /// With these a token sees only its own example, and tiles of other examples' keys are skipped.
    pub boundaries: Option<&'a Boundaries>,
    /// Turns queries and keys first, as [`rotary`](crate::rotary) does. It has a row for each token of a
    /// sample or, with `boundaries`, of the batch.
    pub rotary: Option<&'a RotaryTable>,
}

impl<'a> From<Option<&'a Boundaries>> for Placement<'a> {
    fn from(boundaries: Option<&'a Boundaries>) -> Self {
        Self { boundaries, rotary: None }
    }
}

/// softmax(`scoring` of q · k) · v, where a position sees itself and those before it in `reach`.
///
/// `qkv` is `[batch, positions, width]`, with rows as `heads` lays them out, and the result is
/// `[batch, positions, heads of queries · head size]`. Shared keys and values are not copied, and
/// their gradients are summed in FP32. Scores are FP32 too: those of trained models pass FP16's
/// largest value. `dropout` masks the weights; its row is
/// (sample · heads + head) · positions + query, and its column the key.
///
/// On NVIDIA's tensor cores, 16-bit heads of a size that is a multiple of 16, up to 256, keep
/// their scores in registers, and `tiles` has no effect. Nor has it on Flex.
pub fn causal_attention<'a>(
    qkv: Tensor<3>,
    heads: Heads,
    scoring: Scoring,
    reach: Reach,
    placement: impl Into<Placement<'a>>,
    dropout: Dropout,
    tiles: AttentionTiles,
) -> Tensor<3> {
    let (dims, Placement { boundaries, rotary }) = (qkv.dims(), placement.into());
    assert!(!dims.contains(&0) && dims[2] == heads.width(), "{dims:?} is no shape for {heads:?}");
    assert!(scoring.is_valid(), "{scoring:?} is not positive and finite");
    assert!(tiles.queries > 0, "a tile holds at least one query");
    assert!(boundaries.is_none_or(|it| it.dims() == dims[..2]), "these are another batch's bounds");
    let (setup, boundaries) = (Setup { heads, scoring, reach, dropout }, boundaries.cloned());
    let period = if boundaries.is_some() { dims[0] * dims[1] } else { dims[1] };
    rotary.iter().for_each(|table| table.check(heads, period));
    let turned = |qkv| rotary.iter().fold(qkv, |qkv, table| rotate(qkv, heads, table, period));
    #[cfg(feature = "cubecl")]
    if let Some(client) = crate::cube::client_of(&qkv.device()) {
        let Ok(plan) = flash::Plan::of(&client, qkv.dtype(), heads.size()) else {
            return tiled::attention(turned(qkv), setup, boundaries, tiles);
        };
        let fused = rotary.filter(|table| flash::can_turn(table.dims(), setup));
        let qkv = if fused.is_some() { qkv } else { turned(qkv) };
        return flash::attention(qkv, setup, boundaries, fused, plan);
    }
    host::attention(turned(qkv), setup, boundaries)
}
