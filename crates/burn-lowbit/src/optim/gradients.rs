//! One step's gradients, summed in place over its micro batches.

use std::collections::HashSet;

use burn::module::{Module, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{DType, Gradients, Tensor};
use lowbit_kernels::{accumulate, convert};

use super::reduction::Reduction;
use crate::parameters::Paths;
use crate::pass::{Sink, Task};

/// Looks at gradients before they are applied. `()` looks at none.
pub trait GradientVisitor {
    /// Called once for a parameter, with its first path. [`GradientSums::unscaled`] gives its gradient.
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>, sums: &GradientSums);
}

impl GradientVisitor for () {
    fn visit<const D: usize>(&mut self, _: &str, _: &Param<Tensor<D>>, _: &GradientSums) {}
}

/// The loss-scaled gradients of one step; made by [`begin_step`](crate::Lowbit::begin_step).
#[derive(Debug)]
pub struct GradientSums {
    pub(crate) sums: GradientsParams,
    /// Each micro batch's loss, left on the device until the step's one read.
    pub(super) losses: Vec<Tensor<1>>,
    pub(super) loss_scale: f64,
    pub(super) micro_batches: usize,
    /// Each micro batch's count over the mean count; empty where all weigh the same.
    pub(super) weights: Vec<f64>,
    replicas: usize,
    widen: bool,
    /// Until the gradients have been summed over the replicas.
    reduction: Option<Reduction>,
}

impl GradientSums {
    pub(super) fn new(
        loss_scale: f64,
        micro_batches: usize,
        widen: bool,
        reduction: Option<Reduction>,
    ) -> Self {
        let (sums, losses, weights) = (GradientsParams::new(), Vec::new(), Vec::new());
        let replicas = reduction.as_ref().map_or(1, |it| it.parallel.replicas.size());
        Self { sums, losses, loss_scale, micro_batches, weights, replicas, widen, reduction }
    }

    /// Sums that never leave this replica, to look at its own gradients. They are not for a step.
    #[must_use]
    pub fn kept_here(self) -> Self {
        Self { reduction: None, ..self }
    }

    /// Other handles to the losses and to the sums of `module`, which never leave this replica. A step
    /// that takes those leaves these as they are.
    #[must_use]
    pub fn share(&self, module: &impl Module) -> Self {
        let mut shared = Self::new(self.loss_scale, self.micro_batches, self.widen, None);
        shared.losses.clone_from(&self.losses);
        module.visit(&mut Share { from: &self.sums, to: &mut shared.sums });
        shared
    }

    /// Backpropagates one micro batch's mean loss, and adds the gradients of `module`.
    pub fn backward(&mut self, module: &impl Module, loss: Tensor<1>) {
        let mut gradients = self.scale_loss(loss).backward();
        self.collect(module, &mut gradients);
        self.send(module);
    }

    /// Notes one micro batch's mean loss, and returns what to backpropagate in its place: in
    /// FP32, the loss times the loss scale over the number of micro batches on all replicas. So
    /// each gradient is its share of the mean already, and no sum grows with their number.
    ///
    /// With [`collect`](Self::collect), this is for callers who run the backward pass in pieces.
    pub fn scale_loss(&mut self, loss: Tensor<1>) -> Tensor<1> {
        let loss = match self.weights.get(self.losses.len()) {
            Some(&weight) if weight != 1.0 => loss.cast(DType::F32) * weight,
            _ => loss.cast(DType::F32),
        };
        self.losses.push(loss.clone().inner());
        loss * (self.loss_scale / (self.micro_batches * self.replicas) as f64)
    }

    /// Moves the gradients of `module`, which may be a part of the whole, into the sums.
    pub fn collect(&mut self, module: &impl Module, gradients: &mut Gradients) {
        module.visit(&mut Collect { sums: self, gradients });
    }

    /// Adds a gradient that already carries the loss scale.
    pub fn add<const D: usize>(&mut self, param: &Param<Tensor<D>>, grad: Tensor<D>) {
        let sum = match self.sums.remove::<D>(param.id) {
            Some(sum) => accumulate(sum, grad),
            None if self.widen => convert(grad, DType::F32),
            None => grad.inner(),
        };
        self.sums.register(param.id, sum);
    }

    /// Says that this micro batch adds no more to the gradients of `module`, which may be a part of
    /// the whole. Those that are due set off to the other replicas, and this does not wait for them.
    pub fn send(&mut self, module: &impl Module) {
        self.send_all_but(module, &HashSet::new(), self.has_all_losses());
    }

    fn has_all_losses(&self) -> bool {
        self.losses.len() >= self.micro_batches
    }

