//! The network of a run.

use lowbit_spec::Activation;
use serde::{Deserialize, Serialize};

/// The shape of a GPT-NeoX network, less the vocabulary, which follows the tokenizer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// Number of blocks.
    pub layers: usize,
    /// Width of the residual stream.
    pub hidden: usize,
    /// Attention heads; divides `hidden`.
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
}

impl Model {
    /// The epsilon of a stable table's norm: PyTorch's default, which bitsandbytes leaves in place.
    pub const STABLE_EPSILON: f64 = 1e-5;

    /// The width of one attention head.
    pub fn head_size(&self) -> usize {
        self.hidden / self.heads
    }

    /// The number of embedding rows for a tokenizer of `tokens` entries.
    pub fn padded_vocab(&self, tokens: usize) -> usize {
        tokens.next_multiple_of(self.vocab_multiple)
    }

    /// The queries, keys and values of one token together, as their linear layer gives them.
    pub fn qkv_width(&self) -> usize {
        self.head_size() * (self.heads + 2 * self.kv_heads)
    }

    /// The bytes of the FP32 tables of positions that are no parameters.
    pub fn position_table_bytes(&self) -> f64 {
        let width = match self.positions {
            Positions::None | Positions::Alibi | Positions::Learned => 0,
            Positions::Sinusoidal => self.hidden,
            Positions::Rotary { dims, .. } => dims,
        };
        4.0 * width as f64 * self.max_positions as f64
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
