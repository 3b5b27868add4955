//! Parity with transformers' `GPTNeoXForCausalLM`, from `fixtures/make_transformers.py`.
//!
//! Errors are the largest difference in a tensor over that tensor's largest magnitude.

use burn_lowbit::*;
use neox_config::{Activation, Model, Parameter, Positions};
use neox_model::{GptNeoxConfig, RandomKey, TokenBatch};

use crate::model::{accumulate, gradients, tiny_model, weights};
use crate::support::*;

on_every_backend!(fp32_is_within_its_rounding, fp16_is_within_its_rounding);

fn variants() -> [(&'static str, Model); 2] {
    let parallel = Model {
        parallel_residual: true,
        activation: Activation::GeluTanh,
        positions: Positions::Rotary { dims: 4, base: 10_000.0 },
        tied_head: true,
        ..tiny_model()
    };
    [("transformers_sequential", tiny_model()), ("transformers_parallel", parallel)]
}

struct Bounds {
    logits: f32,
    gradients: f32,
    losses: f32,
    norms: f32,
    final_weights: f32,
}

/// Each of the loss `scales` rounds the gradients in its own way, and ten steps magnify that: in FP16 the
/// losses' error varies fivefold among them. So its median must meet the bound, and all else at the first.
fn compare(target: &Target, precision: Precision, bounds: Bounds, scales: &[f64]) {
    for (name, config) in variants() {
        let fixture = fixture(name);
        let check = |what: &str, ours: Vec<(String, Vec<f32>)>, bound: f32| {
            assert_eq!(ours.len(), fixture.keys().filter(|key| key.starts_with(what)).count());
            let errors = ours.iter().map(|(path, ours)| {
                (relative_error(ours, &floats(&fixture[&format!("{what}{path}")])), path)
            });
            let (error, path) = errors.max_by(|a, b| a.0.abs().total_cmp(&b.0.abs())).unwrap();
            println!("{name} {precision:?} {what}{path}: {error:.1e}");
            assert!(error <= bound, "{name} {what}{path}: {error:e} is over {bound:e}");
        };
        let whole = |values| vec![(String::new(), values)];

        let mut errors = Vec::new();
        for &scale in scales {
            let fetch =
                |it: &Parameter| fixture.get(&format!("start.{}", it.path)).cloned().ok_or(());
            let model = GptNeoxConfig::new(&config, 64)
                .load(&target.device.clone().autodiff(), fetch)
                .unwrap();
            let adam =
                AdamWConfig::new().with_beta_2(0.95).with_epsilon(1e-5).with_weight_decay(0.1);
            let vectors = burn::module::ParamGroup::from_any_predicates(vec!["norm", "bias"]);
            let (mut model, mut optimizer) = LowbitConfig::new(adam)
                .with_precision(precision)
                .with_state(StateFormat::Float32)
                .with_weights(WeightFormat::Master)
                .with_group(Group::new(vectors).with_weight_decay(Some(0.0)))
                .with_clip_norm(Some(0.5))
                .with_loss_scale(Some(LossScalerConfig::fixed(scale)))
                .init(model)
                .unwrap();

            let tokens: Vec<u32> = fixture["tokens"].iter().collect();
            let (mut losses, mut norms) = (Vec::new(), Vec::new());
            for (step, tokens) in tokens.chunks(3 * 13).enumerate() {
                let batch = TokenBatch::new(tokens, 12, &target.device);
                let mut sums = optimizer.begin_step(1);
                accumulate(&model, &batch, RandomKey::new(0), Some(1), &mut sums);
                if step == 0 && scale == scales[0] {
                    check("logits", whole(values(&model.logits(&batch.inputs))), bounds.logits);
                    check("grad.", gradients(&model, &sums), bounds.gradients);
                }
                let report;
                (model, report) = optimizer.step(1e-2, model, sums).unwrap();
                let StepOutcome::Applied { gradient_norm, copied: 0 } = report.outcome else {
                    panic!("step {step} was not applied in place: {report:?}");
                };
                losses.push(report.loss as f32);
                norms.push(gradient_norm as f32);
            }
            if scale == scales[0] {
                check("norms", whole(norms), bounds.norms);
                check("end.", weights(&model), bounds.final_weights);
            }
            assert!(losses.iter().all(|loss| loss.is_finite()));
            errors.push(relative_error(&losses, &floats(&fixture["losses"])));
        }
        errors.sort_by(f32::total_cmp);
        let median = errors[errors.len() / 2];
        println!("{name} {precision:?} losses: {median:.1e}");
        assert!(median <= bounds.losses, "{name} losses: {errors:?}");
    }
}

const FP32: Bounds =
    Bounds { logits: 2e-6, gradients: 4e-6, losses: 1e-6, norms: 1e-6, final_weights: 6e-5 };
const FP16: Bounds =
    Bounds { logits: 2e-3, gradients: 4e-3, losses: 2e-4, norms: 2e-3, final_weights: 2.5e-2 };

fn fp32_is_within_its_rounding(target: &Target) {
    compare(target, Precision::Fp32, FP32, &[1.0]);
}

fn fp16_is_within_its_rounding(target: &Target) {
    compare(target, Precision::Fp16, FP16, &[1024.0, 1100.0, 1200.0, 1300.0, 1400.0]);
}
