//! A process's place among others, and the shards that ZeRO gives it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use burn::tensor::Tensor;
use lowbit_kernels::{Alone, Ranks};
use lowbit_spec::Split;

/// A tensor with fewer blocks for each replica is not worth the padding, and stays whole.
const LEAST_BLOCKS: usize = 8;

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
}

impl Sharding {
    /// How many of a tensor's `len` elements each of `replicas` takes: whole blocks, with padding
    /// after the last. `None` if each keeps all of it.
    pub fn shard_len(self, len: usize, replicas: usize, block_size: usize) -> Option<usize> {
        let is_sharded =
            self > Self::None && replicas > 1 && len / replicas >= LEAST_BLOCKS * block_size;
        is_sharded.then(|| len.div_ceil(replicas).next_multiple_of(block_size))
    }
}

/// This process's place among others, for [`init_parallel`](crate::LowbitConfig::init_parallel).
/// The default is a process alone.
///
/// Replicas must start from the same weights, and have gradients for the same parameters.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Parallel {
    /// The processes that have the same weights and other samples. Their gradients are averaged.
    pub replicas: Arc<dyn Ranks>,
    /// What those divide among them.
    pub sharding: Sharding,
    /// Tensors travel in buckets of about this many elements; 2²³ by default.
    pub bucket_len: usize,
    /// The processes that have the same samples and other shards of the model.
    pub tensor_group: Arc<dyn Ranks>,
    /// The parameters of which each of those has a shard, by path. Each has all of the others, and
    /// must find the same gradients for them.
    pub splits: BTreeMap<String, Split>,
    /// Saved state will suit any number of shards that divides this, as the size of `tensor_group`
    /// must. See [`suit_shards`](super::suit_shards).
    pub most_shards: usize,
}

impl Default for Parallel {
    fn default() -> Self {
        Self::data(Arc::new(Alone), Sharding::None)
    }
}

impl Parallel {
    /// Data parallelism alone.
    pub fn data(replicas: Arc<dyn Ranks>, sharding: Sharding) -> Self {
        let (tensor_group, splits) = (Arc::new(Alone), BTreeMap::new());
        Self { replicas, sharding, bucket_len: 1 << 23, tensor_group, splits, most_shards: 1 }
    }

    /// The sums of `numbers` over all processes, the same in each.
    pub fn sum_numbers(&self, numbers: &[f64]) -> Vec<f64> {
        self.tensor_group.sum_numbers(&self.replicas.sum_numbers(numbers))
    }

    pub(crate) fn shard(&self, len: usize, block_size: usize) -> Option<Shard> {
        let each = self.sharding.shard_len(len, self.replicas.size(), block_size)?;
        Some(Shard { rank: self.replicas.rank(), each, total: len })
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
    pub fn view<const D: usize>(self, whole: Tensor<D>) -> Tensor<1> {
        let (range, whole) = (self.range(), whole.inner().reshape([self.total]));
        match range.len() {
            0 => Tensor::zeros([1], (&whole.device(), whole.dtype())),
            len => whole.narrow(0, range.start, len),
        }
    }

    /// The same as a copy, so that the others can go.
    pub fn cut<const D: usize>(self, whole: Tensor<D>) -> Tensor<1> {
        let own = self.view(whole);
        own.empty_like().slice_assign(0..self.len(), own)
    }

    /// Its elements of what it was sent.
    pub fn trim<const D: usize>(self, padded: Tensor<D>) -> Tensor<1> {
        padded.reshape([self.each]).narrow(0, 0, self.len())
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
