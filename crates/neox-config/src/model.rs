//! The network of a run.

use lowbit_spec::Activation;
use serde::{Deserialize, Serialize};

use crate::{Family, Rope, RopeScaling};

/// The shape of a network, less the vocabulary, which follows the tokenizer.
///
/// No key of a config sets the fields from `head_size` on. They come with a published model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// Number of blocks.
    pub layers: usize,
    /// Width of the residual stream.
    pub hidden: usize,
    /// Attention heads.
    pub heads: usize,
    /// Heads of keys and values; divides `heads`. With fewer, neighbouring query heads share one.
    pub kv_heads: usize,
    /// How many earlier positions each position sees beside itself; `None` for all of them.
    pub window: Option<usize>,
    /// Whether queries and keys pass through a norm, the same for both, before they are turned.
    pub qk_norm: bool,
    /// Whether the attention's two linears have biases.
    pub attention_bias: bool,
    /// Whether the MLP's two linears have biases.
    pub mlp_bias: bool,
    /// Inner width of the MLP, as its second linear takes it.
    pub intermediate: usize,
    /// The longest sequence that the model takes.
    pub max_positions: usize,
    /// The vocabulary is padded to a multiple of this.
    pub vocab_multiple: usize,
    /// How positions are encoded.
    pub positions: Positions,
    /// Whether the token table is bitsandbytes' StableEmbedding: Xavier-uniform, followed by a
    /// layer norm, and with 32-bit optimizer state.
    pub stable_tokens: bool,
    /// Whether the table of [`Positions::Learned`] has that norm and state. As in GPT-NeoX, `init`
    /// still initialises it.
    pub stable_positions: bool,
    /// Whether attention and the MLP both read the block's input (`gpt_j_residual`).
    pub parallel_residual: bool,
    /// Whether both then read it through one norm (`gpt_j_tied`).
    pub shared_norm: bool,
    /// Whether the output projection is the token table.
    pub tied_head: bool,
    /// The MLP's nonlinearity.
    pub activation: Activation,
    /// Whether the MLP's first linear has twice the inner width: values, then gates, which pass
    /// through `activation` and multiply the values.
    pub gated: bool,
    /// The kind of every norm but those of stable tables.
    pub norm: Norm,
    /// Keeps a norm from dividing by zero.
    pub norm_epsilon: f64,
    /// Dropout on the embeddings and on each residual branch.
    pub hidden_dropout: f64,
    /// Dropout on attention probabilities.
    pub attention_dropout: f64,
    /// Initialises the embeddings, QKV, the first MLP linear and the output projection.
    pub init: Init,
    /// Initialises the attention output and the second MLP linear.
    pub output_init: Init,
    /// The width of one head, if the heads together are not as wide as `hidden`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub head_size: Option<usize>,
    /// Whether each head of queries and of keys passes through a norm before it is turned.
    #[serde(default, skip_serializing_if = "is_default")]
    pub head_norms: bool,
    /// Whether the attention's second linear lacks the bias that its first has.
    #[serde(default, skip_serializing_if = "is_default")]
    pub only_qkv_bias: bool,
    /// Whether a branch's output passes through a norm before it joins the residual stream.
    #[serde(default, skip_serializing_if = "is_default")]
    pub post_norms: bool,
    /// Whether a norm multiplies by 1 plus its gain.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gains_from_one: bool,
    /// Whether the token embeddings are multiplied by √`hidden`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scaled_embeddings: bool,
    /// The blocks that see all earlier positions in spite of `window`, in order.
    #[serde(default, skip_serializing_if = "is_default")]
    pub global_layers: Vec<usize>,
    /// Stretches [`Positions::Rotary`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub rope_scaling: Option<RopeScaling>,
    /// The frequencies in blocks that have a window, if they are not those of the others.
    #[serde(default, skip_serializing_if = "is_default")]
    pub window_rope: Option<Rope>,
    /// Multiplies attention scores in place of 1 / √head size.
    #[serde(default, skip_serializing_if = "is_default")]
    pub score_scale: Option<f64>,
    /// Bounds attention scores softly: a score becomes cap · tanh(score / cap).
    #[serde(default, skip_serializing_if = "is_default")]
    pub score_cap: Option<f64>,
    /// Bounds the logits in the same way.
    #[serde(default, skip_serializing_if = "is_default")]
    pub logit_cap: Option<f64>,
    /// Unless it is GPT-NeoX's, whose names are ours.
    #[serde(default, skip_serializing_if = "is_default")]
    pub family: Option<Family>,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// No sizes, and nothing optional: no biases, positions, dropout or tying.
