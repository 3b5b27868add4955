//! Scaling, skipping, clipping and accumulation.

use std::collections::HashMap;

use burn::module::{Module, Param};
use burn::tensor::{DType, Device, Tensor};
use burn_lowbit::*;

use crate::support::*;

on_every_backend!(
    clipping_is_by_global_norm_at_any_loss_scale,
    one_bad_element_skips_the_whole_step,
    micro_batches_are_averaged,
    decay_spares_vectors,
    steps_copy_nothing_unless_the_module_is_shared,
);

#[derive(Module, Debug)]
struct Pair {
    matrix: Param<Tensor<2>>,
    vector: Param<Tensor<1>>,
}

pub fn precision(dtype: DType) -> Precision {
    [Precision::Fp32, Precision::Fp16, Precision::Bf16]
        .into_iter()
        .find(|p| p.dtype() == dtype)
        .unwrap()
}

fn pair(len: usize, config: &MixedPrecisionConfig, device: &Device) -> (Pair, MixedPrecision) {
    let device = device.clone().autodiff();
    let matrix = Param::from_tensor(Tensor::ones([1, len], &device));
    config.init(Pair { matrix, vector: Param::from_tensor(Tensor::ones([len], &device)) }).unwrap()
}

/// One step on the given gradients, which are multiplied by the loss scale here.
fn step(
    module: Pair,
    optimizer: &mut MixedPrecision,
    matrix: &[f32],
    vector: &[f32],
) -> (Pair, StepReport) {
    let (device, dtype, len) =
        (module.matrix.device().inner(), module.matrix.dtype(), matrix.len());
    let scaled = |grad: &[f32]| {
        grad.iter().map(|g| g * optimizer.scaler().scale() as f32).collect::<Vec<_>>()
    };
    let mut sums = optimizer.begin_step(1);
    sums.add(&module.matrix, tensor(&scaled(matrix), [1, len], dtype, &device));
    sums.add(&module.vector, tensor(&scaled(vector), [len], dtype, &device));
    optimizer.step(0.1, module, sums).unwrap()
}

fn saved(optimizer: &MixedPrecision) -> HashMap<String, burn::tensor::TensorData> {
    optimizer.state_tensors().map(|(name, tensor)| (name, tensor.to_data())).collect()
}

fn clipping_is_by_global_norm_at_any_loss_scale(target: &Target) {
    let cases =
        [([300.0, 0.0], [1.0, 0.0]), ([3.0, 4.0], [0.6, 0.8]), ([0.375, 0.5], [0.375, 0.5])];
    for (grads, clipped) in cases {
        for scale in [0.25, 1.0, 128.0] {
            // With beta_1 = 0, the first moment is the gradient that the update saw.
            let config =
                MixedPrecisionConfig::new(Precision::Fp16, AdamConfig::new().with_beta_1(0.0))
                    .with_loss_scale(Some(LossScalerConfig::fixed(scale)))
                    .with_clip_norm(Some(1.0));
            let (module, mut optimizer) = pair(1, &config, &target.device);
            let (_, report) = step(module, &mut optimizer, &grads[..1], &grads[1..]);
            let gradient_norm = f64::from(grads[0].hypot(grads[1]));
            assert_eq!(report.outcome, StepOutcome::Applied { gradient_norm, copied: 0 });
            let state = saved(&optimizer);
            let seen = ["matrix.first", "vector.first"].map(|name| floats(&state[name])[0]);
            assert_close(&seen, &clipped, 1e-6, "clipped gradients");
        }
    }
}

fn one_bad_element_skips_the_whole_step(target: &Target) {
    for &dtype in target.dtypes {
        for fault in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let scaler = LossScalerConfig::new().with_initial(4.0).with_hysteresis(1);
            let config = MixedPrecisionConfig::new(precision(dtype), AdamConfig::new())
                .with_loss_scale(Some(scaler));
            let (module, mut optimizer) = pair(4097, &config, &target.device);
            let (good, mut bad) = (noise(4097, 1), noise(4097, 2));
            bad[4096] = fault;
            let (module, _) = step(module, &mut optimizer, &good, &good);
            let snapshot = |module: &Pair, optimizer: &MixedPrecision| {
                let weights = (values(&module.matrix.val()), values(&module.vector.val()));
                (
                    weights,
                    saved(optimizer),
                    optimizer.updates(),
                    optimizer.counters().parameter_updates,
                )
            };
            let before = snapshot(&module, &optimizer);
            let (module, report) = step(module, &mut optimizer, &good, &bad);
            assert_eq!(report.outcome, StepOutcome::Skipped { parameter: "vector".into() });
            assert!(snapshot(&module, &optimizer) == before);
            assert_eq!(optimizer.scaler().scale(), 2.0);
        }
    }
}

