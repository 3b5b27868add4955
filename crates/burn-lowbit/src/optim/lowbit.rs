//! The optimizer of a whole module, which owns its state by parameter path.

use std::collections::BTreeMap;

use burn::module::ParamId;
use burn::tensor::Device;
use lowbit_kernels::{Layout, ParameterState, RandomKey, Step};
use lowbit_spec::rules::RuleConfig;
use lowbit_spec::{LossScaler, WeightFormat};

use super::reduction::Reduction;
use super::{GradientSums, LowbitConfig};
use crate::monitor::MonitorState;
use crate::parallel::{Parallel, Shard, Split};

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

/// One parameter's settings and state.
#[derive(Clone, Debug)]
pub(super) struct Slot {
    pub shape: Vec<usize>,
    /// Of the elements that this process updates.
    pub layout: Layout,
    /// Set in a layer with running statistics, which is left in FP32. Weights and state that were
    /// saved in the model's 16 bits come back in this layout.
    pub narrowed: Option<Layout>,
    /// Set if other ranks have other shards of the weight, and `shape` is that of one.
    pub split: Option<Split>,
    /// Set if other replicas update other elements.
    pub shard: Option<Shard>,
    /// Its id, if its update [needs the whole matrix](super::Settled::needs_whole_matrix). A part of the
    /// module, whose paths are not the whole's, sends its gradient by that.
    pub kept_whole: Option<ParamId>,
    /// Whether it is an embedding, whose unused rows have a gradient of zero.
    pub is_table: bool,
    pub device: Device,
    /// With its weight decay.
    pub rule: RuleConfig,
    pub lr_scale: f64,
    pub fused_rows: Option<[usize; 3]>,
    pub key: RandomKey,
    pub updates: u64,
    /// A frozen parameter has none, until it is unfrozen and gets a gradient.
    pub state: Option<ParameterState>,
}

impl Slot {
    /// Its weight's shape, with the shards of other ranks.
    pub fn whole_shape(&self) -> Vec<usize> {
        self.split.as_ref().map_or_else(|| self.shape.clone(), |it| it.shard_shape(&self.shape, 1))
    }

    pub fn whole_len(&self) -> usize {
        self.whole_shape().iter().product()
    }

    pub fn is_int8(&self) -> bool {
        self.layout.weights == WeightFormat::Int8
    }

    /// That of the parameter in the module, where one row stands in for codes.
    pub fn shape_in_module(&self) -> Vec<usize> {
        if self.is_int8() { vec![1, self.layout.columns] } else { self.shape.clone() }
    }

    pub fn next_step(&self, lr: f64, gradient_factor: f64) -> Step {
        let Self { rule, lr_scale, key, updates, fused_rows, .. } = *self;
        Step { rule, lr: lr * lr_scale, gradient_factor, count: updates + 1, key, fused_rows }
    }
}

/// How many processes hold each element that this one has of a parameter. A figure that each takes
/// of its own elements, divided by that, [sums](Parallel::sum_numbers) to the whole parameter's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Copies {
    /// Of the weight.
    pub weight: usize,
    /// Of the gradient, once it is [finished](GradientSums::finish).
    pub gradient: usize,
}

/// What this process holds for the parameters that have state, in bytes.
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
        let kept_whole = self.slots.values().filter_map(|slot| slot.kept_whole);
        let reduction = Reduction::new(&self.parallel, self.config.block_size, kept_whole);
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
        let in_replica = if slot.is_some_and(|it| it.split.is_some()) { 1 } else { shards };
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
        let mut total = Footprint::default();
        for Slot { layout, shape, rule, .. } in
            self.slots.values().filter(|slot| slot.state.is_some())
        {
            let len: usize = shape.iter().product();
            total.parameters += len;
            total.weights += layout.weight_bytes(len);
            total.remainders += layout.remainder_bytes();
            total.moments += layout.moment_bytes();
            total.moments_at_32_bits += layout.len * rule.moments().count() * size_of::<f32>();
        }
        total
    }
}
