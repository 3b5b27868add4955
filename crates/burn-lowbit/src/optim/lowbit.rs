//! The optimizer of a whole module, which owns its state by parameter path.

use std::collections::BTreeMap;

use lowbit_spec::LossScaler;

use super::reduction::Reduction;
use super::slot::Slot;
use super::{GradientSums, LowbitConfig};
use crate::monitor::MonitorState;
use crate::parallel::Parallel;
use crate::parameters::int8_ids;

/// An optimizer for a whole module that unscales, checks and clips its gradients together; made by
/// [`LowbitConfig::init`].
///
/// A step reads the gradients twice: once for their norm, which also finds overflow, and once in
/// the fused update. It waits for the device once, and again if the monitor reads it.
#[derive(Clone, Debug)]
pub struct Lowbit {
    pub(super) config: LowbitConfig,
    pub(super) scaler: LossScaler,
    /// By the first path at which each parameter stands.
    pub(super) slots: BTreeMap<String, Slot>,
    pub(super) updates: u64,
    pub(super) skips_in_a_row: u32,
    /// The gradient norm of the last whole step, if that was taken in the backward pass.
    pub(super) last_norm: Option<f64>,
    pub(super) monitor: MonitorState,
    pub(super) parallel: Parallel,
}

/// How many processes hold each element that this one has of a parameter. A figure that each takes
/// of its own elements, divided by that, [sums](Parallel::sum_numbers) to the whole parameter's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Copies {
    /// Of the weight, once it is [fetched](Parallel::fetch).
    pub weight: usize,
    /// Of the gradient, once it is [finished](GradientSums::finish).
    pub gradient: usize,
}

/// What this process holds on their devices for the parameters that have state, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// How many elements those parameters have.
    pub parameters: usize,
    /// The weights in the module. Unless those are INT8, a step's gradients take as much again.
    pub weights: usize,
    /// Master copies, corrections, and carries that are not momentum too.
    pub remainders: usize,
    /// The moments, with their scales.
    pub moments: usize,
    /// What the moments would take in FP32, unfactored.
    pub moments_at_32_bits: usize,
}

impl Lowbit {
    /// Empty gradient sums for a step of `micro_batches` backward passes, whose losses are
    /// averaged. Every replica takes as many.
    pub fn begin_step(&self, micro_batches: usize) -> GradientSums {
        self.ready_gauge();
        // A lone gradient gains nothing from being widened.
        let is_lone = micro_batches <= 1 && self.parallel.replicas.size() == 1;
        let widen = self.config.fp32_gradients && !is_lone;
        let reduction = Reduction::new(&self.parallel, &self.slots, self.config.block_size, widen);
        // The host then widens them, as they come.
        let widen = widen && !self.parallel.offload.updates_on_host();
        GradientSums::new(self.scaler.scale(), micro_batches.max(1), widen, reduction)
    }

    /// The same for micro batches whose losses are means over unequal `counts` of tokens or items.
    /// The step's loss and gradients are then the mean over all of those, however they are divided
    /// among micro batches and replicas. All replicas must call this together.
    pub fn begin_weighted_step(&self, counts: &[usize]) -> GradientSums {
        let replicas = &self.parallel.replicas;
        let total = replicas.sum_numbers(&[counts.iter().sum::<usize>() as f64])[0].max(1.0);
        let micro_batches = (counts.len() * replicas.size()) as f64;
        let mut sums = self.begin_step(counts.len());
        sums.weights = counts.iter().map(|&count| count as f64 * micro_batches / total).collect();
        sums
    }

    /// Sums for one backward pass, which someone else may add to others.
    #[cfg(feature = "train")]
    pub(crate) fn begin_part(&self) -> GradientSums {
        self.ready_gauge();
        GradientSums::new(self.scaler.scale(), 1, self.config.fp32_gradients, None)
    }

    /// Whether the parameter at `path` may be loaded in a `dtype` that `init` did not give it.
    #[cfg(feature = "train")]
    pub(crate) fn may_narrow(&self, path: &str, dtype: burn::tensor::DType) -> bool {
        self.slots.get(path).and_then(|slot| slot.narrowed).is_some_and(|it| it.dtype == dtype)
    }

    /// How many steps were not skipped. Index a learning rate schedule by this, so that it waits
    /// on a skipped step.
    pub fn updates(&self) -> u64 {
        self.updates
    }

    /// The loss scaler.
    pub fn scaler(&self) -> &LossScaler {
        &self.scaler
    }

    /// Its place among other processes.
    pub fn parallel(&self) -> &Parallel {
        &self.parallel
    }

    /// For the parameter at `path`.
    pub fn copies(&self, path: &str) -> Copies {
        let (slot, shards) = (self.slots.get(path), self.parallel.tensor_group.size());
        let in_stage = if slot.is_some_and(|it| it.split.is_some()) { 1 } else { shards };
        let in_replica = in_stage * slot.map_or(1, |it| it.holders);
        let weight = in_replica * self.parallel.replicas.size();
        let gradient = if slot.is_some_and(|it| it.shard.is_some()) { in_replica } else { weight };
        Copies { weight, gradient }
    }

    /// How many elements the parameter at `path` has, with the shards of other ranks.
    pub fn elements(&self, path: &str) -> Option<usize> {
        self.slots.get(path).map(Slot::whole_len)
    }

    /// The sizes of the weights and of their state.
    pub fn footprint(&self) -> Footprint {
        let (mut total, parallel) = (Footprint::default(), &self.parallel);
        for slot @ Slot { id, layout, shape, rule, device, .. } in self.slots.values() {
            let Some(state) = slot.state.as_ref().filter(|_| !parallel.depot.is_absent(*id)) else {
                continue;
            };
            let len: usize = shape.iter().product();
            let ids = if slot.is_int8() { Vec::from(int8_ids(*id)) } else { vec![*id] };
            total.parameters += len;
            total.weights += match parallel.depot.has(ids[0]) {
                true => parallel.parked_bytes(ids),
                false => layout.weight_bytes(len),
            };
            for ((name, ..), tensor) in layout.tensors().zip(state) {
                match layout.is_remainder(name) {
                    true => total.remainders += tensor.bytes_on(device),
                    false => total.moments += tensor.bytes_on(device),
                }
            }
            total.moments_at_32_bits += layout.len * rule.moments().count() * size_of::<f32>();
        }
        total
    }
}
