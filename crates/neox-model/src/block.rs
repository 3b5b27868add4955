//! One transformer block.

use burn::module::Module;
use burn::tensor::Tensor;
use burn_lowbit::nn::{Activation, Attention, KeyValueCache, Linear, Norm, activate, add, gate};
use burn_lowbit::parallel::TensorGroup;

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
    /// The input of its last layer.
    fn widen(&self, x: Tensor<2>) -> Tensor<2> {
        let nonlinearity = if self.gated { gate } else { activate };
        nonlinearity(self.dense_h_to_4h.forward(x), self.activation)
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
    /// The ranks that each give a term of the attention's output, and those of the MLP's.
    #[module(skip)]
    pub groups: [TensorGroup; 2],
    /// Whether attention and the MLP both read the block's input.
    pub is_parallel: bool,
    pub has_window: bool,
    pub dropout: f64,
    pub number: usize,
}

/// Attention or the MLP, up to its last layer.
struct Branch<'a> {
    name: &'static str,
    site: Site,
    input: Tensor<2>,
    last: &'a Linear,
    norm: Option<&'a Norm>,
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
        let noise = context.key(self.number, Site::AttentionWeights);
        let attend = |x| Branch {
            name: "attention",
            site: Site::AttentionOutput,
            input: match cache {
                Some(cache) => self.attention.mix_cached(x, sequences, cache),
                None => self.attention.mix(x, sequences, noise),
            },
            last: &self.attention.dense,
            norm: self.attention_output_norm.as_ref(),
        };
        let mlp = |x| Branch {
            name: "mlp",
            site: Site::MlpOutput,
            input: self.mlp.widen(x),
            last: &self.mlp.dense_4h_to_h,
            norm: self.mlp_output_norm.as_ref(),
        };
        let open = |norm: &Norm, name, x| {
            let (normalized, x) = norm.branch(x);
            (context.shown(name, normalized), x)
        };
        let [attention_group, group] = &self.groups;
        let (first, x) = open(&self.input_layernorm, "input_layernorm", x);
        let Some(second_norm) = &self.post_attention_layernorm else {
            return self.join(x, [attend(first.clone()), mlp(first)], group, context);
        };
        let (x, waiting) = match self.is_parallel {
            true => (x, Some(attend(first))),
            false => (self.join(x, [attend(first)], attention_group, context), None),
        };
        let (second, x) = open(second_norm, "post_attention_layernorm", x);
        self.join(x, waiting.into_iter().chain([mlp(second)]), group, context)
    }

    /// Finishes the `branches`, and adds them to the residual `stream`.
    fn join<'a>(
        &self,
        stream: Tensor<2>,
        branches: impl IntoIterator<Item = Branch<'a>>,
        group: &TensorGroup,
        context: Context,
    ) -> Tensor<2> {
        let needs_outputs =
            context.probe.is_some() || context.noise.is_some() && self.dropout > 0.0;
        let add_branch =
            |sum: Option<Tensor<2>>, Branch { name, site, input, last, norm }| match sum {
                Some(sum) if norm.is_none() && !needs_outputs => {
                    Some(last.forward_onto(input, sum))
                }
                sum => {
                    let output = norm.iter().fold(last.forward(input), |x, norm| norm.forward(x));
                    let output = context
                        .shown(name, context.dropout(output, self.dropout, self.number, site));
                    Some(sum.into_iter().fold(output, add))
                }
            };
        let total =
            |start| branches.into_iter().fold(start, add_branch).expect("there is a branch");
        match group.size() {
            1 => total(Some(stream)),
            // One sum over the ranks serves all the branches.
            _ => add(stream, group.leave(total(None))),
        }
    }
}
