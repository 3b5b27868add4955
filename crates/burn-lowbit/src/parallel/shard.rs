//! The shards that ZeRO gives each replica.

use std::ops::Range;

use burn::tensor::Tensor;
use lowbit_kernels::Flat;
use lowbit_spec::BLOCK_SIZES;

/// A tensor with fewer blocks for each replica is not worth the padding, and stays whole.
const LEAST_BLOCKS: usize = 8;
/// A matrix with fewer elements for each replica is not worth a trip, and stays in its module.
const LEAST_PARKED: usize = 2048;

/// What data-parallel replicas divide among them, as in Rajbhandari et al.'s ZeRO.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Sharding {
    /// Each keeps everything, and makes every update.
    #[default]
    None,
    /// Stage 1: the moments, and master weights or corrections. Each updates its shard of a weight.
    State,
    /// Stage 2: the gradients too, which then travel after every micro batch.
    Gradients,
    /// Stage 3: the matrices too, frozen or not. They are [parked](super::Parallel::park) in shards, and gathered
    /// for each use.
    Weights,
}

impl Sharding {
    /// How many of a tensor's `len` elements each of `replicas` takes: whole blocks, with padding
    /// after the last. `None` if each keeps all of it.
    pub fn shard_len(self, len: usize, replicas: usize, block_size: usize) -> Option<usize> {
        // Weights are cut before any optimizer has chosen its blocks.
        let (least, block_size) = match self {
            Self::Weights => (LEAST_PARKED, *BLOCK_SIZES.end()),
            _ => (LEAST_BLOCKS * block_size, block_size),
        };
        let is_sharded = self > Self::None && replicas > 1 && len / replicas >= least;
        is_sharded.then(|| len.div_ceil(replicas).next_multiple_of(block_size))
    }

    /// Whether a parameter of this `shape` is [parked](super::Parallel::park) among `replicas`, if any is.
    pub fn is_worth_parking(shape: &[usize], replicas: usize) -> bool {
        shape.len() > 1
            && shape[0] > 1
            && shape.iter().product::<usize>() / replicas >= LEAST_PARKED
    }
}

/// One replica's run of a flat tensor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shard {
    pub rank: usize,
    /// What each replica sends, padding included.
    pub each: usize,
    pub total: usize,
}

impl Shard {
    pub fn range(self) -> Range<usize> {
        self.total.min(self.rank * self.each)..self.total.min((self.rank + 1) * self.each)
    }

    /// The elements that it updates. State cannot be empty, so a shard past the end has one zero.
    pub fn len(self) -> usize {
        self.range().len().max(1)
    }

    /// Its elements of `whole`, which they keep in memory.
    pub fn view<const D: usize>(self, whole: Tensor<D>) -> Tensor<D> {
        let own = match self.range() {
            range if range.is_empty() => Flat::zeros(1, whole.dtype(), &whole.device()),
            range => Flat::from(whole).view(range),
        };
        own.into_values(Self::row::<D>(self.len()))
    }

    /// The same as a copy, so that the others can go.
    pub fn cut<const D: usize>(self, whole: Tensor<D>) -> Tensor<D> {
        Flat::from(whole).cut(self.range(), self.len()).into_values(Self::row::<D>(self.len()))
    }

    /// Its elements of what it was sent.
    pub fn trim<const D: usize>(self, padded: Tensor<D>) -> Tensor<D> {
        padded.reshape([self.each]).narrow(0, 0, self.len()).reshape(Self::row::<D>(self.len()))
    }

    /// The shape of `len` elements where a parameter has rank `D`.
    pub fn row<const D: usize>(len: usize) -> [usize; D] {
        std::array::from_fn(|axis| if axis + 1 == D { len } else { 1 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_begin_on_blocks_and_cover_their_tensor_once() {
        for (total, replicas) in [(4096, 2), (50_257 * 64, 3), (2304 * 256, 100), (10_001, 4)] {
            let each = Sharding::State.shard_len(total, replicas, 256).unwrap();
            let mut end = 0;
            for rank in 0..replicas {
                let range = Shard { rank, each, total }.range();
                assert!(range.start == end && (end.is_multiple_of(256) || range.is_empty()));
                end = range.end;
            }
            assert_eq!(end, total);
        }
    }
}
