//! One in-place pass that unscales a gradient, decodes the moments, applies Adam, encodes them,
//! and writes the weight.

#[cfg(feature = "cubecl")]
mod cube;
mod host;
mod rule;

use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, Dispatch, ExtensionType, backend_extension};
use burn::tensor::{DType, Tensor};

use crate::autodiff::raw;
use crate::{DynamicMap, Quantized};
use rule::Rule;

/// The settings of one Adam update.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamStep {
    /// The learning rate.
    pub lr: f64,
    /// Decay rates of the first and second moment.
    pub betas: [f64; 2],
    /// Added to the root of the bias-corrected second moment.
    pub epsilon: f64,
    /// Decoupled: the weight shrinks by lr · weight_decay before the update.
    pub weight_decay: f64,
    /// Which update this is, counted from 1.
    pub count: u64,
    /// Multiplies the gradient, to undo a loss scale and to clip.
    pub gradient_factor: f64,
}

/// Adam's running means of the gradient and of its square, flat.
#[derive(Clone, Debug)]
#[allow(
    clippy::large_enum_variant,
    reason = "one per parameter tensor, and the larger is the usual"
)]
pub enum AdamMoments {
    /// FP32 values.
    Float {
        /// The mean of the gradient.
        first: Tensor<1>,
        /// The mean of its square.
        second: Tensor<1>,
    },
    /// 8-bit codes. An update uses the new moments before they are rounded to codes.
    Blockwise {
        /// The mean of the gradient, on the signed map.
        first: Quantized,
        /// The mean of its square, on the unsigned map.
        second: Quantized,
    },
}

#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "cubecl"))]
enum Weights<B: Backend> {
    /// The weight is all there is.
    Alone { weight: FloatTensor<B> },
    /// The update goes to the FP32 master, and the weight is its rounded copy.
    Mastered { weight: FloatTensor<B>, master: FloatTensor<B> },
}

#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "cubecl"))]
enum Moments<B: Backend> {
    Float {
        first: FloatTensor<B>,
        second: FloatTensor<B>,
    },
    Blockwise {
        first_codes: IntTensor<B>,
        first_scales: FloatTensor<B>,
        second_codes: IntTensor<B>,
        second_scales: FloatTensor<B>,
    },
}

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait AdamKernels: Backend {
    #[fusion(meta = |weights, moments, _, _| (weights.clone(), moments.clone()))]
    fn adam_update(
        #[extension_type] weights: Weights<Self>,
        #[extension_type] moments: Moments<Self>,
        grad: FloatTensor<Self>,
        rule: Rule,
    ) -> (Weights<Self>, Moments<Self>);
}

/// Applies one Adam update in place, and returns the weight, master and moments.
///
/// With a flat FP32 `master`, the update goes to that, and `weight` receives it rounded. The
/// gradient may be of any float type. Non-finite gradients spread: check for them first.
///
/// # Panics
/// If the tensors differ in size, or the state is not of the types and maps described.
pub fn adam_step<const D: usize>(
    weight: Tensor<D>,
    master: Option<Tensor<1>>,
    moments: AdamMoments,
    grad: Tensor<D>,
    step: AdamStep,
) -> (Tensor<D>, Option<Tensor<1>>, AdamMoments) {
    assert_eq!(weight.shape(), grad.shape(), "a gradient has its weight's shape");
    assert!(step.count > 0, "updates are counted from 1");
    let len = weight.shape().num_elements();
    let float = |state: Tensor<1>| {
        assert_eq!(
            (state.dims(), state.dtype()),
            ([len], DType::F32),
            "state does not fit its weight"
        );
        raw(state)
    };
    let blockwise = |state: Quantized, map| {
        assert_eq!((state.checked_len(), state.map), (len, map), "state does not fit its weight");
        (raw(state.codes), raw(state.scales))
    };
    let weights = match master {
        None => Weights::Alone { weight: raw(weight) },
        Some(master) => Weights::Mastered { weight: raw(weight), master: float(master) },
    };
    let moments = match moments {
        AdamMoments::Float { first, second } => {
            Moments::Float { first: float(first), second: float(second) }
        }
        AdamMoments::Blockwise { first, second } => {
            let (first_codes, first_scales) = blockwise(first, DynamicMap::Signed);
            let (second_codes, second_scales) = blockwise(second, DynamicMap::Unsigned);
            Moments::Blockwise { first_codes, first_scales, second_codes, second_scales }
        }
    };

    let (weights, moments) = Dispatch::adam_update(weights, moments, raw(grad), step.into());

    let (weight, master) = match weights {
        Weights::Alone { weight } => (weight, None),
        Weights::Mastered { weight, master } => (weight, Some(Tensor::from_dispatch(master))),
    };
    let quantized = |codes, scales, map| Quantized {
        codes: Tensor::from_dispatch(codes),
        scales: Tensor::from_dispatch(scales),
        map,
    };
    let moments = match moments {
        Moments::Float { first, second } => AdamMoments::Float {
            first: Tensor::from_dispatch(first),
            second: Tensor::from_dispatch(second),
        },
        Moments::Blockwise { first_codes, first_scales, second_codes, second_scales } => {
            AdamMoments::Blockwise {
                first: quantized(first_codes, first_scales, DynamicMap::Signed),
                second: quantized(second_codes, second_scales, DynamicMap::Unsigned),
            }
        }
    };
    (Tensor::from_dispatch(weight), master, moments)
}

impl<B: Backend> Weights<B> {
    fn map(self, f: impl Fn(FloatTensor<B>) -> FloatTensor<B>) -> Self {
        match self {
            Self::Alone { weight } => Self::Alone { weight: f(weight) },
            Self::Mastered { weight, master } => {
                Self::Mastered { weight: f(weight), master: f(master) }
            }
        }
    }
}

impl<T, B: Backend<FloatTensorPrimitive = T, IntTensorPrimitive = T>> Moments<B> {
    fn map(self, f: impl Fn(T) -> T) -> Self {
        match self {
            Self::Float { first, second } => Self::Float { first: f(first), second: f(second) },
            Self::Blockwise { first_codes, first_scales, second_codes, second_scales } => {
                Self::Blockwise {
                    first_codes: f(first_codes),
                    first_scales: f(first_scales),
                    second_codes: f(second_codes),
                    second_scales: f(second_scales),
                }
            }
        }
    }
}
