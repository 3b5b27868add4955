//! Weights that stay in 8 bits, for inference and under a LoRA adapter.

use burn::module::{Module, Param, ParamId};
use burn::nn::Linear;
use burn::tensor::{DType, Int, Tensor};
use lowbit_kernels::{Int8Matrix, frozen_linear};

use crate::Error;
use crate::nn::lora::{Lora, LoraConfig};
use crate::nn::rows::over_rows;

/// How Burn names the struct whose scales must stay FP32.
pub(crate) const CONTAINER: &str = "Struct:FrozenWeight";

/// The magnitude from which LLM.int8() takes an activation for an outlier.
pub const OUTLIER_THRESHOLD: f64 = 6.0;

/// A `[d_output, d_input]` weight in INT8 with a scale for each row, as in Dettmers et al.'s
/// LLM.int8(). No optimizer trains or converts it.
#[derive(Module, Debug)]
pub struct FrozenWeight {
    words: Param<Tensor<2, Int>>,
    scales: Param<Tensor<1>>,
    d_input: usize,
    #[module(skip)]
    outlier_threshold: Option<f64>,
}

impl FrozenWeight {
    /// Values of an input whose magnitude reaches `outlier_threshold` are multiplied as
    /// floats. A row's result does not depend on the others in its batch.
    pub fn new(matrix: Int8Matrix, outlier_threshold: Option<f64>) -> Self {
        Self {
            words: Param::initialized(ParamId::new(), matrix.words()),
            scales: Param::initialized(ParamId::new(), matrix.scales()).set_require_grad(false),
            d_input: matrix.dims()[1],
            outlier_threshold,
        }
    }

    /// The codes and scales, without a copy.
    pub fn matrix(&self) -> Int8Matrix {
        Int8Matrix::from_words(self.words.val(), self.scales.val(), self.d_input)
    }

    /// x · weightᵀ + bias, for `x` of `[rows, d_input]` in any float type.
    ///
    /// # Panics
    /// If `x` is empty, has another width, or is wider than 131,008.
    pub fn forward(&self, x: Tensor<2>, bias: Option<Tensor<1>>) -> Tensor<2> {
        frozen_linear(x, &self.matrix(), bias, self.outlier_threshold.map(|value| value as f32))
    }
}

/// Burn's `Linear` in half the bytes of FP16, with an optional adapter to train.
///
/// ```
/// use burn::nn::LinearConfig;
/// use burn::tensor::{Device, Tensor};
/// use burn_lowbit::*;
///
/// let device = Device::flex().autodiff();
/// let trained = LinearConfig::new(64, 32).init(&device);
/// let layer = FrozenLinear::new(trained, Some(OUTLIER_THRESHOLD)).with_lora(&LoraConfig::new(4))?;
/// let (layer, mut optimizer) = LowbitConfig::new(AdamWConfig::new()).init(layer)?;
/// assert_eq!(optimizer.footprint().parameters, 4 * (64 + 32));
///
/// let mut gradients = optimizer.begin_step(1);
/// gradients.backward(&layer, layer.forward(Tensor::<2>::ones([8, 64], &device)).square().mean());
/// let (layer, _) = optimizer.step(1e-3, layer, gradients)?;
/// assert_eq!(layer.merged().weight.dims(), [64, 32]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Module, Debug)]
pub struct FrozenLinear {
    /// The codes and their scales.
    pub weight: FrozenWeight,
    /// Frozen too, and not quantised.
    pub bias: Option<Param<Tensor<1>>>,
    /// What is trained.
    pub lora: Option<Lora>,
}

impl FrozenLinear {
    /// Quantises `layer`; see [`FrozenWeight::new`].
    pub fn new(Linear { weight, bias }: Linear, outlier_threshold: Option<f64>) -> Self {
        let matrix = Int8Matrix::quantize(weight.into_value().transpose());
        let bias = bias.map(|bias| bias.set_require_grad(false));
        Self { weight: FrozenWeight::new(matrix, outlier_threshold), bias, lora: None }
    }

    /// Adds a new FP32 adapter, under autodiff, which changes no result until it is trained.
    ///
    /// # Errors
    /// If a setting is out of range.
    pub fn with_lora(self, config: &LoraConfig) -> Result<Self, Error> {
        let matrix = self.weight.matrix();
        let ([d_output, d_input], device) = (matrix.dims(), matrix.scales().device().autodiff());
        Ok(Self { lora: Some(config.init(d_input, d_output, &device)?), ..self })
    }

    /// Maps `[.., d_input]` to `[.., d_output]`, without building the dense weight.
    ///
    /// # Panics
    /// As [`FrozenWeight::forward`] does, or if `input` has another type than the adapter.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        over_rows(input, |x| {
            let base = |x| self.weight.forward(x, self.bias.as_ref().map(Param::val));
            match &self.lora {
                Some(lora) => lora.forward(x, base),
                None => base(x),
            }
        })
    }

    /// A dense FP32 layer with the adapter added in, outside autodiff.
    pub fn merged(&self) -> Linear {
        let weight = self.weight.matrix().dequantize(DType::F32);
        let weight = self.lora.iter().fold(weight, |weight, lora| lora.merged_into(weight));
        let bias = self.bias.as_ref().map(|bias| bias.val().inner().cast(DType::F32));
        Linear {
            weight: Param::from_tensor(weight.transpose()),
            bias: bias.map(Param::from_tensor),
        }
    }
}
