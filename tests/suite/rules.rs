//! Parity of each rule and its defaults with PyTorch's or bitsandbytes', from
//! `fixtures/make_rules.py`.

use burn::module::Param;
use burn::tensor::{DType, Device};
use burn_lowbit::optim::RuleConfig;
use burn_lowbit::*;

use crate::support::*;

on_every_backend!(ten_steps_match_the_peers);

/// The weights after each of `grads`, at a learning rate of 0.01.
pub fn trajectory(
    config: &LowbitConfig,
    start: &[f32],
    grads: &[f32],
    device: &Device,
) -> Vec<Vec<f32>> {
    let flat = |data: &[f32]| tensor(data, [data.len()], DType::F32, device);
    let (mut weight, mut optimizer) =
        config.init(Param::from_tensor(flat(start).autodiff())).unwrap();
    let mut steps = Vec::new();
    for grad in grads.chunks(start.len()) {
        let mut sums = optimizer.begin_step(1);
        sums.add(&weight, flat(grad));
        (weight, _) = optimizer.step(0.01, weight, sums).unwrap();
        steps.push(values(&weight.val()));
    }
    steps
}

fn ten_steps_match_the_peers(target: &Target) {
    let rules: [(&str, RuleConfig); 9] = [
        ("adam", AdamConfig::new().with_weight_decay(0.1).into()),
        ("adamw", AdamWConfig::new().into()),
        ("ademamix", AdEMAMixConfig::new().into()),
        (
            "ademamix_warmed",
            AdEMAMixConfig::new().with_alpha_warmup(6).with_beta_3_warmup(8).into(),
        ),
        ("lion", LionConfig::new().with_weight_decay(0.1).into()),
        ("sgd", SgdConfig::new().with_weight_decay(0.1).into()),
        ("nesterov", SgdConfig::new().with_nesterov(true).with_weight_decay(0.1).into()),
        ("rmsprop", RmsPropConfig::new().with_weight_decay(0.1).into()),
        ("adagrad", AdaGradConfig::new().with_weight_decay(0.1).into()),
    ];
    let fixture = fixture("rules");
    let [start, grads] = ["start", "gradients"].map(|name| floats(&fixture[name]));
    for (name, rule) in rules {
        let ours = trajectory(&LowbitConfig::new(rule), &start, &grads, &target.device);
        assert_close(&ours[9], &floats(&fixture[name]), 1e-6, name);
    }
}

#[test]
fn settings_out_of_range_are_refused_by_name() {
    let adam = || LowbitConfig::new(AdamConfig::new());
    let refused = [
        ("beta_2", LowbitConfig::new(AdamWConfig::new().with_beta_2(1.0))),
        ("beta_3", LowbitConfig::new(AdEMAMixConfig::new().with_beta_3(-0.1))),
        ("beta_1", LowbitConfig::new(LionConfig::new().with_beta_1(f64::NAN))),
        ("epsilon", LowbitConfig::new(AdaGradConfig::new().with_epsilon(0.0))),
        ("alpha", LowbitConfig::new(RmsPropConfig::new().with_alpha(2.0))),
        ("momentum", LowbitConfig::new(SgdConfig::new().with_momentum(0.0).with_nesterov(true))),
        ("weight_decay", LowbitConfig::new(AdamConfig::new().with_weight_decay(-1.0))),
        ("clip_norm", adam().with_clip_norm(Some(0.0))),
        ("block_size", adam().with_block_size(0)),
        ("block_size", adam().with_block_size(100)),
        ("block_size", adam().with_block_size(2048)),
    ];
    for (expected, config) in refused {
        let error = config.validate().unwrap_err();
        assert!(matches!(error, Error::Setting { name, .. } if name == expected), "{error}");
    }
}

#[test]
fn ademamix_refuses_4_bits() {
    let config = || LowbitConfig::new(AdEMAMixConfig::new());
    let group = Group::new(burn::module::ParamGroup::all()).with_state(Some(StateFormat::LogSpan4));
    for config in [config().with_state(StateFormat::LogSpan4), config().with_group(group)] {
        assert!(
            config.validate().unwrap_err().to_string().starts_with("AdEMAMix needs 8-bit state")
        );
    }
}

#[test]
fn a_config_that_the_first_release_saved_loads() {
    use burn::config::Config;

    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/state-v1/config.json");
    let group = Group::new(burn::module::ParamGroup::from_predicate("bias"));
    let expected = LowbitConfig::new(LionConfig::new().with_beta_1(0.8))
        .with_loss_scale(Some(LossScalerConfig::fixed(8.0)))
        .with_monitor(Some(MonitorConfig::new()))
        .with_group(group.with_weight_decay(Some(0.0)));
    assert_eq!(format!("{:?}", LowbitConfig::load(path).unwrap()), format!("{expected:?}"));
}

#[test]
fn a_config_survives_burns_json() {
    use burn::config::Config;

    let group = Group::new(burn::module::ParamGroup::from_predicate("bias"));
    let config = LowbitConfig::new(LionConfig::new().with_beta_1(0.8))
        .with_state(StateFormat::LogSpan4)
        .with_group(group.with_weight_decay(Some(0.0)));
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("config.json");
    config.save(&path).unwrap();
    assert_eq!(format!("{:?}", LowbitConfig::load(&path).unwrap()), format!("{config:?}"));
}
