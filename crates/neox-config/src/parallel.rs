//! How a run is laid out over its processes.

use std::fmt;
use std::path::PathBuf;

/// The ranks of a run. Those that talk most are neighbours: a rank's number is
/// `(pipeline stage × replicas + replica) × shards + shard`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Parallel {
    /// Copies of the model, each of which takes its share of a step's micro batches.
    pub replicas: usize,
    /// Ranks that each run some of a copy's [stages](crate::Run::pipeline_stages).
    pub pipeline: usize,
    /// What those have equal shares of.
    pub partition: Partition,
    /// Ranks among which each stage is split.
    pub shards: usize,
    /// The most shards that this config could run in, which `shards` divides. The optimizer's blocks
    /// follow this, so that its state does not depend on the ranks.
    pub most_shards: usize,
    /// What the replicas divide: 0 for nothing, 1 for the optimizer's state, 2 for gradients too, and
    /// 3 for weights as well.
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
        self.replicas * self.pipeline * self.shards
    }
}

impl fmt::Display for Parallel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { replicas, pipeline, shards, zero_stage, .. } = *self;
        write!(f, "{replicas} data-parallel")?;
        if replicas > 1 && zero_stage > 0 {
            write!(f, " at ZeRO stage {zero_stage}")?;
        }
        write!(f, " x {shards} tensor-parallel")?;
        if pipeline > 1 { write!(f, " x {pipeline} pipeline stages") } else { Ok(()) }
    }
}

/// What the ranks of a pipeline have equal shares of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Partition {
    /// The arithmetic of a step, the head's included.
    #[default]
    Work,
    /// Parameters.
    Parameters,
    /// Blocks, with the embeddings and the head each counted as one if its flag is set.
    Layers([bool; 2]),
}

/// What waits away from the device between its uses.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offload {
    /// The model's matrices.
    pub weights: Place,
    /// The optimizer's state. The gradients and the update are then the host's.
    pub state: Place,
}

/// Where tensors wait.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Place {
    /// On the device that computes.
    #[default]
    Device,
    /// In the host's memory.
    Host,
    /// In a file in this folder.
    File(PathBuf),
}
