//! One in-place pass that unscales a gradient, decodes the moments and the weight, applies an
//! update rule, and encodes them again.

mod carry;
mod codec;
#[cfg(feature = "cubecl")]
mod cube;
mod decoded;
mod factored;
mod formats;
mod gate;
mod host;
mod layout;
mod matrix;
mod muon;
mod reblock;
mod sample;
#[cfg(feature = "cubecl")]
mod shared;
mod state;

use burn::backend::DispatchTensor;
use burn::tensor::Tensor;
use lowbit_spec::rules::{Factors, Formula, RuleConfig};

use crate::autodiff::raw;
use crate::{Flat, RandomKey};
pub use gate::Gate;
use layout::Part;
pub use layout::{Grain, Layout};
pub use sample::{Fp16Range, Rounding, Sample, Sampler};
pub use state::ParameterState;

/// The settings of one update.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    /// How the gradient becomes an update, and the weight decay.
    pub rule: RuleConfig,
    /// The learning rate.
    pub lr: f64,
    /// Multiplies the gradient first, to undo a loss scale and to clip.
    pub gradient_factor: f64,
    /// Which update of this parameter it is, counted from 1.
    pub count: u64,
    /// Keys stochastic rounding. Use one key for all the updates of a parameter.
    pub key: RandomKey,
    /// For a weight that is two or three matrices in one, how many rows each has in turn; the turns may
    /// repeat. Only Muon tells them apart.
    pub fused_rows: Option<[usize; 3]>,
}

impl Step {
    fn factors(&self) -> Factors {
        self.rule.factors(self.lr, self.gradient_factor, self.count)
    }
}

/// What [`Gate::step`] takes, for a weight of rank 1.
#[derive(Debug)]
pub struct VectorUpdate {
    /// Updated in place, unless it is shared.
    pub weight: Tensor<1>,
    /// Its gradient.
    pub grad: Tensor<1>,
    /// Its moments.
    pub state: ParameterState,
    /// The settings of this update.
    pub step: Step,
}

/// A [`Step`] as the kernels take it.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Update {
    layout: Layout,
    formula: Formula,
    factors: Factors,
    /// Where the thresholds of stochastic rounding stand.
    phase: u32,
}

impl Update {
    fn new<const D: usize>(
        weight: &Tensor<D>,
        grad: &Tensor<D>,
        state: &ParameterState,
        step: &Step,
    ) -> Self {
        let layout = *state.layout();
        assert_eq!(weight.shape(), grad.shape(), "a gradient has its weight's shape");
        assert_eq!(
            (weight.shape().num_elements(), weight.dtype(), step.rule.moments()),
            (layout.len, layout.dtype, layout.moments),
            "state fits its weight and rule"
        );
        assert!(step.count > 0, "updates are counted from 1");
        let phase = codec::stochastic::phase(step.key, step.count);
        Self { layout, formula: step.rule.formula(), factors: step.factors(), phase }
    }
}

/// One parameter's update, with its state in the order of [`Part::ALL`].
#[derive(Clone)]
struct Member<T> {
    weight: T,
    grad: T,
    parts: [Option<T>; Part::ALL.len()],
    update: Update,
}

impl<T> Member<T> {
    fn map<U>(self, mut f: impl FnMut(T) -> U) -> Member<U> {
        let Self { weight, grad, parts, update } = self;
        Member {
            weight: f(weight),
            grad: f(grad),
            parts: parts.map(|part| part.map(&mut f)),
            update,
        }
    }

    /// The weight, then the state.
    fn written(&self) -> impl Iterator<Item = &T> {
        [&self.weight].into_iter().chain(self.parts.iter().flatten())
    }
}

impl Member<DispatchTensor> {
    fn new<const D: usize>(
        weight: Tensor<D>,
        grad: Tensor<D>,
        state: ParameterState,
        step: &Step,
    ) -> Self {
        let update = Update::new(&weight, &grad, &state, step);
        let parts = state.into_parts(&weight.device().inner());
        Self { weight: raw(weight), grad: raw(grad), parts, update }
    }
}
