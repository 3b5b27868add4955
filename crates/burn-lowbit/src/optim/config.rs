//! The settings of an optimizer, for a whole module and for groups of its parameters.

use burn::config::Config;
use burn::module::{ParamGroup, ParamId};
use burn::tensor::{DType, Device};
use lowbit_kernels::{BLOCK_SIZE, Layout, has_kernels, supports_dtype};
use lowbit_spec::rules::{Moments, RuleConfig};
use lowbit_spec::{
    BLOCK_SIZES, Bounds, InvalidSetting, LossScalerConfig, MonitorConfig, SecondMoment,
    StateFormat, WeightFormat,
};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::nn::Int8;

/// The type of a module's weights, and so of its activations and gradients.
#[derive(Config, Debug, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// No weight format but INT8 has an effect.
    Fp32,
    /// Its narrow range calls for loss scaling.
    Fp16,
    /// FP32's range, with an eighth of FP16's resolution.
    Bf16,
}

impl Precision {
    /// Whether this build can train in this precision on `device`.
    pub fn runs_on(self, device: &Device) -> bool {
        has_kernels(device) && supports_dtype(device, self.dtype())
    }

    /// The matching tensor type.
    pub fn dtype(self) -> DType {
        match self {
            Self::Fp32 => DType::F32,
            Self::Fp16 => DType::F16,
            Self::Bf16 => DType::BF16,
        }
    }
}

/// The settings of a [`Lowbit`](crate::Lowbit) optimizer. [`init`](Self::init) makes one for a loop
/// of your own, and `learner` for Burn's `Learner`.
///
/// ```
/// use burn::module::ParamGroup;
/// use burn_lowbit::{AdamWConfig, Group, LowbitConfig, Precision, StateFormat};
///
/// let config = LowbitConfig::new(AdamWConfig::new().with_weight_decay(0.1))
///     .with_precision(Precision::Fp16)
///     .with_clip_norm(Some(1.0))
///     .with_group(Group::new(ParamGroup::from_predicate("bias")).with_weight_decay(Some(0.0)))
///     .with_group(
///         Group::new(ParamGroup::from_path("head.weight")).with_state(Some(StateFormat::Float32)),
///     );
/// assert_eq!(config.state, StateFormat::LogSpan8);
/// ```
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LowbitConfig {
    /// How gradients become updates.
    pub rule: RuleConfig,
    /// How the moments are stored. The default is [`StateFormat::LogSpan8`].
    pub state: StateFormat,
    /// How AdamW keeps the second moment of a matrix that is not too small for quantised state. The
    /// default is [`SecondMoment::Full`].
    #[serde(default)]
    pub second_moment: SecondMoment,
    /// Elements of quantised state that share scales: a power of two from 32 to 1024, and 256 by
    /// default. Smaller blocks are more faithful, and take more room and time.
    pub block_size: usize,
    /// Tensors with fewer elements keep 32-bit state; 4096 by default, as in bitsandbytes. They are
    /// mostly norms and biases, which cost little memory and are sensitive.
    pub min_quantized_len: usize,
    /// What the module computes in. The default is FP32.
    pub precision: Precision,
    /// How weights take small updates. The default is [`WeightFormat::Corrected`].
    ///
    /// [`WeightFormat::Int8`] is for the trained matrices of the layers in [`nn`](crate::nn), unless they
    /// are too small for quantised state. The other parameters get the default.
    pub weights: WeightFormat,
    /// Unset, the loss gets the default dynamic scale if any weight is FP16, and otherwise none.
    pub loss_scale: Option<LossScalerConfig>,
    /// The bound on the L2 norm of all gradients taken together. By default there is none.
    pub clip_norm: Option<f64>,
    /// Whether the gradients of several micro batches are summed in FP32, at two more bytes a
    /// parameter. It is off by default. BF16 sums lose small terms soon.
    pub fp32_gradients: bool,
    /// A step fails once more than this many in a row were skipped; 100 by default.
    pub max_skips: Option<u32>,
    /// Keys stochastic rounding, together with a parameter's path and its number of updates.
    pub seed: u64,
    /// Exceptions for some parameters. Later groups win, setting by setting.
    pub groups: Vec<Group>,
    /// Measures what low precision costs, and warns of it, in each [`StepReport`](crate::StepReport).
    /// It is off by default.
    #[serde(default)]
    pub monitor: Option<MonitorConfig>,
    /// What made the module's INT8 layers, if the monitor is to measure their products too. It is
    /// not saved with the other settings.
    #[serde(skip)]
    pub watched_int8: Option<Int8>,
}

