//! One in-place pass that unscales a gradient, decodes the moments and the weight, applies an
//! update rule, and encodes them again.

mod codec;
#[cfg(feature = "cubecl")]
mod cube;
mod formats;
mod gate;
mod host;
mod layout;
mod sample;
#[cfg(feature = "cubecl")]
mod shared;
mod state;

use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, Dispatch, ExtensionType, backend_extension};
use burn::tensor::Tensor;
use lowbit_spec::rules::{Factors, Formula, RuleConfig};

use crate::RandomKey;
use crate::autodiff::raw;
use gate::Factor;
pub use gate::Gate;
use layout::Part;
pub use layout::{Grain, Layout};
pub use sample::{Fp16Range, Rounding, Sample, Sampler};
pub use state::{ParameterState, StateTensor};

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

/// What a weight format keeps beside the weight.
#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "cubecl"))]
enum Remainder<B: Backend> {
    None,
    Master { master: FloatTensor<B> },
    Corrections { corrections: IntTensor<B> },
}

#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "cubecl"))]
enum Stored<B: Backend> {
    None,
    Float { moments: FloatTensor<B> },
    Coded { codes: IntTensor<B>, scales: FloatTensor<B> },
}

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait OptimizerKernels: Backend {
    #[fusion(meta = |weight, remainder, moments, _, _, _| {
        (weight.clone(), remainder.clone(), moments.clone())
    })]
    fn update_parameter(
        weight: FloatTensor<Self>,
        #[extension_type] remainder: Remainder<Self>,
        #[extension_type] moments: Stored<Self>,
        grad: FloatTensor<Self>,
        #[extension_type] gate: Factor<Self>,
        update: Update,
    ) -> (FloatTensor<Self>, Remainder<Self>, Stored<Self>);
}

impl Gate {
    /// [`step`](Self::step) for each, with the results in their order.
    #[cfg(not(feature = "cubecl"))]
    pub fn steps(&self, updates: Vec<VectorUpdate>) -> Vec<(Tensor<1>, ParameterState)> {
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
        let update = Update::new(&weight, &grad, &state, step);
        let mut state = state.into_device(weight.device().inner());
        let (remainder, moments) = arguments::<Dispatch, _>(Part::ALL.map(|part| state.take(part)));

        let (weight, remainder, moments) = Dispatch::update_parameter(
            raw(weight),
            remainder,
            moments,
            raw(grad),
            self.argument(),
            update,
        );

        match remainder {
            Remainder::None => {}
            Remainder::Master { master } => state.put(Part::Master, master),
            Remainder::Corrections { corrections } => state.put(Part::Corrections, corrections),
        }
        match moments {
            Stored::None => {}
            Stored::Float { moments } => state.put(Part::Moments, moments),
            Stored::Coded { codes, scales } => {
                state.put(Part::Codes, codes);
                state.put(Part::Scales, scales);
            }
        }
        (Tensor::from_dispatch(weight), state)
    }
}

/// The tensors of each [`Part`] that there is, as a kernel takes them.
fn arguments<B: Backend<FloatTensorPrimitive = T, IntTensorPrimitive = T>, T>(
    [master, corrections, moments, codes, scales]: [Option<T>; Part::ALL.len()],
) -> (Remainder<B>, Stored<B>) {
    let remainder = match (master, corrections) {
        (Some(master), _) => Remainder::Master { master },
        (_, Some(corrections)) => Remainder::Corrections { corrections },
        _ => Remainder::None,
    };
    let moments = match (moments, codes.zip(scales)) {
        (Some(moments), _) => Stored::Float { moments },
        (_, Some((codes, scales))) => Stored::Coded { codes, scales },
        _ => Stored::None,
    };
    (remainder, moments)
}

impl<T, B: Backend<FloatTensorPrimitive = T, IntTensorPrimitive = T>> Remainder<B> {
    fn map(self, f: impl Fn(T) -> T) -> Self {
        match self {
            Self::None => Self::None,
            Self::Master { master } => Self::Master { master: f(master) },
            Self::Corrections { corrections } => Self::Corrections { corrections: f(corrections) },
        }
    }
}

impl<T, B: Backend<FloatTensorPrimitive = T, IntTensorPrimitive = T>> Stored<B> {
    fn map(self, f: impl Fn(T) -> T) -> Self {
        match self {
            Self::None => Self::None,
            Self::Float { moments } => Self::Float { moments: f(moments) },
            Self::Coded { codes, scales } => Self::Coded { codes: f(codes), scales: f(scales) },
        }
    }
}
