//! Training with more than one device's memory: replicas that share a batch, ranks that share a model,
//! and weights and state that wait on the host or in a file.
//!
//! A [`Parallel`] gives the optimizer and the [executor](crate::pass::Executor) their process groups. A
//! [`TensorGroup`] gives layers theirs.

mod buckets;
mod depot;
mod layout;
mod offload;
mod parked;
mod parking;
mod pipeline;
mod runs;
mod scratch;
mod shard;
mod shelf;
mod split;
mod tensor_group;

pub(crate) use buckets::Buckets;
pub(crate) use depot::Deposit;
pub use layout::Parallel;
pub use lowbit_kernels::{Alone, Collective, Pending, Ranks};
pub use lowbit_spec::Split;
pub use offload::{Offload, Place};
pub(crate) use parked::Parked;
pub use pipeline::Pipeline;
pub(crate) use runs::{assemble, extract};
pub use scratch::Scratch;
pub(crate) use shard::Shard;
pub use shard::Sharding;
pub(crate) use shelf::{Arriving, Loan, Shelf};
pub use split::{join_shards, suit_shards, take_shard};
pub use tensor_group::TensorGroup;
