//! One transformer block.

use burn::module::Module;
use burn::tensor::Tensor;
use burn_lowbit::nn::{
    Activation, Attention, KeyValueCache, Linear, Norm, Residual, activate, add, gate,
};

use crate::context::{Context, Site};

#[derive(Module, Debug)]
pub(crate) struct Mlp {
    pub dense_h_to_4h: Linear,
    pub dense_4h_to_h: Linear,
    #[module(skip)]
    pub activation: Activation,
    pub gated: bool,
}

impl Mlp {
    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let nonlinearity = if self.gated { gate } else { activate };
        self.dense_4h_to_h.forward(nonlinearity(self.dense_h_to_4h.forward(x), self.activation))
    }
}

#[derive(Module, Debug)]
pub(crate) struct Block {
    pub input_layernorm: Norm,
    pub attention: Attention,
    pub attention_output_norm: Option<Norm>,
    /// Absent when the MLP shares the attention's norm.
    pub post_attention_layernorm: Option<Norm>,
    pub mlp: Mlp,
    pub mlp_output_norm: Option<Norm>,
    #[module(skip)]
    pub residual: Residual,
    /// Whether attention and the MLP both read the block's input.
    pub is_parallel: bool,
    pub has_window: bool,
    pub dropout: f64,
    pub number: usize,
}

impl Block {
    /// With a `cache`, `x` continues the sequence that it holds.
    pub fn forward(
        &self,
        x: Tensor<2>,
        context: Context,
        cache: Option<&mut KeyValueCache>,
    ) -> Tensor<2> {
        let sequences = context.sequences(self.has_window);
        let end_branch = |x, norm: &Option<Norm>, site| {
            let x = norm.iter().fold(x, |x, norm| norm.forward(x));
            context.dropout(x, self.dropout, self.number, site)
        };
        let attend = |x| {
            let noise = context.key(self.number, Site::AttentionWeights);
            let mixed = match cache {
                Some(cache) => self.attention.decode(x, sequences, cache),
                None => self.attention.forward(x, sequences, noise),
            };
            context.shown(
                "attention",
                end_branch(mixed, &self.attention_output_norm, Site::AttentionOutput),
            )
        };
        let mlp = |x| {
            context.shown(
                "mlp",
                end_branch(self.mlp.forward(x), &self.mlp_output_norm, Site::MlpOutput),
            )
        };
        let first_norm = |x| context.shown("input_layernorm", self.input_layernorm.forward(x));
        let Some(second_norm) = &self.post_attention_layernorm else {
            return self.residual.forward(x, |x| {
                let x = first_norm(x);
                add(attend(x.clone()), mlp(x))
            });
        };
        let attend = |x| attend(first_norm(x));
        let mlp = |x| mlp(context.shown("post_attention_layernorm", second_norm.forward(x)));
        match self.is_parallel {
            true => self.residual.forward_both(x, attend, mlp),
            false => self.residual.forward(self.residual.forward(x, attend), mlp),
        }
    }
}
