//! Causal attention, a tile of queries at a time.
//!
//! A tile holds whole rows of scores up to the diagonal, so softmax needs no running rescale, and
//! the backward pass needs nothing but the queries, keys and values. It begins at the first key that
//! any of its queries sees. The queries of the heads that share a key are stacked into one matrix,
//! so the products themselves sum that key's gradient.

use std::ops::Range;

use burn::tensor::{DType, Tensor};

use super::{AttentionTiles, Boundaries, Heads, Setup};
use crate::autodiff::{raw, with_backward};
use crate::host::ranges;
use crate::softmax::ScoreTile;
use crate::{convert, matmul, matmul_accumulate};

/// A tile's keys begin at a multiple of this, which keeps its rows aligned and its shapes few.
const KEY_STEP: usize = 8;

pub fn attention(
    qkv: Tensor<3>,
    setup: Setup,
    boundaries: Option<Boundaries>,
    tiles: AttentionTiles,
) -> Tensor<3> {
    let saved = qkv.clone().inner();
    let outputs = groups(&saved, setup, boundaries.as_ref(), tiles).map(|group| group.forward());
    with_backward(join(outputs.collect(), 0), [qkv.into_dispatch()], move |grad| {
        let groups = groups(&saved, setup, boundaries.as_ref(), tiles);
        [raw(join(groups.map(|group| group.backward(&grad)).collect(), 0))]
    })
}

/// The samples that share tiles. Tensors are views of `[samples, heads, positions, head size]`.
struct Group<'a> {
    samples: Range<usize>,
    heads: Heads,
    boundaries: Option<&'a Boundaries>,
    queries: Tensor<4>,
    keys: Tensor<4>,
    values: Tensor<4>,
    tile: ScoreTile,
    tile_queries: usize,
}

fn groups<'a>(
    qkv: &'a Tensor<3>,
    Setup { heads, scoring, reach, dropout }: Setup,
    boundaries: Option<&'a Boundaries>,
    tiles: AttentionTiles,
) -> impl Iterator<Item = Group<'a>> {
    let [batch, positions, _] = qkv.dims();
    let whole = ScoreTile::new(scoring, positions, reach, dropout, qkv.dtype());
    let scores_per_sample = heads.queries() * tiles.queries.min(positions) * positions;
    ranges(batch, (tiles.scores / scores_per_sample).max(1)).map(move |samples| {
        let [queries, keys, values] =
            heads.split(part(qkv, 0, &samples)).map(|part| part.swap_dims(1, 2));
        let tile = ScoreTile { first_head: samples.start * heads.queries(), ..whole };
        let tile_queries = tiles.queries;
        Group { samples, heads, boundaries, queries, keys, values, tile, tile_queries }
    })
}

impl Group<'_> {
    /// Each tile's place, its query positions and stacked queries, and the keys and values that they see.
    fn tiles(&self) -> impl Iterator<Item = (ScoreTile, Range<usize>, [Tensor<4>; 3])> {
        ranges(self.tile.positions, self.tile_queries).map(|rows| {
            let seen = self.first_key(rows.start)..rows.end;
            let parts = [
                self.stacked(part(&self.queries, 2, &rows)),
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

    /// With one matrix for each head of keys.
    fn stacked(&self, tile: Tensor<4>) -> Tensor<4> {
        in_matrices(tile, self.heads.keys())
    }

    /// With one matrix for each head of queries.
    fn unstacked(&self, tile: Tensor<4>) -> Tensor<4> {
        in_matrices(tile, self.heads.queries())
    }

    /// Stacked `rows` times transposed keys or values, in FP32 and by head.
    fn products(&self, rows: Tensor<4>, seen: Tensor<4>) -> Tensor<4> {
        self.unstacked(matmul(rows, seen.transpose(), DType::F32))
    }

    fn forward(&self) -> Tensor<3> {
        let outputs = self.tiles().map(|(tile, _, [queries, keys, values])| {
            let weights = tile.weights(self.products(queries, keys), self.boundaries);
            self.unstacked(matmul(self.stacked(weights), values, tile.dtype)).swap_dims(1, 2)
        });
        join(outputs.collect(), 1).flatten(2, 3)
    }

    fn backward(&self, grad: &Tensor<3>) -> Tensor<3> {
        let (dtype, [samples, heads, positions, size]) = (self.tile.dtype, self.queries.dims());
        let grad = part(grad, 0, &self.samples).reshape([samples, positions, heads, size]);
        let grad = grad.swap_dims(1, 2);
        let zeros = || Tensor::zeros(self.keys.shape(), (&grad.device(), DType::F32));
        let (mut grad_queries, mut grad_keys, mut grad_values) = (Vec::new(), zeros(), zeros());
        for (tile, rows, [queries, keys, values]) in self.tiles() {
            let grad = self.stacked(part(&grad, 2, &rows));
            let scores = self.products(queries.clone(), keys.clone());
            let grad_weights = self.products(grad.clone(), values);
            let (weights, grad_scores) =
                tile.weights_and_gradient(scores, grad_weights, self.boundaries);
            let [weights, grad_scores] = [weights, grad_scores].map(|it| self.stacked(it));
            grad_values = add_from(tile.first_key, grad_values, weights.transpose(), grad);
            grad_keys =
                add_from(tile.first_key, grad_keys, grad_scores.clone().transpose(), queries);
            grad_queries.push(self.unstacked(matmul(grad_scores, keys, dtype)));
        }
        let grads = [join(grad_queries, 2), convert(grad_keys, dtype), convert(grad_values, dtype)];
        self.heads.join(grads.map(|grad| grad.swap_dims(1, 2)))
    }
}

/// Cuts each sample's rows into `count` matrices.
fn in_matrices(tile: Tensor<4>, count: usize) -> Tensor<4> {
    let [samples, matrices, rows, columns] = tile.dims();
    tile.reshape([samples, count, matrices * rows / count, columns])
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

fn part<const D: usize>(tensor: &Tensor<D>, dim: usize, range: &Range<usize>) -> Tensor<D> {
    tensor.clone().narrow(dim, range.start, range.len())
}

fn join<const D: usize>(mut parts: Vec<Tensor<D>>, dim: usize) -> Tensor<D> {
    if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(parts, dim) }
}
