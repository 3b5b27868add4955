//! A run's optimizer settings, in burn-lowbit's terms.

use burn::module::ParamGroup;
use burn_lowbit::{
    AdEMAMixConfig, AdaGradConfig, AdamConfig, AdamWConfig, Group, Int8, Int8Config, LionConfig,
    LossScalerConfig, LowbitConfig, MonitorConfig, Parallel, RmsPropConfig, RuleConfig, SgdConfig,
    Sharding, StateFormat,
};
use neox_config::{LossScale, Model, Monitor, OptimizerState, Precision, Rule, Run, WeightFormat};

use crate::Error;
use crate::team::Team;

pub(crate) fn config(run: &Run) -> LowbitConfig {
    let settings = &run.optimizer;
    let (precision, loss_scale) = match run.precision {
        Precision::Fp32 => (burn_lowbit::Precision::Fp32, None),
        Precision::Bf16 => (burn_lowbit::Precision::Bf16, None),
        Precision::Fp16(scale) => (burn_lowbit::Precision::Fp16, Some(scaler(scale))),
    };
    let config = LowbitConfig::new(rule(settings.rule, settings.weight_decay))
        .with_state(state_format(settings.state))
        .with_block_size(settings.block_size)
        .with_min_quantized_len(settings.min_quantized_size)
        .with_precision(precision)
        .with_weights(weight_format(settings.weights))
        .with_loss_scale(loss_scale)
        .with_clip_norm(settings.clip_norm)
        .with_fp32_gradients(settings.fp32_gradients)
        // The session has its own rule for a run that diverges.
        .with_max_skips(None)
        .with_monitor(run.monitor.map(monitor))
        .with_seed(run.seed.into());
    groups(run).into_iter().fold(config, |config, (_, group)| config.with_group(group))
}

pub(crate) fn sharding(run: &Run) -> Sharding {
    [Sharding::None, Sharding::State, Sharding::Gradients][usize::from(run.parallel.zero_stage)]
}

/// GPT-NeoX's configs ask for buckets that would hold a small model's whole gradient, and so
/// overlap with nothing. The key is therefore only a bound.
pub(crate) fn bucket_len(run: &Run) -> usize {
    run.parallel.bucket_len.into_iter().fold(Parallel::default().bucket_len, usize::min)
}

/// This rank's place in `team`, for a model with `vocab` rows in its token table.
pub(crate) fn parallel(run: &Run, vocab: usize, team: &Team) -> Parallel {
    let mut parallel = Parallel::data(team.replicas.clone(), sharding(run));
    parallel.bucket_len = bucket_len(run);
    (parallel.parts, parallel.most_parts) = (team.parts.clone(), run.parallel.most_parts);
    if parallel.most_parts > 1 {
        parallel.splits = neox_model::splits(&run.model, vocab);
    }
    parallel
}

/// What the run's INT8 layers share, if it has any.
pub(crate) fn int8(run: &Run) -> Option<Int8> {
    let given = run.int8.as_ref()?;
    let skip = Some(given.skip.0.clone()).filter(|texts| !texts.is_empty());
    let config = Int8Config::new()
        .with_output(given.output)
        .with_input_gradient(given.input_gradient)
        .with_weight_gradient(given.weight_gradient)
        .with_skip(skip.map(ParamGroup::from_any_predicates));
    Some(config.init())
}

/// Each group with the text that it looks for in a path. The user's come last, and so win.
fn groups(run: &Run) -> Vec<(&str, Group)> {
    let containing = |text| Group::new(ParamGroup::from_predicate(text));
    // A group must match something, and some models have no bias or no norm with a gain.
    let names = neox_model::parameter_shapes(&Model { layers: 1, ..run.model.clone() }, 1);
    let undecayed = ["norm", "bias"]
        .into_iter()
        .filter(|text| names.iter().any(|(name, _)| name.contains(text)))
        .map(|text| (text, containing(text).with_weight_decay(Some(0.0))));
    let tables =
        [("embed_in", run.model.stable_tokens), ("embed_positions", run.model.stable_positions)];
    let stable = tables.into_iter().filter(|&(_, stable)| stable);
    let stable =
        stable.map(|(text, _)| (text, containing(text).with_state(Some(StateFormat::Float32))));
    // A group for each text, so that a misspelt one is found beside one that matches.
    let given = run.optimizer.groups.iter().flat_map(|group| {
        group.patterns.iter().map(move |text| {
            let settings = containing(text)
                .with_weight_decay(group.weight_decay)
                .with_state(group.state.map(state_format))
                .with_weights(group.weights.map(weight_format));
            (text.as_str(), settings)
        })
    });
    undecayed.chain(stable).chain(given).collect()
}

