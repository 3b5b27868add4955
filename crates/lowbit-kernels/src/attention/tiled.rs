//! Causal attention, a tile of queries at a time.
//!
//! A tile holds whole rows of scores up to the diagonal, so softmax needs no running rescale, and
//! the backward pass needs nothing but the queries, keys and values. It begins at the first key that
//! any of its queries sees.

use std::ops::Range;

use burn::tensor::{DType, Tensor};

use super::reach::Masks;
use super::{AttentionTiles, Boundaries};
use crate::autodiff::{raw, with_backward};
use crate::host::ranges;
use crate::softmax::ScoreTile;
use crate::{convert, matmul, matmul_accumulate};

/// A tile's keys begin at a multiple of this, which keeps its rows aligned and its shapes few.
const KEY_STEP: usize = 8;

pub fn attention(qkv: Tensor<4>, masks: Masks, tiles: AttentionTiles) -> Tensor<4> {
    let saved = qkv.clone().inner();
    let outputs = groups(&saved, &masks, tiles).map(|group| group.forward()).collect();
    with_backward(join(outputs, 0), [qkv.into_dispatch()], move |grad| {
        [raw(join(groups(&saved, &masks, tiles).map(|group| group.backward(&grad)).collect(), 0))]
    })
}

/// The samples that share tiles. Tensors are views of `[samples, heads, positions, head size]`.
struct Group<'a> {
    samples: Range<usize>,
    boundaries: Option<&'a Boundaries>,
    queries: Tensor<4>,
    keys: Tensor<4>,
    values: Tensor<4>,
    tile: ScoreTile,
    tile_queries: usize,
}

fn groups<'a>(
    qkv: &'a Tensor<4>,
    masks: &'a Masks,
    tiles: AttentionTiles,
) -> impl Iterator<Item = Group<'a>> {
    let [batch, positions, heads, width] = qkv.dims();
    let (head_size, Masks { reach, dropout, .. }) = (width / 3, masks);
    let whole = ScoreTile::new(head_size, positions, *reach, *dropout, qkv.dtype());
    let scores_per_sample = heads * tiles.queries.min(positions) * positions;
    ranges(batch, (tiles.scores / scores_per_sample).max(1)).map(move |samples| {
        let qkv = part(qkv, 0, &samples).swap_dims(1, 2);
        let [queries, keys, values] =
            [0, 1, 2].map(|i| qkv.clone().narrow(3, i * head_size, head_size));
        let tile = ScoreTile { first_head: samples.start * heads, ..whole };
        let (boundaries, tile_queries) = (masks.boundaries.as_ref(), tiles.queries);
        Group { samples, boundaries, queries, keys, values, tile, tile_queries }
    })
}

impl Group<'_> {
    /// Each tile's place, its query positions and queries, and the keys and values that they see.
    fn tiles(&self) -> impl Iterator<Item = (ScoreTile, Range<usize>, [Tensor<4>; 3])> {
        ranges(self.tile.positions, self.tile_queries).map(|rows| {
            let seen = self.first_key(rows.start)..rows.end;
            let parts = [
                part(&self.queries, 2, &rows),
                part(&self.keys, 2, &seen),
                part(&self.values, 2, &seen),
            ];
            (ScoreTile { first_key: seen.start, ..self.tile }, rows, parts)
        })
    }

    /// No later than the first key that `query` sees in any of the samples.
    fn first_key(&self, query: usize) -> usize {
        let start = |sample| self.boundaries.map_or(0, |it| it.of_sample(sample)[query][0]);
        let example = self.samples.clone().map(start).min().unwrap_or(0) as usize;
        self.tile.reach.first_key(query).max(example) / KEY_STEP * KEY_STEP
    }

    fn forward(&self) -> Tensor<4> {
        let outputs = self.tiles().map(|(tile, _, [queries, keys, values])| {
            let scores = matmul(queries, keys.transpose(), DType::F32);
            matmul(tile.weights(scores, self.boundaries), values, tile.dtype).swap_dims(1, 2)
        });
        join(outputs.collect(), 1)
    }

    fn backward(&self, grad: &Tensor<4>) -> Tensor<4> {
        let dtype = self.tile.dtype;
        let grad = part(grad, 0, &self.samples).swap_dims(1, 2);
        let zeros = || Tensor::zeros(self.keys.shape(), (&grad.device(), DType::F32));
        let (mut grad_queries, mut grad_keys, mut grad_values) = (Vec::new(), zeros(), zeros());
        for (tile, rows, [queries, keys, values]) in self.tiles() {
            let grad = part(&grad, 2, &rows);
            let scores = matmul(queries.clone(), keys.clone().transpose(), DType::F32);
            let grad_weights = matmul(grad.clone(), values.transpose(), DType::F32);
            let (weights, grad_scores) =
                tile.weights_and_gradient(scores, grad_weights, self.boundaries);
            grad_values = add_from(tile.first_key, grad_values, weights.transpose(), grad);
            grad_keys =
                add_from(tile.first_key, grad_keys, grad_scores.clone().transpose(), queries);
            grad_queries.push(matmul(grad_scores, keys, dtype));
        }
        let grads = [join(grad_queries, 2), convert(grad_keys, dtype), convert(grad_values, dtype)];
        join(grads.map(|grad| grad.swap_dims(1, 2)).into(), 3)
    }
}

/// Adds `lhs × rhs` to the positions of `total` from `first` on.
fn add_from(first: usize, total: Tensor<4>, lhs: Tensor<4>, rhs: Tensor<4>) -> Tensor<4> {
    if first == 0 {
        return matmul_accumulate(total, lhs, rhs);
    }
    let ([samples, heads, ..], rows) = (total.dims(), first..first + lhs.dims()[2]);
    let sum = part(&total, 2, &rows) + matmul(lhs, rhs, DType::F32);
    total.slice_assign([0..samples, 0..heads, rows], sum)
}

fn part(tensor: &Tensor<4>, dim: usize, range: &Range<usize>) -> Tensor<4> {
    tensor.clone().narrow(dim, range.start, range.len())
}

fn join(mut parts: Vec<Tensor<4>>, dim: usize) -> Tensor<4> {
    if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(parts, dim) }
}
