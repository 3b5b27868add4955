//! How a run is laid out over its processes.

/// The ranks of a run. Neighbouring ranks share a model: rank `r` has shard `r % shards` of replica
/// `r / shards`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Parallel {
    /// Copies of the model, each of which takes its share of a step's micro batches.
    pub replicas: usize,
    /// Ranks among which each copy is split.
    pub shards: usize,
    /// The most shards that this config could run in, which `shards` divides. The optimizer's blocks
    /// follow this, so that its state does not depend on the ranks.
    pub most_shards: usize,
    /// What the replicas divide: 0 for nothing, 1 for the optimizer's state, 2 for gradients too.
    pub zero_stage: u8,
    /// The data-parallel ranks of the batch arithmetic, whether or not they are there.
    pub batch_ranks: u64,
    /// A bound on the elements in one bucket of gradients.
    pub bucket_len: Option<usize>,
    /// Whether NVIDIA GPUs exchange their tensors through NCCL, and not through the host.
    pub nccl: bool,
    /// Whether NCCL adds in FP32, as MPI always does.
    pub fp32_sums: bool,
}

impl Parallel {
    /// How many processes there are.
    pub fn ranks(&self) -> usize {
        self.replicas * self.shards
    }
}
