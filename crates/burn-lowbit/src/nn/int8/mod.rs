//! Linear layers that multiply in INT8: for training, and over frozen weights.

mod frozen;
mod gauge;

use std::sync::Arc;

use burn::config::Config;
use burn::module::{Module, Param, ParamGroup, ParamId};
use burn::nn::Linear;
use burn::tensor::Tensor;
use lowbit_kernels::{Addends, Arithmetic, LinearProduct, Operand, linear, mixed_linear};

use super::rows::over_rows;
pub(crate) use frozen::CONTAINER as FROZEN_CONTAINER;
pub use frozen::{FrozenLinear, FrozenWeight, OUTLIER_THRESHOLD};
use gauge::Gauge;

/// Which products of which layers are taken in INT8. The others have the module's precision.
///
/// Both operands are quantised afresh for each product, with a scale for each row or column that
/// is summed over. Weights, gradients and what is saved stay as they are.
///
/// ```
/// use burn::nn::LinearConfig;
/// use burn::tensor::{DType, Device, Tensor};
/// use burn_lowbit::*;
///
/// let device = Device::flex().autodiff();
/// let int8 = Int8Config::new().with_weight_gradient(false).init();
/// let layer = int8.linear("hidden", LinearConfig::new(64, 64).init(&device));
/// let (layer, mut optimizer) = LowbitConfig::new(AdamWConfig::new())
///     .with_precision(Precision::Fp16)
///     .with_loss_scale(Some(LossScalerConfig::fixed(1024.0)))
///     .with_monitor(Some(MonitorConfig::new()))
///     .with_watched_int8(Some(int8))
///     .init(layer)?;
///
/// let mut gradients = optimizer.begin_step(1);
/// let output = layer.forward(Tensor::<3>::ones([2, 8, 64], (&device, DType::F16)));
/// gradients.backward(&layer, output.cast(DType::F32).square().mean());
/// let (_, report) = optimizer.step(1e-3, layer, gradients)?;
/// assert!(report.reading.unwrap().tensors[0].int8_output_error.unwrap() < 0.02);
/// # Ok::<(), Error>(())
/// ```
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct Int8Config {
    /// The forward product.
    #[config(default = true)]
    pub output: bool,
    /// The gradient that flows on to earlier layers.
    #[config(default = true)]
    pub input_gradient: bool,
    /// The weight's gradient. Without it, this is the recipe of Wortsman et al.'s SwitchBack.
    #[config(default = true)]
    pub weight_gradient: bool,
    /// Layers to leave out, by their weight's path or id.
    pub skip: Option<ParamGroup>,
}

impl Int8Config {
    /// What a model's INT8 layers share.
    pub fn init(&self) -> Int8 {
        Int8 { config: Arc::new(self.clone()), gauge: Gauge::default() }
    }

    fn arithmetic(&self, product: LinearProduct) -> Arithmetic {
        let is_int8 = match product {
            LinearProduct::Output => self.output,
            LinearProduct::InputGradient => self.input_gradient,
            LinearProduct::WeightGradient => self.weight_gradient,
        };
        if is_int8 { Arithmetic::Int8 } else { Arithmetic::Float }
    }
}

/// Makes INT8 layers, and carries their errors to the
/// [monitor](crate::LowbitConfig::watched_int8). Clones are handles to the same one.
#[derive(Clone, Debug)]
pub struct Int8 {
    config: Arc<Int8Config>,
    pub(crate) gauge: Gauge,
}

impl Int8 {
    /// `layer`, which stands at `path` in its model, with INT8 products unless it is skipped.
    pub fn linear(&self, path: &str, Linear { weight, bias }: Linear) -> Int8Linear {
        Int8Linear { int8: self.for_layer(path, weight.id), weight, bias }
    }

    /// For a layer of your own: this, unless the layer at `path` with that `weight` is skipped.
    pub fn for_layer(&self, path: &str, weight: ParamId) -> Option<Self> {
        let path = format!("{path}.weight");
        let is_skipped = self.config.skip.iter().any(|skip| skip.matches(&weight, Some(&path)));
        (!is_skipped).then(|| self.clone())
    }

    /// x · weightᵀ + an optional bias or other [`Addends`], for `x` of `[rows, d_input]` and `weight` of `[d_output, d_input]`, all
    /// of one type. The monitor reports under `id`.
    ///
    /// An infinity or NaN in an operand makes its results non-finite, so overflow is still found.
    pub fn forward(
        &self,
        id: ParamId,
        x: Tensor<2>,
        weight: impl Into<Operand>,
        addends: impl Into<Addends>,
    ) -> Tensor<2> {
        let Self { config, gauge } = self.clone();
        mixed_linear(x, weight, addends, move |product, lhs, rhs| {
            let arithmetic = config.arithmetic(product);
            if arithmetic == Arithmetic::Int8 {
                gauge.measure(id, product, lhs, rhs);
            }
            arithmetic
        })
    }
}

/// Burn's `Linear` with INT8 products; made by [`Int8::linear`]. The two load each other's records.
#[derive(Module, Debug)]
pub struct Int8Linear {
    /// `[d_input, d_output]`.
    pub weight: Param<Tensor<2>>,
    /// `[d_output]`.
    pub bias: Option<Param<Tensor<1>>>,
    #[module(skip)]
    int8: Option<Int8>,
}

impl Int8Linear {
    /// Maps `[.., d_input]` to `[.., d_output]`.
    ///
    /// # Panics
    /// If `input` has another width or type than the weight.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let (weight, bias) = (self.weight.val().transpose(), self.bias.as_ref().map(Param::val));
        over_rows(input, |x| match &self.int8 {
            Some(int8) => int8.forward(self.weight.id, x, weight, bias),
            None => linear(x, weight, bias),
        })
    }
}
