//! Updates that go by a matrix's rows: with a factored second moment, and of INT8 weights. Each is a
//! kernel of its own before or after the fused update, and so works with any state format.

use burn::tensor::{DType, Tensor};
use lowbit_spec::rules::{AdamWConfig, RuleConfig, SgdConfig};

use super::carry::{Carry, Drive};
use super::codec::stochastic::phase;
use super::{Gate, Layout, Member, ParameterState, Step, factored};
use crate::Int8Matrix;
use crate::autodiff::raw;

impl Step {
    pub(super) fn adamw(&self) -> AdamWConfig {
        let RuleConfig::AdamW(rule) = self.rule else { panic!("only AdamW is factored") };
        rule
    }

    /// What is left of a factored step, but for its decay, once the gradient is normalised.
    pub(super) fn of_normalized(&self, layout: &Layout) -> Self {
        let momentum = if layout.carries_momentum() { 0.0 } else { self.adamw().beta_1 };
        // The rate turns SGD's running sum into Adam's running mean, and corrects its bias.
        let lr = self.lr * (1.0 - momentum) / (1.0 - momentum.powf(self.count as f64));
        let rule = SgdConfig::new().with_momentum(momentum).into();
        Self { rule, lr, gradient_factor: 1.0, ..*self }
    }
}

impl Gate {
    /// [`step`](Self::step) for a weight that is stored in INT8.
    ///
    /// # Panics
    /// If the weight, the gradient and the rule do not fit the state's layout.
    pub fn step_in_int8(
        &self,
        weight: Int8Matrix,
        grad: Tensor<2>,
        state: ParameterState,
        step: &Step,
    ) -> (Int8Matrix, ParameterState) {
        let (layout, shape) = (*state.layout(), grad.dims());
        assert_eq!(weight.dims(), shape, "a gradient has its weight's shape");
        let (state, mut rest) = state.split(&weight.scales().device());
        let carry = Carry::take_from(&mut rest);
        let (drive, state) = match rest.pop() {
            None => {
                let (target, state) = self.step(weight.dequantize(DType::F32), grad, state, step);
                (Drive::Towards(target), state)
            }
            Some(marginals) => {
                let (direction, marginals) = factored::normalize(self, grad, marginals, step);
                rest.push(marginals);
                if layout.carries_momentum() {
                    let (k, momentum) = (step.factors(), step.adamw().beta_1 as f32);
                    let (lr, keep) = (step.lr as f32, k.weight_keep);
                    (Drive::Along { direction, lr, keep, momentum }, state)
                } else {
                    let floats = weight.dequantize(DType::F32);
                    let (target, state) = self.follow(floats, direction, state, step, &layout);
                    (Drive::Towards(target), state)
                }
            }
        };
        let (weight, carry) =
            carry.apply(self, weight, drive, phase(step.key.child(0), step.count));
        (weight, state.join(layout, rest.into_iter().chain(carry.into_tensors())))
    }

    pub(super) fn factored_step<const D: usize>(
        &self,
        weight: Tensor<D>,
        grad: Tensor<D>,
        state: ParameterState,
        step: &Step,
    ) -> (Tensor<D>, ParameterState) {
        let layout = *state.layout();
        let (state, mut rest) = state.split(&weight.device().inner());
        let grad = Tensor::from_dispatch(raw(grad));
        let (direction, marginals) = factored::normalize(self, grad, rest.remove(0), step);
        let direction = Tensor::from_dispatch(raw(direction));
        let (weight, state) = self.follow(weight, direction, state, step, &layout);
        (weight, state.join(layout, [marginals]))
    }

    /// Takes a normalised gradient through the momentum and into the weight.
    fn follow<const D: usize>(
        &self,
        weight: Tensor<D>,
        direction: Tensor<D>,
        state: ParameterState,
        step: &Step,
        whole: &Layout,
    ) -> (Tensor<D>, ParameterState) {
        let device = weight.device();
        let mut member = Member::new(weight, direction, state, &step.of_normalized(whole));
        member.update.factors.weight_keep = step.factors().weight_keep;
        self.latch().fused(&device, member)
    }
}

impl ParameterState {
    /// `value` in INT8, and its state before the first update. The carry keeps what the codes lack.
    ///
    /// # Panics
    /// If `value` or INT8 does not fit the layout.
    pub fn quantizing(layout: Layout, value: Tensor<2>) -> (Int8Matrix, Self) {
        let weight = Int8Matrix::quantize(value.clone());
        let device = value.device().inner();
        let (state, mut rest) = Self::of_int8(layout, &device).split(&device);
        let (weight, carry) =
            Carry::take_from(&mut rest).apply(&Gate::default(), weight, Drive::Towards(value), 0);
        (weight, state.join(layout, rest.into_iter().chain(carry.into_tensors())))
    }
}
