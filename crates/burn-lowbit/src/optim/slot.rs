//! What the optimizer has for one parameter, and how that comes to where the update is made.

use burn::module::ParamId;
use burn::tensor::{Device, Tensor};
use lowbit_kernels::{
    BLOCK_SIZE, Flat, Int8Matrix, Layout, ParameterState, RandomKey, Step, moved,
};
use lowbit_spec::WeightFormat;
use lowbit_spec::rules::RuleConfig;

use crate::parallel::{Deposit, Parallel, Parked, Shard, Split};
use crate::parameters::int8_ids;

/// One parameter's settings and state.
#[derive(Clone, Debug)]
pub(super) struct Slot {
    /// As `init` found it. A part of the module, whose paths are not the whole's, goes by this.
    pub id: ParamId,
    pub shape: Vec<usize>,
    /// Of the elements that this process updates.
    pub layout: Layout,
    /// Set in a layer with running statistics, which is left in FP32. Weights and state that were
    /// saved in the model's 16 bits come back in this layout.
    pub narrowed: Option<Layout>,
    /// Set if other ranks have other shards of the weight, and `shape` is that of one.
    pub split: Option<Split>,
    /// Set if it has a [`Split`], on any number of ranks: its layout before the blocks were suited to that.
    pub unsuited: Option<Layout>,
    /// Set if other replicas get the gradients of other elements.
    pub shard: Option<Shard>,
    /// Whether its update [needs the whole matrix](super::Settled::needs_whole_matrix). It then has a shard
    /// only where weights have, and every replica gathers all that the update takes.
    pub needs_whole_matrix: bool,
    /// How many ranks of the pipeline have it.
    pub holders: usize,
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
    pub state: Option<Vec<Parked>>,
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

    /// The elements that this replica updates, unless that is all of them.
    pub fn own_shard(&self) -> Option<Shard> {
        self.shard.filter(|_| !self.needs_whole_matrix)
    }

    /// Where its update is made.
    pub fn site(&self, parallel: &Parallel) -> Device {
        parallel.offload.site(&self.device)
    }

    /// Parks one tensor of the state that an update takes.
    pub fn park(&self, tensor: Flat, parallel: &Parallel) -> Parked {
        let is_divided = self.needs_whole_matrix && self.shard.is_some();
        let shard = parallel.shard(tensor.num_elements(), BLOCK_SIZE).filter(|_| is_divided);
        Parked::new(tensor, shard, &parallel.offload.state, &self.device)
    }

    pub fn keep(&mut self, state: ParameterState, parallel: &Parallel) {
        self.state = Some(state.into_tensors().map(|it| self.park(it, parallel)).collect());
    }

    /// What stands for the state of a parameter that only other ranks of the pipeline have.
    pub fn absent_state(&self) -> Vec<Parked> {
        self.layout.tensors().map(|(_, dtype, _)| Parked::absent(dtype)).collect()
    }

    /// That `state` as the update takes it. So for the next three.
    pub fn ready_state(&self, state: Vec<Parked>, parallel: &Parallel) -> ParameterState {
        ParameterState::from_tensors(
            self.layout,
            state.into_iter().map(|it| self.whole(it, parallel)),
        )
    }

    pub fn ready_gradient<const D: usize>(&self, sum: Tensor<D>, parallel: &Parallel) -> Tensor<D> {
        let gradient = match self.shard {
            Some(shard) if self.needs_whole_matrix => {
                let all = Flat::from(parallel.replicas.gather(moved(sum, &self.device)));
                all.view(0..shard.total).into_values(self.shape.clone())
            }
            Some(shard) => shard.trim(sum),
            None => sum,
        };
        moved(gradient, &self.site(parallel))
    }

    pub fn ready_weight<const D: usize>(&self, weight: Deposit, parallel: &Parallel) -> Tensor<D> {
        match self.own_shard() {
            Some(shard) => {
                let own = weight.parked.into_own().moved_to(&self.site(parallel));
                own.into_values(Shard::row::<D>(shard.len()))
            }
            None => self.whole(weight.parked, parallel).into_values(weight.shape),
        }
    }

    pub fn ready_codes(&self, [words, scales]: [Deposit; 2], parallel: &Parallel) -> Int8Matrix {
        let words = self.whole(words.parked, parallel).into_codes(words.shape);
        let scales = self.whole(scales.parked, parallel).into_values(scales.shape);
        Int8Matrix::from_words(words, scales, self.layout.columns)
    }

    pub fn park_codes(&self, codes: Int8Matrix, parallel: &Parallel) {
        let ([of_words, of_scales], (words, scales)) =
            (int8_ids(self.id), codes.into_words_and_scales());
        parallel.deposit(of_words, words.dims().into(), &self.device, words.into());
        parallel.deposit(of_scales, scales.dims().into(), &self.device, scales.into());
    }

    pub fn whole(&self, parked: Parked, parallel: &Parallel) -> Flat {
        parked.into_whole(&parallel.replicas, &self.device, &self.site(parallel))
    }
}
