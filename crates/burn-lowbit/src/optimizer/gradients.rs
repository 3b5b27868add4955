//! One step's gradients, summed in place over its micro batches.

use burn::module::{Module, ModuleVisitor, Param};
use burn::optim::GradientsParams;
use burn::tensor::{DType, Gradients, Tensor};
use lowbit_kernels::{accumulate, convert};

/// The loss-scaled gradients of one step; made by [`begin_step`](crate::Lowbit::begin_step).
#[derive(Debug)]
pub struct GradientSums {
    pub(crate) sums: GradientsParams,
    /// Each micro batch's loss, left on the device until the step's one read.
    pub(super) losses: Vec<Tensor<1>>,
    pub(super) loss_scale: f64,
    pub(super) micro_batches: usize,
    widen: bool,
}

impl GradientSums {
    pub(super) fn new(loss_scale: f64, micro_batches: usize, widen: bool) -> Self {
        Self { sums: GradientsParams::new(), losses: Vec::new(), loss_scale, micro_batches, widen }
    }

    /// Backpropagates one micro batch's mean loss, and adds the gradients of `module`.
    pub fn backward(&mut self, module: &impl Module, loss: Tensor<1>) {
        let mut gradients = self.scale_loss(loss).backward();
        self.collect(module, &mut gradients);
    }

    /// Notes one micro batch's mean loss, and returns what to backpropagate in its place: in
    /// FP32, the loss times the loss scale over the number of micro batches.
    ///
    /// With [`collect`](Self::collect), this is for callers who run the backward pass in pieces.
    pub fn scale_loss(&mut self, loss: Tensor<1>) -> Tensor<1> {
        let loss = loss.cast(DType::F32);
        self.losses.push(loss.clone().inner());
        loss * (self.loss_scale / self.micro_batches as f64)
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

    /// A parameter's gradient so far, as an FP32 copy without the loss scale.
    pub fn unscaled<const D: usize>(&self, param: &Param<Tensor<D>>) -> Option<Tensor<D>> {
        self.sums.get::<D>(param.id).map(|sum| convert(sum, DType::F32) / self.loss_scale)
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
