//! The optimizer of a run: its rule, and how state and weights are stored.

/// The update rule, and the formats of what it keeps.
#[derive(Clone, Debug, PartialEq)]
pub struct Optimizer {
    /// How gradients become updates.
    pub rule: Rule,
    /// Applies to all but norms and biases, in the way that the rule says.
    pub weight_decay: f64,
    /// The bound on the global L2 norm of the gradients.
    pub clip_norm: Option<f64>,
    /// How the moments are stored.
    pub state: OptimizerState,
    /// Elements of quantised state that share a scale; a power of two from 32 to 1024.
    pub block_size: usize,
    /// Tensors with fewer elements keep 32-bit state.
    pub min_quantized_size: usize,
    /// How 16-bit weights take small updates. Always `Master` in FP32, never `Stochastic` in FP16.
    pub weights: WeightFormat,
    /// Exceptions for some parameters. Later groups win, setting by setting.
    pub groups: Vec<ParameterGroup>,
    /// Whether micro batches' gradients are summed in FP32; if not, in the model's 16 bits.
    pub fp32_gradients: bool,
}

/// An update rule with its hyperparameters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// Adam with weight decay added to the gradient, as an L2 penalty.
    Adam {
        /// Decay rates of the first and second moment.
        betas: [f64; 2],
        /// Added to the root of the second moment.
        epsilon: f64,
    },
    /// Adam with decoupled weight decay, which is what GPT-NeoX calls Adam.
    AdamW {
        /// Decay rates of the first and second moment.
        betas: [f64; 2],
        /// Added to the root of the second moment.
        epsilon: f64,
    },
    /// Steps by the sign of a blend of momentum and gradient, with decoupled weight decay.
    Lion {
        /// The momentum's share of that blend, and its own decay rate.
        betas: [f64; 2],
    },
    /// Gradient descent, with weight decay added to the gradient.
    Sgd {
        /// Decay rate of the running sum of gradients; 0 gives plain descent.
        momentum: f64,
        /// Whether the step looks ahead along that sum. Only with a momentum above 0.
        nesterov: bool,
    },
    /// Divides by the root of a running mean of squares, with weight decay added to the gradient.
    RmsProp {
        /// Decay rate of that mean.
        alpha: f64,
        /// Added to its root.
        epsilon: f64,
    },
    /// Divides by the root of the sum of all squares, with weight decay added to the gradient.
    Adagrad {
        /// Added to that root.
        epsilon: f64,
    },
    /// AdamW with a further, slow mean of the gradients.
    AdEMAMix {
        /// Decay rates of the fast mean, the second moment and the slow mean.
        betas: [f64; 3],
        /// The weight of the slow mean in the update.
        alpha: f64,
        /// Added to the root of the second moment.
        epsilon: f64,
        /// Updates over which the slow mean's weight rises from 0; 0 for no warm-up.
        alpha_warmup: u64,
        /// Updates over which its decay rate rises from the first beta; 0 for no warm-up.
        beta3_warmup: u64,
    },
}

/// How an optimizer's moments are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OptimizerState {
    /// `32bit`: one float per moment and parameter.
    Bits32,
    /// `8bit`: one byte, in burn-lowbit's own format. `use_bnb_optimizer` selects it.
    Bits8,
    /// `8bit-bnb`: one byte, in bitsandbytes' format.
    Bits8Bnb,
    /// `4bit`: half a byte.
    Bits4,
}

/// How a 16-bit weight takes updates that are smaller than its last place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightFormat {
    /// `master`: an FP32 copy takes them.
    Master,
    /// `corrected`: one more byte holds what rounding to 16 bits left over.
    Corrected,
    /// `stochastic`: the weight is rounded at random, so that they count on average. BF16 only.
    Stochastic,
}

/// Settings for the parameters whose path contains any of some texts. At least one is set.
#[derive(Clone, Debug, PartialEq)]
pub struct ParameterGroup {
    /// Parts of paths such as `layers.0.mlp.dense_h_to_4h.weight`; at least one, and none empty.
    pub patterns: Vec<String>,
    /// Replaces [`Optimizer::weight_decay`].
    pub weight_decay: Option<f64>,
    /// Replaces [`Optimizer::state`].
    pub state: Option<OptimizerState>,
    /// Replaces [`Optimizer::weights`], under the same limits.
    pub weights: Option<WeightFormat>,
}