fn micro_batches_are_averaged(target: &Target) {
    // In FP16, 2048 + 1 is 2048: only FP32 sums keep the second term.
    for (fp32, sum) in [(false, 2048.0), (true, 2049.0)] {
        let config = MixedPrecisionConfig::new(Precision::Fp16, AdamConfig::new())
            .with_loss_scale(Some(LossScalerConfig::fixed(2.0)))
            .with_fp32_gradients(fp32);
        let (module, mut optimizer) = pair(1, &config, &target.device);
        let mut sums = optimizer.begin_step(2);
        for factor in [2048, 1] {
            sums.backward(&module, module.vector.val() * factor);
        }
        assert_eq!(values(&sums.unscaled(&module.vector).unwrap()), [sum / 2.0]);
        let (module, report) = optimizer.step(0.5, module, sums).unwrap();
        assert_eq!(report.loss, 1024.5);
        assert_eq!([values(&module.vector.val()), values(&module.matrix.val())], [[0.5], [1.0]]);
    }
}

fn decay_spares_vectors(target: &Target) {
    let config =
        MixedPrecisionConfig::new(Precision::Fp32, AdamConfig::new().with_weight_decay(0.5));
    let (module, mut optimizer) = pair(1, &config, &target.device);
    let (module, _) = step(module, &mut optimizer, &[1.0], &[1.0]);
    let weights = [values(&module.matrix.val())[0], values(&module.vector.val())[0]];
    assert_close(&weights, &[0.85, 0.9], 1e-6, "weights");
}

fn steps_copy_nothing_unless_the_module_is_shared(target: &Target) {
    let config = MixedPrecisionConfig::new(Precision::Fp16, AdamConfig::new());
    let (module, mut optimizer) = pair(4096, &config, &target.device);
    let grad = [0.01; 4096];
    let (module, report) = step(module, &mut optimizer, &grad, &grad);
    assert!(matches!(report.outcome, StepOutcome::Applied { copied: 0, .. }), "{report:?}");
    let (_, report) = step(module.clone(), &mut optimizer, &grad, &grad);
    assert!(matches!(report.outcome, StepOutcome::Applied { copied: 2, .. }), "{report:?}");
}

#[test]
fn master_weights_keep_updates_too_small_for_16_bits() {
    let config = MixedPrecisionConfig::new(Precision::Bf16, AdamConfig::new());
    let (mut module, mut optimizer) = pair(1, &config, &Device::flex());
    for _ in 0..100 {
        let mut sums = optimizer.begin_step(1);
        sums.backward(&module, module.vector.val());
        (module, _) = optimizer.step(1.0 / 1600.0, module, sums).unwrap();
    }
    assert_eq!(values(&module.vector.val()), [0.9375]);
}

#[test]
fn a_parameter_in_two_places_is_stepped_once() {
    let shared = Param::from_tensor(Tensor::<1>::ones([1], &Device::flex().autodiff()));
    let config = MixedPrecisionConfig::new(Precision::Bf16, AdamConfig::new());
    let (mut module, mut optimizer) = config.init(vec![shared.clone(), shared]).unwrap();
    for expected in [0.75, 0.5] {
        let mut sums = optimizer.begin_step(1);
        sums.backward(&module, module[0].val() + module[1].val() * 2);
        let report;
        (module, report) = optimizer.step(0.25, module, sums).unwrap();
        assert!(matches!(report.outcome, StepOutcome::Applied { gradient_norm: 3.0, .. }));
        assert_eq!([values(&module[0].val()), values(&module[1].val())], [[expected]; 2]);
    }
}

#[test]
fn state_that_does_not_fit_is_refused_by_name() {
    let build = |len, format| {
        let config =
            MixedPrecisionConfig::new(Precision::Fp16, AdamConfig::new().with_state(format));
        pair(len, &config, &Device::flex()).1
    };
    let original = build(4096, StateFormat::Dynamic8);
    let (counters, tensors) = (original.counters(), saved(&original));
    let refusal = |optimizer: MixedPrecision| {
        optimizer.restore(&counters, |name| tensors.get(name).cloned()).unwrap_err().to_string()
    };
    assert_eq!(
        refusal(build(4096, StateFormat::Float32)),
        "optimizer state `matrix.first` is missing"
    );
    assert_eq!(
        refusal(build(5000, StateFormat::Dynamic8)),
        "optimizer state `matrix.master` is F32 [4096], and should be F32 [5000]"
    );
}

#[test]
fn a_step_without_gradients_is_an_error() {
    let config = MixedPrecisionConfig::new(Precision::Fp32, AdamConfig::new());
    let (module, mut optimizer) = pair(1, &config, &Device::flex());
    let sums = optimizer.begin_step(1);
    assert_eq!(optimizer.step(0.1, module, sums).unwrap_err(), Error::NoGradients);
}
