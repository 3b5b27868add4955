//! Attention over the keys and values of positions that have already been read.

use burn::tensor::{DType, Tensor};

use super::{AttentionTiles, Heads, Reach, Scoring, causal_attention};
use crate::softmax::ScoreTile;
use crate::{Dropout, matmul};

/// One layer's keys and values for one sequence, so that a further position costs only its own
/// work. Not differentiable.
#[derive(Clone, Debug)]
pub struct KeyValueCache {
    heads: Heads,
    scoring: Scoring,
    reach: Reach,
    /// `[heads of keys, capacity, 2 · head size]`: each key, then its value.
    entries: Option<Tensor<3>>,
    positions: usize,
}

impl KeyValueCache {
    /// An empty cache.
    pub fn new(heads: Heads, scoring: Scoring, reach: Reach) -> Self {
        Self { heads, scoring, reach, entries: None, positions: 0 }
    }

    /// [`causal_attention`] for the positions that follow those of earlier calls. `qkv` is
    /// `[1, new positions, width]`.
    pub fn attend(&mut self, qkv: Tensor<3>) -> Tensor<3> {
        let (qkv, &Self { heads, scoring, reach, positions: first, .. }) = (qkv.inner(), &*self);
        let [batch, count, _] = qkv.dims();
        assert!(batch == 1, "a cache holds one sequence");
        let [queries, keys, values] = heads.split(qkv.clone()).map(|it| it.squeeze_dim::<3>(0));
        let entries = self.append(Tensor::cat(vec![keys, values], 2).swap_dims(0, 1));
        if first == 0 {
            let tiles = AttentionTiles::default();
            return causal_attention(qkv, heads, scoring, reach, None, Dropout::NONE, tiles);
        }
        let outputs = (0..count).map(|index| {
            let queries = queries.clone().narrow(0, index, 1);
            let start = reach.first_key(first + index);
            let seen = entries.clone().narrow(1, start, first + index + 1 - start);
            self.mix(queries.reshape([heads.keys(), heads.sharing(), heads.size()]), seen)
                .reshape([1, 1, heads.queries() * heads.size()])
        });
        Tensor::cat(outputs.collect(), 1)
    }

    /// Stores `new` in place, and returns all entries. The room doubles when it runs out.
    fn append(&mut self, new: Tensor<3>) -> Tensor<3> {
        let ([groups, count, width], first) = (new.dims(), self.positions);
        self.positions += count;
        let entries = match self.entries.take() {
            Some(entries) if entries.dims()[1] >= self.positions => entries,
            old => {
                let shape = [groups, self.positions.next_power_of_two(), width];
                let room = Tensor::zeros(shape, (&new.device(), new.dtype()));
                old.into_iter().fold(room, |room, old| {
                    let kept = old.dims()[1];
                    room.slice_assign([0..groups, 0..kept], old)
                })
            }
        };
        self.entries.insert(entries.slice_assign([0..groups, first..self.positions], new)).clone()
    }

    /// The output for the queries of one position, which is the last of `seen`.
    fn mix(&self, queries: Tensor<3>, seen: Tensor<3>) -> Tensor<3> {
        let ([groups, sharing, size], length) = (queries.dims(), seen.dims()[1]);
        let [keys, values] = [0, size].map(|first| seen.clone().narrow(2, first, size));
        let scores = matmul(queries, keys.transpose(), DType::F32);
        // `seen` is the window already.
        let reach = Reach { window: None, ..self.reach };
        let tile = ScoreTile::new(self.scoring, length, reach, Dropout::NONE, seen.dtype());
        let weights = tile.weights(scores.reshape([1, groups * sharing, 1, length]), None);
        matmul(weights.reshape([groups, sharing, length]), values, tile.dtype)
    }
}
