//! A linear layer: in floats, with INT8 products, or frozen in INT8 or NF4, and with an optional adapter.

use burn::config::Config;
use burn::module::{Module, Param};
use burn::nn::Initializer;
use burn::tensor::{Device, Tensor};
use lowbit_kernels::{Addends, frozen_linear, linear};

use super::rows::{as_rows, over_rows};
use super::{Int8, Lora, SplitLora, Weight};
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
    weight: Weight,
    bias: Option<Param<Tensor<1>>>,
    /// Its output is added to the layer's.
    pub lora: Option<Lora>,
    /// The same, for adapters over parts of the layer.
    pub split_lora: Option<SplitLora>,
    #[module(skip)]
    products: Products,
    /// The ranks that each have a run of its outputs, and those that each have one of its inputs.
    #[module(skip)]
    groups: [TensorGroup; 2],
}

#[derive(Clone, Debug, Default)]
enum Products {
    #[default]
    Float,
    Int8(Int8),
    /// Those of LLM.int8(), with its threshold for outliers.
    LlmInt8(Option<f32>),
}

impl Linear {
    /// From its parameters. It multiplies in floats, however its weight is stored.
    pub fn new(weight: impl Into<Weight>, bias: Option<Param<Tensor<1>>>) -> Self {
        let (lora, split_lora, products, groups) = Default::default();
        Self { weight: weight.into(), bias, lora, split_lora, products, groups }
    }

    /// Stores its weight in INT8 and multiplies as a [`FrozenWeight`](super::FrozenWeight) does. Neither
    /// that nor the bias is trained.
    #[must_use]
    pub fn frozen(self, outlier_threshold: Option<f64>) -> Self {
        Self {
            weight: self.weight.frozen_in_int8(),
            bias: self.bias.map(|bias| bias.set_require_grad(false)),
            products: Products::LlmInt8(outlier_threshold.map(|it| it as f32)),
            ..self
        }
    }

    /// Stores its weight in NF4, as in QLoRA, and multiplies in floats. Neither that nor the bias is
    /// trained.
    #[must_use]
    pub fn frozen_in_nf4(self) -> Self {
        Self {
            weight: self.weight.frozen_in_nf4(),
            bias: self.bias.map(|bias| bias.set_require_grad(false)),
            products: Products::Float,
            ..self
        }
    }

    /// Takes its products as `int8` says of the layer at `path`, unless it is [frozen](Self::frozen).
    #[must_use]
    pub fn with_int8(self, int8: &Int8, path: &str) -> Self {
        match (&self.products, int8.for_layer(path, self.weight.param().id)) {
            (Products::LlmInt8(_), _) => self,
            (_, int8) => Self { products: int8.map_or(Products::Float, Products::Int8), ..self },
        }
    }

    /// For a layer of whose inputs each rank of `group` has a shard. Its output is then one term of a
    /// sum, which [`TensorGroup::leave`] takes.
    #[must_use]
    pub fn row_parallel(self, group: &TensorGroup) -> Self {
        Self { groups: [TensorGroup::default(), group.clone()], ..self }
    }

    /// For a layer of whose outputs each rank of `group` has a shard. The norm that
    /// [feeds](super::Norm::feeding) it sums the gradients of its input.
    #[must_use]
    pub fn column_parallel(self, group: &TensorGroup) -> Self {
        Self { groups: [group.clone(), TensorGroup::default()], ..self }
    }

    /// Its matrix.
    pub fn weight(&self) -> &Weight {
        &self.weight
    }

    /// Maps `[.., d_input]` to `[.., d_output]`.
    ///
    /// # Panics
    /// If `input` has another width or type than the weight.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        over_rows(input, |x| self.apply(x, None, |bias| self.groups[1].once(bias)))
    }

    /// `stream + forward(input)`, with the sum taken by the product before it rounds.
    ///
    /// # Panics
    /// As [`forward`](Self::forward) does, or if `stream` has another shape or type than the output.
    pub fn forward_onto<const D: usize>(&self, input: Tensor<D>, stream: Tensor<D>) -> Tensor<D> {
        over_rows(input, |x| self.apply(x, Some(as_rows(stream)), |bias| self.groups[1].once(bias)))
    }

    pub(super) fn apply(
        &self,
        x: Tensor<2>,
        stream: Option<Tensor<2>>,
        map_bias: impl FnOnce(Tensor<1>) -> Tensor<1>,
    ) -> Tensor<2> {
        let bias = self.bias.as_ref().map(Param::val).map(map_bias);
        let ([outputs, inputs], id) = (&self.groups, self.weight.param().id);
        let weight = inputs.sharing(outputs.sharing(self.weight.operand(), 0), 1);
        let addends = Addends { bias, matrix: stream };
        let base = |x| match &self.products {
            Products::Float => linear(x, weight, addends),
            Products::Int8(int8) => int8.forward(id, x, weight, addends),
            &Products::LlmInt8(threshold) => frozen_linear(x, weight, addends, threshold),
        };
        let adapted = |x| match &self.lora {
            Some(lora) => lora.factors().among(&self.groups).forward(x, base),
            None => base(x),
        };
        match &self.split_lora {
            Some(lora) => lora.factors().among(&self.groups).forward(x, adapted),
            None => adapted(x),
        }
    }
}
