//! Causal attention, a tile of queries at a time.
//!
//! A tile holds whole rows of scores up to the diagonal, so softmax needs no running rescale, and
//! the backward pass needs nothing but the queries, keys and values. A window hides scores here,
//! but saves no work.

use std::ops::Range;

use burn::tensor::{DType, Tensor};

use super::{AttentionTiles, Reach};
use crate::autodiff::{raw, with_backward};
use crate::host::ranges;
use crate::softmax::ScoreTile;
use crate::{Dropout, convert, matmul, matmul_accumulate};

pub fn attention(
    qkv: Tensor<4>,
    reach: Reach,
    dropout: Dropout,
    tiles: AttentionTiles,
) -> Tensor<4> {
    let attention = Attention { qkv: qkv.clone().inner(), reach, dropout, tiles };
    let outputs = attention.groups().map(|group| group.forward()).collect();
    with_backward(join(outputs, 0), [qkv.into_dispatch()], move |grad| {
        [raw(join(attention.groups().map(|group| group.backward(&grad)).collect(), 0))]
    })
}

struct Attention {
    qkv: Tensor<4>,
    reach: Reach,
    dropout: Dropout,
    tiles: AttentionTiles,
}

/// The samples that share tiles. Tensors are views of `[samples, heads, positions, head size]`.
struct Group {
    samples: Range<usize>,
    queries: Tensor<4>,
    keys: Tensor<4>,
    values: Tensor<4>,
    tile: ScoreTile,
    tile_queries: usize,
}

impl Attention {
    fn groups(&self) -> impl Iterator<Item = Group> {
        let [batch, positions, heads, width] = self.qkv.dims();
        let head_size = width / 3;
        let scores_per_sample = heads * self.tiles.queries.min(positions) * positions;
        ranges(batch, (self.tiles.scores / scores_per_sample).max(1)).map(move |samples| {
            let qkv = part(&self.qkv, 0, &samples).swap_dims(1, 2);
            let [queries, keys, values] =
                [0, 1, 2].map(|i| qkv.clone().narrow(3, i * head_size, head_size));
            let tile = ScoreTile {
                scale: (head_size as f32).sqrt().recip(),
                reach: self.reach,
                dropout: self.dropout,
                first_head: samples.start * heads,
                positions,
                dtype: self.qkv.dtype(),
            };
            Group { samples, queries, keys, values, tile, tile_queries: self.tiles.queries }
        })
    }
}

impl Group {
    /// Each tile's query positions and queries, and the keys and values up to its last query.
    fn tiles(&self) -> impl Iterator<Item = (Range<usize>, [Tensor<4>; 3])> {
        ranges(self.tile.positions, self.tile_queries).map(|rows| {
            let seen = 0..rows.end;
            let parts = [
                part(&self.queries, 2, &rows),
                part(&self.keys, 2, &seen),
                part(&self.values, 2, &seen),
            ];
            (rows, parts)
        })
    }

    fn forward(&self) -> Tensor<4> {
        let outputs = self.tiles().map(|(_, [queries, keys, values])| {
            let weights = self.tile.weights(matmul(queries, keys.transpose(), DType::F32));
            matmul(weights, values, self.tile.dtype).swap_dims(1, 2)
        });
        join(outputs.collect(), 1)
    }

    fn backward(&self, grad: &Tensor<4>) -> Tensor<4> {
        let dtype = self.tile.dtype;
        let grad = part(grad, 0, &self.samples).swap_dims(1, 2);
        let zeros = || Tensor::zeros(self.keys.shape(), (&grad.device(), DType::F32));
        let (mut grad_queries, mut grad_keys, mut grad_values) = (Vec::new(), zeros(), zeros());
        for (rows, [queries, keys, values]) in self.tiles() {
            let grad = part(&grad, 2, &rows);
            let scores = matmul(queries.clone(), keys.clone().transpose(), DType::F32);
            let grad_weights = matmul(grad.clone(), values.transpose(), DType::F32);
            let (weights, grad_scores) = self.tile.weights_and_gradient(scores, grad_weights);
            grad_values = matmul_accumulate(grad_values, weights.transpose(), grad);
            grad_keys = matmul_accumulate(grad_keys, grad_scores.clone().transpose(), queries);
            grad_queries.push(matmul(grad_scores, keys, dtype));
        }
        let grads = [join(grad_queries, 2), convert(grad_keys, dtype), convert(grad_values, dtype)];
        join(grads.map(|grad| grad.swap_dims(1, 2)).into(), 3)
    }
}

fn part(tensor: &Tensor<4>, dim: usize, range: &Range<usize>) -> Tensor<4> {
    tensor.clone().narrow(dim, range.start, range.len())
}

fn join(mut parts: Vec<Tensor<4>>, dim: usize) -> Tensor<4> {
    if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(parts, dim) }
}
