//! How a run trains the model's parameters, in burn-lowbit's terms.

use std::collections::BTreeSet;

use burn::module::ParamGroup;
use burn::tensor::DType;
use burn_lowbit::{
    Group, Int8, Int8Config, LowbitConfig, Parallel, Precision, SecondMoment, Sharding, StateFormat,
};
use neox_config::{Parameter, Role, Run};

/// The type that a run computes in.
pub fn precision(run: &Run) -> Precision {
    match run.precision {
        neox_config::Precision::Fp32 => Precision::Fp32,
        neox_config::Precision::Fp16(_) => Precision::Fp16,
        neox_config::Precision::Bf16 => Precision::Bf16,
    }
}

/// The type that its first weights are drawn or read in. Master weights keep the digits that its
/// precision lacks. Without those, a model in FP32 would be the peak of the whole run.
pub fn loading_type(run: &Run) -> DType {
    let keeps_digits = run.frozen.is_none() && run.optimizer.has_master_weights();
    if keeps_digits { DType::F32 } else { precision(run).dtype() }
}

/// Its settings for these `parameters`. Its last groups are the config's patterns, which so win.
pub fn config(run: &Run, parameters: &[Parameter]) -> LowbitConfig {
    let settings = &run.optimizer;
    let mut config = LowbitConfig::new(settings.rule)
        .with_state(settings.state)
        .with_second_moment(settings.second_moment)
        .with_block_size(settings.block_size)
        .with_min_quantized_len(settings.min_quantized_size)
        .with_precision(precision(run))
        .with_weights(settings.weights)
        .with_clip_norm(settings.clip_norm)
        .with_fp32_gradients(settings.fp32_gradients)
        // The trainer has its own rule for a run that diverges.
        .with_max_skips(None)
        .with_monitor(run.monitor)
        .with_seed(run.seed.into());
    if let neox_config::Precision::Fp16(scale) = run.precision {
        config.loss_scale = Some(scale);
    }
    // A group must match something, and some models have no bias and no gain.
    let those = |is_in: fn(&&Parameter) -> bool| {
        let paths: Vec<_> = parameters.iter().filter(is_in).map(|it| &it.path).collect();
        (!paths.is_empty()).then(|| Group::new(ParamGroup::from_paths(paths)))
    };
    if settings.rule.needs_whole_matrix() {
        let (others, rule) =
            (those(|it| it.role != Role::Matrix), settings.rule.for_non_matrices());
        config.groups.extend(others.map(|group| group.with_rule(Some(rule))));
    }
    let has_muon = settings.rules().any(|rule| rule.needs_whole_matrix());
    let fused = parameters.iter().filter_map(|it| it.fused_rows).filter(|_| has_muon);
    for runs in BTreeSet::from_iter(fused) {
        let alike = parameters.iter().filter(|it| it.fused_rows == Some(runs));
        let paths = ParamGroup::from_paths(alike.map(|it| &it.path).collect());
        config.groups.push(Group::new(paths).with_fused_rows(Some(runs)));
    }
    let undecayed = those(|it| matches!(it.role, Role::Gain | Role::Bias));
    config.groups.extend(undecayed.map(|group| group.with_weight_decay(Some(0.0))));
    // A stable table's 32 bits are for its second moment, and marginals have those anyway.
    let stable = those(|it| it.is_stable).filter(|_| settings.second_moment == SecondMoment::Full);
    config.groups.extend(stable.map(|group| group.with_state(Some(StateFormat::Float32))));
    // A group for each text, so that a misspelt one is found beside one that matches.
    for given in &settings.groups {
        config.groups.extend(given.patterns.iter().map(|text| {
            Group::new(ParamGroup::from_predicate(text))
                .with_rule(given.rule)
                .with_lr_scale(given.lr_scale)
                .with_weight_decay(given.weight_decay)
                .with_state(given.state)
                .with_weights(given.weights)
        }));
    }
    config
}

/// What the replicas divide among them.
pub fn sharding(run: &Run) -> Sharding {
    let stages = [Sharding::None, Sharding::State, Sharding::Gradients, Sharding::Weights];
    stages[usize::from(run.parallel.zero_stage)]
}

/// GPT-NeoX's configs ask for buckets that would hold a small model's whole gradient, and so
/// overlap with nothing. The key is therefore only a bound.
pub fn bucket_len(run: &Run) -> usize {
    run.parallel.bucket_len.into_iter().fold(Parallel::default().bucket_len, usize::min)
}

/// Tells a rank's `parallel`, which has its groups, how the run divides these `parameters`.
pub fn divide(run: &Run, parameters: &[Parameter], parallel: &mut Parallel) {
    (parallel.sharding, parallel.bucket_len) = (sharding(run), bucket_len(run));
    parallel.most_shards = run.parallel.most_shards;
    let adapters =
        run.frozen.iter().flat_map(|frozen| parameters.iter().flat_map(|it| frozen.trained(it)));
    let split =
        |it: Parameter| Some((it.path.clone(), it.split_among(run.parallel.most_shards)?.clone()));
    parallel.splits = parameters.iter().cloned().chain(adapters).filter_map(split).collect();
}

/// What the run's INT8 layers share, if it has any.
pub fn int8(run: &Run) -> Option<Int8> {
    let given = run.int8.as_ref()?;
    let skipped = run.model.parameters(0).filter(|it| given.skip.has(it)).map(|it| it.path);
    let skip = Some(skipped.collect::<Vec<_>>()).filter(|paths| !paths.is_empty());
    let config = Int8Config::new()
        .with_output(given.output)
        .with_input_gradient(given.input_gradient)
        .with_weight_gradient(given.weight_gradient)
        .with_skip(skip.map(ParamGroup::from_paths));
    Some(config.init())
}