impl Default for Model {
    fn default() -> Self {
        let init = Init::Normal { std: 0.02 };
        Self {
            layers: 0,
            hidden: 0,
            heads: 0,
            kv_heads: 0,
            window: None,
            qk_norm: false,
            attention_bias: false,
            mlp_bias: false,
            intermediate: 0,
            max_positions: 0,
            vocab_multiple: 1,
            positions: Positions::None,
            stable_tokens: false,
            stable_positions: false,
            parallel_residual: false,
            shared_norm: false,
            tied_head: false,
            activation: Activation::Gelu,
            gated: false,
            norm: Norm::Layer { bias: true },
            norm_epsilon: 1e-5,
            hidden_dropout: 0.0,
            attention_dropout: 0.0,
            init,
            output_init: init,
            head_size: None,
            head_norms: false,
            only_qkv_bias: false,
            post_norms: false,
            gains_from_one: false,
            scaled_embeddings: false,
            global_layers: Vec::new(),
            rope_scaling: None,
            window_rope: None,
            score_scale: None,
            score_cap: None,
            logit_cap: None,
            family: None,
        }
    }
}

impl Model {
    /// The epsilon of a stable table's norm: PyTorch's default, which bitsandbytes leaves in place.
    pub const STABLE_EPSILON: f64 = 1e-5;

    /// Far above any real model. A family's projections have a run of rows for each head.
    pub const MOST_PUBLISHED_HEADS: usize = 1 << 12;

    /// The width of one attention head.
    pub fn head_size(&self) -> usize {
        self.head_size.unwrap_or_else(|| self.hidden / self.heads)
    }

    /// The width of all heads together, as the attention's second linear takes it.
    pub fn attention_width(&self) -> usize {
        self.heads * self.head_size()
    }

    /// The `window` of block number `block`.
    pub fn window_of(&self, block: usize) -> Option<usize> {
        self.window.filter(|_| !self.global_layers.contains(&block))
    }

    /// The frequencies of rotary positions, in all blocks that do not have `window_rope`.
    pub fn rope(&self) -> Option<Rope> {
        match self.positions {
            Positions::Rotary { base, .. } => Some(Rope { base, scaling: self.rope_scaling }),
            _ => None,
        }
    }

    /// How many leading dimensions of each head turn.
    pub fn rotary_dims(&self) -> usize {
        if let Positions::Rotary { dims, .. } = self.positions { dims } else { 0 }
    }

    /// The rows of a rotary table that serves sequences of up to `length` tokens. Some models take
    /// 131,072, and few runs use that many.
    pub fn rotary_rows(&self, length: usize) -> usize {
        length.next_power_of_two().min(self.max_positions)
    }

    /// The number of embedding rows for a tokenizer of `tokens` entries.
    pub fn padded_vocab(&self, tokens: usize) -> usize {
        tokens.next_multiple_of(self.vocab_multiple)
    }

    /// The queries, keys and values of one token together, as their linear layer gives them.
    pub fn qkv_width(&self) -> usize {
        self.head_size() * (self.heads + 2 * self.kv_heads)
    }

    /// The bytes of the FP32 tables of positions that are no parameters, for sequences of `length`.
    pub fn position_table_bytes(&self, length: usize) -> f64 {
        let (rows, width) = match self.positions {
            Positions::Sinusoidal => (self.max_positions, self.hidden),
            _ => (self.rotary_rows(length), self.rotary_dims()),
        };
        4.0 * rows as f64 * width as f64 * if self.window_rope.is_some() { 2.0 } else { 1.0 }
    }

    /// The outputs of the MLP's first linear layer, gates included.
    pub fn first_mlp_width(&self) -> usize {
        if self.gated { 2 * self.intermediate } else { self.intermediate }
    }
}

/// How a model learns where a token stands.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Positions {
    /// The causal mask alone.
    None,
    /// A trained table, added to the token embeddings.
    Learned,
    /// A fixed table of sines, then cosines, added to the token embeddings.
    Sinusoidal,
    /// Attention scores fall with the distance, at a slope of each head's own (ALiBi).
    Alibi,
    /// Queries and keys are turned by an angle that grows with the position.
    Rotary {
        /// How many leading dimensions of each head turn; even.
        dims: usize,
        /// The longest wavelength is about 2π times this.
        base: f64,
    },
}

/// How a row of activations is brought to a standard size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Norm {
    /// To mean 0 and variance 1, then a gain for each column.
    Layer {
        /// Whether a bias follows the gain.
        bias: bool,
    },
    /// To mean 0 and variance 1, and no more.
    NonParametric,
    /// To a mean square of 1, then a gain for each column.
    Rms,
    /// To length 1, then one gain.
    Scale,
}

/// A zero-mean distribution for a weight matrix, with depth and width already folded in.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Init {
    /// Normal.
    Normal {
        /// The standard deviation.
        std: f64,
    },
    /// Uniform within ±√(6 / (in + out)).
    XavierUniform,
    /// Normal with standard deviation √(2 / (in + out)).
    XavierNormal,
    /// Orthonormal rows or columns, whichever are fewer.
    Orthogonal {
        /// Multiplies the matrix.
        gain: f64,
    },
}
