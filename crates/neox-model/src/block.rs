//! One transformer block.

use burn::module::Module;
use burn::tensor::Tensor;
use lowbit_kernels::{
    AttentionTiles, Dropout, Gelu, RandomKey, RotaryTable, add, causal_attention, dropout, gelu,
    residual, rotary,
};
use neox_config::{Activation, Model};

use crate::init::Initializer;
use crate::layers::{LayerNorm, Linear};

/// What a block needs to know of the pass that it is part of.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub config: &'a Model,
    pub rotary: Option<&'a RotaryTable>,
    pub positions: usize,
    /// `None` turns dropout off.
    pub noise: Option<RandomKey>,
}

/// The places that dropout acts on. Each has a random stream of its own.
#[derive(Clone, Copy)]
pub(crate) enum Site {
    Embeddings,
    AttentionWeights,
    AttentionOutput,
    MlpOutput,
}

impl Context<'_> {
    pub fn dropout(&self, layer: usize, site: Site) -> Dropout {
        let probability = match site {
            Site::AttentionWeights => self.config.attention_dropout,
            Site::Embeddings | Site::AttentionOutput | Site::MlpOutput => {
                self.config.hidden_dropout
            }
        };
        self.noise.map_or(Dropout::NONE, |key| {
            Dropout::new(probability, key.child(layer as u64).child(site as u64))
        })
    }
}

#[derive(Module, Debug)]
struct Attention {
    query_key_value: Linear,
    dense: Linear,
}

impl Attention {
    fn forward(&self, x: Tensor<2>, layer: usize, context: Context) -> Tensor<2> {
        let ([tokens, hidden], heads) = (x.dims(), context.config.heads);
        let by_head = [tokens / context.positions, context.positions, heads, 3 * hidden / heads];
        let mut qkv = self.query_key_value.forward(x).reshape(by_head);
        if let Some(table) = context.rotary {
            qkv = rotary(qkv, table);
        }
        let mixed = causal_attention(
            qkv,
            context.dropout(layer, Site::AttentionWeights),
            AttentionTiles::default(),
        );
        dropout(
            self.dense.forward(mixed.reshape([tokens, hidden])),
            context.dropout(layer, Site::AttentionOutput),
        )
    }
}

#[derive(Module, Debug)]
struct Mlp {
    dense_h_to_4h: Linear,
    dense_4h_to_h: Linear,
}

impl Mlp {
    fn forward(&self, x: Tensor<2>, layer: usize, context: Context) -> Tensor<2> {
        let form = match context.config.activation {
            Activation::Gelu => Gelu::Erf,
            Activation::GeluTanh => Gelu::Tanh,
            other => unreachable!("the key table refuses {other:?}"),
        };
        let inner = gelu(self.dense_h_to_4h.forward(x), form);
        dropout(self.dense_4h_to_h.forward(inner), context.dropout(layer, Site::MlpOutput))
    }
}

#[derive(Module, Debug)]
pub(crate) struct Block {
    input_layernorm: LayerNorm,
    attention: Attention,
    post_attention_layernorm: LayerNorm,
    mlp: Mlp,
    layer: usize,
}

impl Block {
    pub fn new(layer: usize, config: &Model, initializer: &mut Initializer) -> Self {
        let &Model { hidden, intermediate, init, output_init, norm_epsilon, .. } = config;
        Self {
            input_layernorm: LayerNorm::new(hidden, norm_epsilon, initializer),
            attention: Attention {
                query_key_value: Linear::new(hidden, 3 * hidden, init, initializer),
                dense: Linear::new(hidden, hidden, output_init, initializer),
            },
            post_attention_layernorm: LayerNorm::new(hidden, norm_epsilon, initializer),
            mlp: Mlp {
                dense_h_to_4h: Linear::new(hidden, intermediate, init, initializer),
                dense_4h_to_h: Linear::new(intermediate, hidden, output_init, initializer),
            },
            layer,
        }
    }

    pub fn forward(&self, x: Tensor<2>, context: Context) -> Tensor<2> {
        let attend =
            |x| self.attention.forward(self.input_layernorm.forward(x), self.layer, context);
        let mlp =
            |x| self.mlp.forward(self.post_attention_layernorm.forward(x), self.layer, context);
        if context.config.parallel_residual {
            add(residual(x.clone(), attend), mlp(x))
        } else {
            residual(residual(x, attend), mlp)
        }
    }
}