    pub(super) fn send_all_but(
        &mut self,
        module: &impl Module,
        held: &HashSet<ParamId>,
        is_last: bool,
    ) {
        if let Some(reduction) = &mut self.reduction {
            reduction.send(module, &mut self.sums, is_last, held);
        }
    }

    /// Sends what is left, and waits for the sums over the replicas. A step begins with this.
    pub fn finish(&mut self, module: &impl Module) {
        self.reduce(module, &HashSet::new());
        if let Some(reduction) = self.reduction.take() {
            reduction.join_stages(module, &mut self.sums);
        }
    }

    fn reduce(&mut self, module: &impl Module, held: &HashSet<ParamId>) {
        if let Some(reduction) = &mut self.reduction {
            reduction.send(module, &mut self.sums, true, held);
            reduction.receive(module, &mut self.sums, held);
        }
    }

    /// Moves the gradients of `part` into [finished](Self::finish) sums of their own, but for those
    /// that are `held` because more will be added to them.
    #[must_use]
    pub fn split_off(&mut self, part: &impl Module, held: &HashSet<ParamId>) -> Self {
        self.reduce(part, held);
        let mut own = Self::new(self.loss_scale, self.micro_batches, self.widen, None);
        own.losses.clone_from(&self.losses);
        part.visit(&mut Move { from: &mut self.sums, to: &mut own.sums, held });
        own
    }

    /// Shows `visitor` each parameter of `module` that has a gradient.
    pub fn visit(&self, module: &impl Module, visitor: &mut impl GradientVisitor) {
        self.visit_part(module, &Paths::of(module), visitor);
    }

    pub(super) fn visit_part(
        &self,
        part: &impl Module,
        paths: &Paths,
        visitor: &mut impl GradientVisitor,
    ) {
        part.visit(&mut Show { sums: self, paths, seen: HashSet::new(), visitor });
    }

    /// A parameter's gradient so far, as an FP32 copy without the loss scale. Among replicas, call
    /// [`finish`](Self::finish) first; a shard is then one row, with zeros past the tensor's end, and
    /// a parameter that was [left out](crate::Parallel::leave_out) has one zero.
    pub fn unscaled<const D: usize>(&self, param: &Param<Tensor<D>>) -> Option<Tensor<D>> {
        self.sums.get::<D>(param.id).map(|sum| convert(sum, DType::F32) / self.loss_scale)
    }
}

/// Accumulates over micro batches. Among replicas, a stage's gradients are reduced, whole or to this
/// replica's shard, while the next stage runs.
impl<S: Module> Sink<S> for GradientSums {
    fn seed(&mut self, loss: Tensor<1>) -> Tensor<1> {
        self.scale_loss(loss)
    }

    fn take(
        &mut self,
        task: Task,
        stage: S,
        gradients: &mut Gradients,
        shared: &HashSet<ParamId>,
    ) -> S {
        self.collect(&stage, gradients);
        // Only the last rank of a pipeline has losses to count.
        let is_last = self.has_all_losses() || task.micro_batch + 1 == self.micro_batches;
        self.send_all_but(&stage, shared, is_last);
        stage
    }
}

struct Collect<'a> {
    sums: &'a mut GradientSums,
    gradients: &'a mut Gradients,
}

impl ModuleVisitor for Collect<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if param.is_require_grad()
            && let Some(grad) = param.grad_remove(self.gradients)
        {
            self.sums.add(param, grad);
        }
    }
}

struct Move<'a> {
    from: &'a mut GradientsParams,
    to: &'a mut GradientsParams,
    held: &'a HashSet<ParamId>,
}

impl ModuleVisitor for Move<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if !self.held.contains(&param.id)
            && let Some(sum) = self.from.remove::<D>(param.id)
        {
            self.to.register(param.id, sum);
        }
    }
}

struct Share<'a> {
    from: &'a GradientsParams,
    to: &'a mut GradientsParams,
}

impl ModuleVisitor for Share<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some(sum) = self.from.get::<D>(param.id) {
            self.to.register(param.id, sum);
        }
    }
}

struct Show<'a, V> {
    sums: &'a GradientSums,
    paths: &'a Paths,
    seen: HashSet<ParamId>,
    visitor: &'a mut V,
}

impl<V: GradientVisitor> ModuleVisitor for Show<'_, V> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some(path) = self.paths.get(param.id)
            && self.sums.sums.get::<D>(param.id).is_some()
            && self.seen.insert(param.id)
        {
            self.visitor.visit(path, param, self.sums);
        }
    }
}
