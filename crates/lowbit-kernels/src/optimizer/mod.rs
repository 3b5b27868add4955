//! One in-place pass that unscales a gradient, decodes the moments and the weight, applies an
//! update rule, and encodes them again.

mod codec;
#[cfg(feature = "cubecl")]
mod cube;
mod gate;
mod host;
mod layout;
mod portable;
mod rule;
mod sample;
#[cfg(feature = "cubecl")]
mod shared;
mod state;
mod vectors;

use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, Dispatch, ExtensionType, backend_extension};
use burn::tensor::Tensor;

use crate::RandomKey;
use crate::autodiff::raw;
use gate::Factor;
pub use gate::Gate;
use layout::Part;
pub use layout::{BLOCK_SIZES, Grain, Layout, StateFormat, WeightFormat};
use rule::{Factors, Formula};
pub use rule::{Moments, Rule};
pub use sample::{Fp16Range, Rounding, Sample, Sampler};
pub use state::{ParameterState, StateTensor};
pub use vectors::{VectorUpdate, optimizer_steps};

/// The settings of one update.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    /// How the gradient becomes an update.
    pub rule: Rule,
    /// The learning rate.
    pub lr: f64,
    /// Decoupled: the weight shrinks by `lr * weight_decay` before the update.
    pub weight_decay: f64,
    /// Coupled: `l2 * weight` is added to the gradient.
    pub l2: f64,
    /// Multiplies the gradient first, to undo a loss scale and to clip.
    pub gradient_factor: f64,
    /// Which update of this parameter it is, counted from 1.
    pub count: u64,
    /// Keys stochastic rounding. Use one key for all the updates of a parameter.
    pub key: RandomKey,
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
        let phase = codec::dither::phase(step.key, step.count);
        Self { layout, formula: step.rule.formula(), factors: step.into(), phase }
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

/// Applies one update in place, and returns the weight and its state. State that is on another
/// device moves to the weight's.
///
/// The update uses the new moments before they are rounded to codes. The gradient may be of any
/// float type. A non-finite one spreads: check for that first.
///
/// # Panics
/// If the weight, the gradient and the rule do not fit the state's layout.
pub fn optimizer_step<const D: usize>(
    weight: Tensor<D>,
    grad: Tensor<D>,
    state: ParameterState,
    step: &Step,
) -> (Tensor<D>, ParameterState) {
    Gate::default().step(weight, grad, state, step)
}

impl Gate {
    /// [`optimizer_step`] through this gate, which must be on the weight's device.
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