/// Puts an error from [`LowbitConfig::init`] in the terms of the run's config.
pub(crate) fn explain(run: &Run, error: burn_lowbit::Error) -> Error {
    match error {
        burn_lowbit::Error::EmptyGroup { index, .. } => {
            let problem = format!(
                "no parameter's path contains {:?}; paths look like `embed_in.weight` and \
                 `layers.0.mlp.dense_h_to_4h.weight`",
                groups(run)[index].0
            );
            Error::input("`quantization.groups`", problem)
        }
        error => error.into(),
    }
}

fn rule(rule: Rule, decay: f64) -> RuleConfig {
    match rule {
        Rule::Adam { betas, epsilon } => AdamConfig::new()
            .with_beta_1(betas[0])
            .with_beta_2(betas[1])
            .with_epsilon(epsilon)
            .with_weight_decay(decay)
            .into(),
        Rule::AdamW { betas, epsilon } => AdamWConfig::new()
            .with_beta_1(betas[0])
            .with_beta_2(betas[1])
            .with_epsilon(epsilon)
            .with_weight_decay(decay)
            .into(),
        Rule::Lion { betas } => LionConfig::new()
            .with_beta_1(betas[0])
            .with_beta_2(betas[1])
            .with_weight_decay(decay)
            .into(),
        Rule::Sgd { momentum, nesterov } => SgdConfig::new()
            .with_momentum(momentum)
            .with_nesterov(nesterov)
            .with_weight_decay(decay)
            .into(),
        Rule::RmsProp { alpha, epsilon } => RmsPropConfig::new()
            .with_alpha(alpha)
            .with_epsilon(epsilon)
            .with_weight_decay(decay)
            .into(),
        Rule::Adagrad { epsilon } => {
            AdaGradConfig::new().with_epsilon(epsilon).with_weight_decay(decay).into()
        }
        Rule::AdEMAMix { betas, alpha, epsilon, alpha_warmup, beta3_warmup } => {
            AdEMAMixConfig::new()
                .with_beta_1(betas[0])
                .with_beta_2(betas[1])
                .with_beta_3(betas[2])
                .with_alpha(alpha)
                .with_alpha_warmup(alpha_warmup)
                .with_beta_3_warmup(beta3_warmup)
                .with_epsilon(epsilon)
                .with_weight_decay(decay)
                .into()
        }
    }
}

fn state_format(state: OptimizerState) -> StateFormat {
    match state {
        OptimizerState::Bits32 => StateFormat::Float32,
        OptimizerState::Bits8 => StateFormat::LogSpan8,
        OptimizerState::Bits8Bnb => StateFormat::Dynamic8,
        OptimizerState::Bits4 => StateFormat::LogSpan4,
    }
}

fn weight_format(weights: WeightFormat) -> burn_lowbit::WeightFormat {
    match weights {
        WeightFormat::Master => burn_lowbit::WeightFormat::Master,
        WeightFormat::Corrected => burn_lowbit::WeightFormat::Corrected,
        WeightFormat::Stochastic => burn_lowbit::WeightFormat::Stochastic,
    }
}

fn monitor(given: Monitor) -> MonitorConfig {
    let default = MonitorConfig::new();
    default
        .with_interval(given.interval.unwrap_or(default.interval))
        .with_max_update_error(given.max_update_error.unwrap_or(default.max_update_error))
        .with_max_underflow(given.max_underflow.unwrap_or(default.max_underflow))
        .with_max_near_overflow(given.max_near_overflow.unwrap_or(default.max_near_overflow))
        .with_max_lost_updates(given.max_lost_updates.unwrap_or(default.max_lost_updates))
        .with_max_skipped(given.max_skipped.unwrap_or(default.max_skipped))
        .with_max_int8_error(given.max_int8_error.unwrap_or(default.max_int8_error))
}

fn scaler(scale: LossScale) -> LossScalerConfig {
    match scale {
        LossScale::Static(scale) => LossScalerConfig::fixed(scale),
        LossScale::Dynamic { initial, window, hysteresis, consecutive_hysteresis, minimum } => {
            LossScalerConfig::new()
                .with_initial(initial)
                .with_window(window)
                .with_hysteresis(hysteresis)
                .with_consecutive_hysteresis(consecutive_hysteresis)
                .with_minimum(minimum)
        }
    }
}
