//! A step's verdict, reached on the device. A GPU is done with an update sooner than the host can
//! describe the next, so the host describes them all while the backward pass still runs.
//!
//! Every update goes through a gate, which hands it to the host's kernel or to the device's.

use burn::backend::{DispatchTensor, Flex};
use burn::tensor::{DType, Device, Tensor};
use lowbit_spec::rules::{MuonConfig, RuleConfig};

use super::{Flat, Layout, Member, ParameterState, Step, host, muon};
use crate::autodiff::{dispatched, primitive};

/// Multiplies the gradients of the updates that go through it, or holds all of those back. The
/// default one changes nothing.
#[derive(Clone, Debug, Default)]
pub struct Gate {
    factor: Option<Tensor<1>>,
}

impl Gate {
    /// The gate that undoes `loss_scale` and clips to `clip_norm`, given each gradient's FP32 sum of
    /// `squares`. It takes their norm to be at least `least_norm`, and is shut if any of them is not
    /// finite. `None` on the host, which has no queue.
    pub fn new(
        squares: &Tensor<1>,
        loss_scale: f64,
        clip_norm: Option<f64>,
        least_norm: f64,
    ) -> Option<Self> {
        #[cfg(feature = "cubecl")]
        if crate::cube::client_of(&squares.device()).is_some() {
            let bound = clip_norm.map_or(f32::MAX, |it| (it as f32).min(f32::MAX));
            let least = (least_norm as f32).min(f32::MAX);
            let factor = super::cube::gate::factor(squares, loss_scale as f32, bound, least);
            return Some(Self { factor: Some(factor) });
        }
        let _ = (squares, loss_scale, clip_norm, least_norm);
        None
    }

    /// What it multiplies by, as `[1]`; negative if it is shut.
    pub fn factor(&self) -> Option<&Tensor<1>> {
        self.factor.as_ref()
    }

    /// [`step`](Self::step) for each, with the results in their order.
    #[cfg(not(feature = "cubecl"))]
    pub fn steps(&self, updates: Vec<super::VectorUpdate>) -> Vec<(Tensor<1>, ParameterState)> {
        updates.into_iter().map(|it| self.step(it.weight, it.grad, it.state, &it.step)).collect()
    }

    /// Applies one update in place, and returns the weight and its state. The gate must be on the
    /// weight's device; state that is on another one moves there.
    ///
    /// The update uses the new moments before they are rounded to codes. The gradient may be of any
    /// float type. A non-finite one spreads: check for that first.
    ///
    /// # Panics
    /// If the weight, the gradient and the rule do not fit the state's layout.
    pub fn step<const D: usize>(
        &self,
        weight: Tensor<D>,
        grad: Tensor<D>,
        state: ParameterState,
        step: &Step,
    ) -> (Tensor<D>, ParameterState) {
        if let RuleConfig::Muon(rule) = step.rule {
            return self.muon_step(rule, weight, grad, state, step);
        }
        if state.layout().factored {
            return self.factored_step(weight, grad, state, step);
        }
        self.fused(&weight.device(), Member::new(weight, grad, state, step))
    }

    /// As open as this one, and multiplies by nothing.
    pub(super) fn latch(&self) -> Self {
        Self { factor: self.factor.clone().map(Tensor::sign) }
    }

    /// The update of each element on its own.
    pub(super) fn fused<const D: usize>(
        &self,
        device: &Device,
        member: Member<DispatchTensor>,
    ) -> (Tensor<D>, ParameterState) {
        #[cfg(feature = "cubecl")]
        if crate::cube::client_of(device).is_some() {
            return self
                .queue("update_parameter", vec![member], super::cube::update_each)
                .remove(0);
        }
        let _ = device;
        assert!(self.factor.is_none(), "no gate is made on the host");
        let done = host::update(member.map(primitive::<Flex, _>));
        updated(done.update.layout, &mut done.written().cloned().map(dispatched::<Flex, _>))
    }

    /// A shut gate leaves the momentum's output at zero, so the products never see what overflowed.
    fn muon_step<const D: usize>(
        &self,
        rule: MuonConfig,
        weight: Tensor<D>,
        grad: Tensor<D>,
        state: ParameterState,
        step: &Step,
    ) -> (Tensor<D>, ParameterState) {
        let (layout, shape) = (*state.layout(), grad.dims());
        // The products are as narrow as those of the model.
        let dtype = if weight.dtype() == DType::F32 { grad.dtype() } else { weight.dtype() };
        let [first, second] = muon::halves(rule, state, step);
        let zeros = Tensor::zeros(shape, (&weight.device().inner(), DType::F32));
        let (momentum, moments) = self.step(zeros, grad, first.state, &first.step);
        let momentum = momentum.reshape([shape[0], layout.len / shape[0]]);
        let direction = muon::direction(rule, momentum, step.fused_rows, dtype).reshape(shape);
        let (weight, remainder) = self.latch().step(weight, direction, second.state, &second.step);
        let tensors = remainder.into_tensors().chain(moments.into_tensors());
        (weight, ParameterState::from_tensors(layout, tensors))
    }

    /// Has Fusion run `work` on `members` as one operation. That goes by hand, since
    /// `backend_extension` takes no list of tensors.
    #[cfg(feature = "cubecl")]
    pub(super) fn queue<const D: usize>(
        &self,
        name: &'static str,
        members: Vec<Member<DispatchTensor>>,
        work: super::cube::Launch,
    ) -> Vec<(Tensor<D>, ParameterState)> {
        use burn::backend::TensorMetadata;

        use crate::fusion::{Fused, register};

        let layouts: Vec<_> = members.iter().map(|member| member.update.layout).collect();
        let written = members.iter().flat_map(Member::written);
        let outputs = written.map(|tensor| (tensor.shape(), tensor.dtype())).collect();
        let mut inputs = Vec::new();
        let hollow: Vec<_> = members.into_iter().map(|it| it.map(|x| inputs.push(x))).collect();
        inputs.extend(self.factor.clone().map(Tensor::into_dispatch));
        let results = register(name, inputs, outputs, move |inputs| {
            let mut inputs = inputs.into_iter();
            let mut next = |()| inputs.next().expect("each tensor was passed on");
            let members = hollow.iter().map(|member| member.clone().map(&mut next)).collect();
            let done = work(members, inputs.next().as_ref());
            done.iter().flat_map(Member::written).cloned().collect()
        });
        let mut results = results.into_iter().map(dispatched::<Fused, _>);
        layouts.into_iter().map(|layout| updated(layout, &mut results)).collect()
    }
}

/// The next weight and its state, from tensors in the order of [`Member::written`].
fn updated<const D: usize>(
    layout: Layout,
    written: &mut impl Iterator<Item = DispatchTensor>,
) -> (Tensor<D>, ParameterState) {
    let weight = Tensor::from_dispatch(written.next().expect("each weight comes back"));
    let parts = written.take(layout.parts().count()).map(Flat::from_raw);
    (weight, ParameterState::from_tensors(layout, parts))
}
