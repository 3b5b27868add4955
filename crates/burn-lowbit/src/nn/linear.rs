//! A linear layer: in floats, with INT8 products, or frozen in INT8, and with an optional adapter.

use burn::config::Config;
use burn::module::{Module, Param};
use burn::nn::Initializer;
use burn::tensor::{Device, Tensor};
use lowbit_kernels::{Int8Matrix, linear};

use super::rows::over_rows;
use super::{FrozenWeight, Int8, Lora, SplitLora};
use crate::parallel::TensorGroup;

/// The shape of a [`Linear`].
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct LinearConfig {
    /// The width of its input.
    pub d_input: usize,
    /// The width of its output.
    pub d_output: usize,
    /// Whether it has a bias, which starts at zero.
    #[config(default = true)]
    pub bias: bool,
    /// Draws the weight. The default is GPT-2's.
    #[config(default = "Initializer::Normal { mean: 0.0, std: 0.02 }")]
    pub initializer: Initializer,
}

impl LinearConfig {
    /// A freshly initialised layer.
    pub fn init(&self, device: &Device) -> Linear {
        let Self { d_input, d_output, bias, ref initializer } = *self;
        Linear::new(
            initializer.init_with([d_output, d_input], Some(d_input), Some(d_output), device),
            bias.then(|| Initializer::Zeros.init([d_output], device)),
        )
    }
}

/// x · weightᵀ + bias, summed in FP32. The weight is `[d_output, d_input]`, as in PyTorch; Burn's own
/// `Linear` holds its transpose.
#[derive(Module, Debug)]
pub struct Linear {
    /// There is either this or `frozen`.
    weight: Option<Param<Tensor<2>>>,
    bias: Option<Param<Tensor<1>>>,
    frozen: Option<FrozenWeight>,
    /// Its output is added to the layer's.
    pub lora: Option<Lora>,
    /// The same, for adapters over parts of the layer.
    pub split_lora: Option<SplitLora>,
    #[module(skip)]
    int8: Option<Int8>,
    #[module(skip)]
    group: TensorGroup,
}

impl Linear {
    /// From its parameters.
    pub fn new(weight: Param<Tensor<2>>, bias: Option<Param<Tensor<1>>>) -> Self {
        let (frozen, lora, split_lora, int8, group) = Default::default();
        Self { weight: Some(weight), bias, frozen, lora, split_lora, int8, group }
    }

    /// From a weight that is INT8 already.
    pub fn from_frozen(weight: FrozenWeight, bias: Option<Param<Tensor<1>>>) -> Self {
        let (lora, split_lora, int8, group) = Default::default();
        Self { weight: None, bias, frozen: Some(weight), lora, split_lora, int8, group }
    }

    /// Stores its weight in INT8, and trains neither that nor the bias; see [`FrozenWeight::new`].
    #[must_use]
    pub fn frozen(mut self, outlier_threshold: Option<f64>) -> Self {
        if let Some(weight) = self.weight.take() {
            let matrix = Int8Matrix::quantize(weight.into_value());
            self.frozen = Some(FrozenWeight::new(matrix, outlier_threshold));
        }
        Self { bias: self.bias.map(|bias| bias.set_require_grad(false)), ..self }
    }

    /// Takes its products as `int8` says of the layer at `path`.
    #[must_use]
    pub fn with_int8(self, int8: &Int8, path: &str) -> Self {
        Self { int8: self.weight.as_ref().and_then(|it| int8.for_layer(path, it.id)), ..self }
    }

    /// For a layer of whose inputs each rank of `group` has a shard. Its output is then one term of a
    /// sum, which a [`Residual`](super::Residual) takes.
    #[must_use]
    pub fn row_parallel(self, group: &TensorGroup) -> Self {
        Self { group: group.clone(), ..self }
    }

    /// Its codes and scales, if it is frozen.
    pub fn int8_weight(&self) -> Option<Int8Matrix> {
        self.frozen.as_ref().map(FrozenWeight::matrix)
    }

    /// Maps `[.., d_input]` to `[.., d_output]`.
    ///
    /// # Panics
    /// If `input` has another width or type than the weight.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        over_rows(input, |x| self.apply(x, |bias| self.group.once(bias)))
    }

    pub(super) fn apply(
        &self,
        x: Tensor<2>,
        map_bias: impl FnOnce(Tensor<1>) -> Tensor<1>,
    ) -> Tensor<2> {
        let bias = self.bias.as_ref().map(Param::val).map(map_bias);
        let base = |x| match (&self.weight, &self.int8) {
            (Some(weight), None) => linear(x, weight.val(), bias),
            (Some(weight), Some(int8)) => int8.forward(weight.id, x, weight.val(), bias),
            (None, _) => self.frozen.as_ref().expect("a layer has a weight").forward(x, bias),
        };
        let adapted = |x| match &self.lora {
            Some(lora) => lora.forward(x, base),
            None => base(x),
        };
        match &self.split_lora {
            Some(lora) => lora.forward(x, adapted),
            None => adapted(x),
        }
    }
}