impl Config for LowbitConfig {}

macro_rules! setters {
    ($($method:ident($field:ident: $type:ty)),+ $(,)?) => {$(
        #[doc = concat!("Sets [`", stringify!($field), "`](Self::", stringify!($field), ").")]
        #[must_use]
        pub fn $method(self, $field: $type) -> Self {
            Self { $field, ..self }
        }
    )+};
}

impl LowbitConfig {
    /// `rule` with 8-bit state, in FP32.
    pub fn new(rule: impl Into<RuleConfig>) -> Self {
        Self {
            rule: rule.into(),
            state: StateFormat::default(),
            second_moment: SecondMoment::Full,
            block_size: BLOCK_SIZE,
            min_quantized_len: 4096,
            precision: Precision::Fp32,
            weights: WeightFormat::Corrected,
            loss_scale: None,
            clip_norm: None,
            fp32_gradients: false,
            max_skips: Some(100),
            seed: 0,
            groups: Vec::new(),
            monitor: None,
            watched_int8: None,
        }
    }

    setters!(
        with_state(state: StateFormat),
        with_second_moment(second_moment: SecondMoment),
        with_block_size(block_size: usize),
        with_min_quantized_len(min_quantized_len: usize),
        with_precision(precision: Precision),
        with_weights(weights: WeightFormat),
        with_loss_scale(loss_scale: Option<LossScalerConfig>),
        with_clip_norm(clip_norm: Option<f64>),
        with_fp32_gradients(fp32_gradients: bool),
        with_max_skips(max_skips: Option<u32>),
        with_seed(seed: u64),
        with_monitor(monitor: Option<MonitorConfig>),
        with_watched_int8(watched_int8: Option<Int8>),
    );

    /// Checks the settings that do not depend on a module, as [`init`](Self::init) does.
    ///
    /// # Errors
    /// If one is out of range, or the state format is too coarse for the rule.
    pub fn validate(&self) -> Result<(), Error> {
        check_suits(self.state, self.rule)?;
        self.rule.check()?;
        self.loss_scale.map(|scale| scale.init()).transpose()?;
        self.monitor.iter().try_for_each(MonitorConfig::check)?;
        let (size, expected) = (self.block_size, "a power of two from 32 to 1024");
        InvalidSetting { name: "block_size", value: size as f64, expected }
            .unless(size.is_power_of_two() && BLOCK_SIZES.contains(&size))?;
        self.clip_norm.iter().try_for_each(|&norm| Bounds::Positive.check("clip_norm", norm))?;
        for group in &self.groups {
            check_suits(group.state.unwrap_or(self.state), group.rule.unwrap_or(self.rule))?;
            group.rule.iter().try_for_each(RuleConfig::check)?;
            Bounds::NonNegative.check("weight_decay", group.weight_decay.unwrap_or(0.0))?;
            Bounds::NonNegative.check("lr_scale", group.lr_scale.unwrap_or(0.0))?;
        }
        Ok(())
    }

    /// The rule, formats and sizes that [`init`](Self::init) would give a parameter of this `shape` at
    /// `path`, found without a module. Groups that choose by id, what is particular to embeddings, and
    /// layers with running statistics do not show here. A matrix is taken for a [`Weight`](crate::nn::Weight).
    ///
    /// # Errors
    /// If the state format that its groups give it is too coarse for its rule.
    pub fn settings_of(&self, path: &str, shape: &[usize]) -> Result<Settled, Error> {
        let id = ParamId::new();
        let is_in = |group: &Group| group.parameters.matches(&id, Some(path));
        self.settle(shape, true, self.rule, self.precision, self.state, is_in)
    }

