//! One transformer block.

use burn::module::Module;
use burn::tensor::Tensor;
use lowbit_kernels::{Activation, KeyValueCache, activate, add, dropout, gate, residual};
use neox_config::{LINEAR_LAYERS, Model};

use crate::attention::Attention;
use crate::context::{Context, Site};
use crate::init::Initializer;
use crate::layers::Norm;
use crate::linear::Linear;

#[derive(Module, Debug)]
struct Mlp {
    dense_h_to_4h: Linear,
    dense_4h_to_h: Linear,
}

impl Mlp {
    fn new(config: &Model, initializer: &mut Initializer) -> Self {
        let &Model { hidden, intermediate, mlp_bias: bias, init, output_init, .. } = config;
        let widened = config.first_mlp_width();
        Self {
            dense_h_to_4h: Linear::new([hidden, widened], bias, init, initializer),
            dense_4h_to_h: Linear::new([intermediate, hidden], bias, output_init, initializer),
        }
    }

    fn forward(&self, x: Tensor<2>, layer: usize, context: Context) -> Tensor<2> {
        let function = match context.config.activation {
            neox_config::Activation::Gelu => Activation::Gelu,
            neox_config::Activation::GeluTanh => Activation::GeluTanh,
            neox_config::Activation::Relu => Activation::Relu,
            neox_config::Activation::Softsign => Activation::Softsign,
            neox_config::Activation::Silu => Activation::Silu,
            neox_config::Activation::Mish => Activation::Mish,
            neox_config::Activation::Sigmoid => Activation::Sigmoid,
            neox_config::Activation::Identity => Activation::Identity,
        };
        let widened = self.dense_h_to_4h.forward(x);
        let inner = if context.config.gated {
            gate(widened, function)
        } else {
            activate(widened, function)
        };
        let output = self.dense_4h_to_h.forward_part(inner, context.parts);
        dropout(output, context.dropout(layer, Site::MlpOutput))
    }
}

#[derive(Module, Debug)]
pub(crate) struct Block {
    input_layernorm: Norm,
    attention: Attention,
    /// Absent when the MLP shares the attention's norm.
    post_attention_layernorm: Option<Norm>,
    mlp: Mlp,
    layer: usize,
}

fn paths(layer: usize) -> impl Iterator<Item = String> {
    LINEAR_LAYERS.into_iter().map(move |name| format!("layers.{layer}.{name}"))
}

impl Block {
    pub fn new(layer: usize, config: &Model, initializer: &mut Initializer) -> Self {
        let norm = || Norm::new(config.norm, config.hidden, config.norm_epsilon, initializer);
        Self {
            input_layernorm: norm(),
            post_attention_layernorm: (!config.shared_norm).then(norm),
            attention: Attention::new(config, initializer),
            mlp: Mlp::new(config, initializer),
            layer,
        }
    }

    /// Each linear layer with its path in the model.
    pub fn linears(&self) -> impl Iterator<Item = (String, &Linear)> {
        let Self { attention, mlp, layer, .. } = self;
        let (attention, mlp) = (
            [&attention.query_key_value, &attention.dense],
            [&mlp.dense_h_to_4h, &mlp.dense_4h_to_h],
        );
        paths(*layer).zip(attention.into_iter().chain(mlp))
    }

    pub fn linears_mut(&mut self) -> impl Iterator<Item = (String, &mut Linear)> {
        let Self { attention, mlp, layer, .. } = self;
        let attention = [&mut attention.query_key_value, &mut attention.dense];
        let mlp = [&mut mlp.dense_h_to_4h, &mut mlp.dense_4h_to_h];
        paths(*layer).zip(attention.into_iter().chain(mlp))
    }

    pub fn forward(
        &self,
        x: Tensor<2>,
        context: Context,
        cache: Option<&mut KeyValueCache>,
    ) -> Tensor<2> {
        let shown = |part, x| context.shown(self.layer, part, x);
        let parts = context.parts;
        let first_norm = |x| parts.enter(shown("input_layernorm", self.input_layernorm.forward(x)));
        let attend = |x| shown("attention", self.attention.forward(x, self.layer, context, cache));
        let mlp = |x| shown("mlp", self.mlp.forward(x, self.layer, context));
        let Some(second_norm) = &self.post_attention_layernorm else {
            return residual(x, |x| {
                let x = first_norm(x);
                parts.leave(add(attend(x.clone()), mlp(x)))
            });
        };
        let attend = |x| attend(first_norm(x));
        let mlp = |x| mlp(parts.enter(shown("post_attention_layernorm", second_norm.forward(x))));
        if !context.config.parallel_residual {
            let x = residual(x, |x| parts.leave(attend(x)));
            residual(x, |x| parts.leave(mlp(x)))
        } else if parts.count() > 1 {
            // One sum over the ranks serves both branches.
            residual(x, |x| parts.leave(add(attend(x.clone()), mlp(x))))
        } else {
            add(residual(x.clone(), attend), mlp(x))
        }
    }
}
