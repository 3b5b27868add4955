//! A process's place among others, and the shards that ZeRO gives it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use burn::tensor::Tensor;
use lowbit_kernels::{Alone, Flat, Ranks};
use lowbit_spec::{BLOCK_SIZES, Split};

use super::depot::Depot;
use super::{Offload, Pipeline, Place};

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
    /// Stage 3: the matrices too, frozen or not. They are [parked](Parallel::park) in shards, and gathered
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

    /// Whether a parameter of this `shape` is [parked](Parallel::park) among `replicas`, if any is.
    pub fn is_worth_parking(shape: &[usize], replicas: usize) -> bool {
        shape.len() > 1
            && shape[0] > 1
            && shape.iter().product::<usize>() / replicas >= LEAST_PARKED
    }
}

/// This process's place among others, for [`init_parallel`](crate::LowbitConfig::init_parallel).
/// The default is a process alone.
///
/// Replicas must start from the same weights, and have gradients for the same parameters. It serves one
/// module, and its clones share the weights that it has [parked](Self::park).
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
    /// The processes that have the same samples and other stages of the model.
    pub pipeline: Pipeline,
    /// What waits away from the device.
    pub offload: Offload,
    pub(crate) depot: Depot,
}

impl Default for Parallel {
    fn default() -> Self {
        Self::data(Arc::new(Alone), Sharding::None)
    }
}

impl Parallel {
    /// Data parallelism alone.
    pub fn data(replicas: Arc<dyn Ranks>, sharding: Sharding) -> Self {
        Self {
            replicas,
            sharding,
            bucket_len: 1 << 23,
            tensor_group: Arc::new(Alone),
            splits: BTreeMap::new(),
            most_shards: 1,
            pipeline: Pipeline::default(),
            offload: Offload::default(),
            depot: Depot::default(),
        }
    }

    /// The sums of `numbers` over all processes, the same in each.
    pub fn sum_numbers(&self, numbers: &[f64]) -> Vec<f64> {
        self.sum_over_model(&self.replicas.sum_numbers(numbers))
    }

    /// The same over those that have the same samples.
    pub fn sum_over_model(&self, numbers: &[f64]) -> Vec<f64> {
        self.pipeline.ranks.sum_numbers(&self.tensor_group.sum_numbers(numbers))
    }

    /// Whether matrices wait outside their module: in shards, or away from the device.
    pub fn parks_weights(&self) -> bool {
        let is_sharded = self.sharding == Sharding::Weights && self.replicas.size() > 1;
        is_sharded || !matches!(self.offload.weights, Place::Device)
    }

    /// Replicas that offload their weights divide them too.
    pub(crate) fn sharding(&self) -> Sharding {
        if self.parks_weights() { Sharding::Weights } else { self.sharding }
    }

    pub(crate) fn shard(&self, len: usize, block_size: usize) -> Option<Shard> {
        let each = self.sharding().shard_len(len, self.replicas.size(), block_size)?;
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
