//! A process's place among others.

use std::collections::BTreeMap;
use std::sync::Arc;

use lowbit_kernels::{Alone, Ranks};
use lowbit_spec::Split;

use super::depot::Depot;
use super::{Offload, Pipeline, Place, Shard, Sharding};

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