    /// The rule, the precision and the state format are those that hold if no group has others.
    pub(super) fn settle(
        &self,
        shape: &[usize],
        may_be_coded: bool,
        mut rule: RuleConfig,
        mut precision: Precision,
        mut state: StateFormat,
        is_in: impl Fn(&Group) -> bool,
    ) -> Result<Settled, Error> {
        let (mut weights, mut decay, mut lr_scale) = (self.weights, None, 1.0);
        let (len, mut fused_rows) = (shape.iter().product(), None);
        for group in self.groups.iter().filter(|group| is_in(group)) {
            rule = group.rule.unwrap_or(rule);
            decay = group.weight_decay.or(decay);
            lr_scale = group.lr_scale.unwrap_or(lr_scale);
            precision = group.precision.unwrap_or(precision);
            weights = group.weights.unwrap_or(weights);
            state = group.state.unwrap_or(state);
            fused_rows = group.fused_rows.or(fused_rows);
        }
        if shape.len() < 2 {
            rule = rule.for_non_matrices();
        }
        rule.set("weight_decay", decay.unwrap_or(rule.weight_decay()));
        check_suits(state, rule)?;

        // Settings that have no effect get one value, so that saved state does not depend on them.
        let (dtype, mut moments) = (precision.dtype(), rule.moments());
        let is_matrix = matches!(shape, &[rows, columns] if rows > 1 && columns > 1)
            && len >= self.min_quantized_len;
        let weights = match weights {
            WeightFormat::Int8 if is_matrix && may_be_coded => weights,
            _ if dtype == DType::F32 => WeightFormat::Master,
            WeightFormat::Int8 => WeightFormat::Corrected,
            _ => weights,
        };
        if len < self.min_quantized_len || moments.count() == 0 {
            state = StateFormat::Float32;
        }
        let is_int8 = weights == WeightFormat::Int8;
        let factored = is_matrix
            && self.second_moment == SecondMoment::Factored
            && matches!(rule, RuleConfig::AdamW(_));
        if factored {
            // The carry of an INT8 weight is a momentum in 8 bits already.
            moments = Moments { first: !is_int8 || state == StateFormat::Float32, ..Moments::NONE };
        }
        let block_size = if state == StateFormat::Float32 { BLOCK_SIZE } else { self.block_size };
        let columns = if factored || is_int8 { shape[1] } else { 0 };
        let layout = Layout { len, dtype, moments, state, block_size, weights, factored, columns };
        Ok(Settled { layout, rule, lr_scale, fused_rows })
    }

    /// Adds to [`groups`](Self::groups).
    #[must_use]
    pub fn with_group(mut self, group: Group) -> Self {
        self.groups.push(group);
        self
    }
}

fn check_suits(state: StateFormat, rule: RuleConfig) -> Result<(), Error> {
    let problem = "needs 8-bit state or more: in 4 bits, rounding drowns its slow mean";
    let refusal = || Error::Misuse(format!("{} {problem}", rule.name()));
    state.suits(rule.moments()).then_some(()).ok_or_else(refusal)
}

/// One parameter's settings, once its groups have had their say.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Settled {
    /// Its formats and sizes.
    pub layout: Layout,
    /// With the parameter's weight decay.
    pub rule: RuleConfig,
    /// Multiplies the learning rate.
    pub lr_scale: f64,
    /// See [`Group::fused_rows`].
    pub fused_rows: Option<[usize; 3]>,
}

impl Settled {
    /// Whether its update takes the whole matrix at once. ZeRO then leaves it unsharded, and it cannot be
    /// split.
    pub fn needs_whole_matrix(&self) -> bool {
        self.rule.needs_whole_matrix() || self.layout.is_by_rows()
    }
}

/// Settings for some of a module's parameters. What is unset stays as it was.
///
/// For a schedule of their own, use Burn's `ModuleLrScheduler`.
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct Group {
    /// Which parameters, by path (such as `layers.0.mlp.weight`) or by id. One that stands in
    /// several places is in the group if any of its paths is.
    pub parameters: ParamGroup,
    /// Replaces [`LowbitConfig::rule`].
    pub rule: Option<RuleConfig>,
    /// Replaces the weight decay of whichever rule they have.
    pub weight_decay: Option<f64>,
    /// Multiplies the learning rate.
    pub lr_scale: Option<f64>,
    /// Replaces [`LowbitConfig::state`]. Small tensors still keep 32 bits.
    pub state: Option<StateFormat>,
    /// Replaces [`LowbitConfig::precision`], to keep layers in FP32. The model's `forward` must
    /// then cast what goes into those layers, and what comes out.
    pub precision: Option<Precision>,
    /// Replaces [`LowbitConfig::weights`].
    pub weights: Option<WeightFormat>,
    /// For weights that are two or three matrices in one, such as a layer's queries, keys and values: how
    /// many rows each has in turn, and 0 for a third that is absent. The turns may repeat, as they do
    /// head by head. Muon orthogonalises each matrix alone, and other rules take no notice.
    pub fused_rows: Option<[usize; 3]>,
}
