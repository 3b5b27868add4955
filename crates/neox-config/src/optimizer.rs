//! The optimizer of a run: its rule, and how state and weights are stored.

use lowbit_spec::rules::RuleConfig;
use lowbit_spec::{SecondMoment, StateFormat, WeightFormat};

/// The update rule, and the formats of what it keeps.
#[derive(Clone, Debug, PartialEq)]
pub struct Optimizer {
    /// How gradients become updates. Its weight decay spares gains and biases.
    pub rule: RuleConfig,
    /// The bound on the global L2 norm of the gradients.
    pub clip_norm: Option<f64>,
    /// How the moments are stored.
    pub state: StateFormat,
    /// How Adam keeps the second moment of a matrix.
    pub second_moment: SecondMoment,
    /// Elements of quantised state that share a scale; a power of two from 32 to 1024.
    pub block_size: usize,
    /// Tensors with fewer elements keep 32-bit state.
    pub min_quantized_size: usize,
    /// How weights take small updates. `Master` or `Int8` in FP32, and never `Stochastic` in FP16.
    pub weights: WeightFormat,
    /// Exceptions for some parameters. Later groups win, setting by setting.
    pub groups: Vec<ParameterGroup>,
    /// Whether micro batches' gradients are summed in FP32; if not, in the model's 16 bits.
    pub fp32_gradients: bool,
    /// When the weights are updated.
    pub update: Update,
}

/// When a step updates the weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Update {
    /// All at once, when all gradients are known.
    #[default]
    AfterBackward,
    /// A stage at a time, so that the gradients of the whole model are never held.
    InBackward,
}

impl Optimizer {
    /// Whether any matrix may be stored in INT8.
    pub fn has_int8_weights(&self) -> bool {
        self.weight_formats().any(|format| format == WeightFormat::Int8)
    }

    /// Whether any parameter may have an FP32 copy. No other format keeps more of a weight's first value
    /// than the run's precision has.
    pub fn has_master_weights(&self) -> bool {
        self.weight_formats().any(|format| format == WeightFormat::Master)
    }

    fn weight_formats(&self) -> impl Iterator<Item = WeightFormat> {
        self.groups.iter().filter_map(|group| group.weights).chain([self.weights])
    }

    /// Its rule and those of its groups.
    pub fn rules(&self) -> impl Iterator<Item = RuleConfig> {
        self.groups.iter().filter_map(|group| group.rule).chain([self.rule])
    }
}

/// Settings for the parameters whose path contains any of some texts. At least one is set.
#[derive(Clone, Debug, PartialEq)]
pub struct ParameterGroup {
    /// Parts of paths such as `layers.0.mlp.dense_h_to_4h.weight`; at least one, and none empty.
    pub patterns: Vec<String>,
    /// Replaces [`Optimizer::rule`].
    pub rule: Option<RuleConfig>,
    /// Replaces the rule's weight decay.
    pub weight_decay: Option<f64>,
    /// Multiplies the learning rate.
    pub lr_scale: Option<f64>,
    /// Replaces [`Optimizer::state`].
    pub state: Option<StateFormat>,
    /// Replaces [`Optimizer::weights`], under the same limits.
    pub weights: Option<WeightFormat>,
}
