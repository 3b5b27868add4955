//! Training in several processes: replicas that share a batch, and ranks that share a model.
//!
//! A [`Parallel`] gives the optimizer its process groups. A [`TensorGroup`] gives layers theirs.

mod buckets;
mod layout;
mod runs;
mod split;
mod tensor_group;

pub(crate) use buckets::Buckets;
pub(crate) use layout::Shard;
pub use layout::{Parallel, Sharding};
pub use lowbit_kernels::{Alone, Collective, Pending, Ranks};
pub use lowbit_spec::Split;
pub(crate) use runs::{assemble, extract};
pub use split::{join_shards, suit_shards, take_shard};
pub use tensor_group::TensorGroup;
