//! Scaling, skipping, clipping and accumulation.

use std::collections::HashMap;

use burn::module::{Module, Param};
use burn::tensor::{Device, Tensor};
use burn_lowbit::*;

use crate::support::*;

on_every_backend!(
    clipping_is_by_global_norm_at_any_loss_scale,
    a_norm_whose_square_is_beyond_fp32_still_clips,
    one_bad_element_skips_the_whole_step,
    micro_batches_are_averaged,
    steps_copy_nothing_unless_the_module_is_shared,
);

#[derive(Module, Debug)]
struct Pair {
    matrix: Param<Tensor<2>>,
    vector: Param<Tensor<1>>,
}

fn pair(len: usize, config: &LowbitConfig, device: &Device) -> (Pair, Lowbit) {
    let device = device.clone().autodiff();
    let matrix = Param::from_tensor(Tensor::ones([1, len], &device));
    config.init(Pair { matrix, vector: Param::from_tensor(Tensor::ones([len], &device)) }).unwrap()
}

/// One step on the given gradients, which are multiplied by the loss scale here.
fn step(
    module: Pair,
    optimizer: &mut Lowbit,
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

fn saved(optimizer: &Lowbit) -> HashMap<String, burn::tensor::TensorData> {
    optimizer.state_tensors().map(|(name, tensor)| (name, tensor.to_data())).collect()
}

fn clipping_is_by_global_norm_at_any_loss_scale(target: &Target) {
    let cases =
        [([300.0, 0.0], [1.0, 0.0]), ([3.0, 4.0], [0.6, 0.8]), ([0.375, 0.5], [0.375, 0.5])];
    for (grads, clipped) in cases {
        for scale in [0.25, 1.0, 128.0] {
            // With beta_1 = 0, the first moment is the gradient that the update saw.
            let config = LowbitConfig::new(AdamConfig::new().with_beta_1(0.0))
                .with_precision(Precision::Fp16)
                .with_loss_scale(Some(LossScalerConfig::fixed(scale)))
                .with_clip_norm(Some(1.0));
            let (module, mut optimizer) = pair(1, &config, &target.device);
            let (_, report) = step(module, &mut optimizer, &grads[..1], &grads[1..]);
            let gradient_norm = f64::from(grads[0].hypot(grads[1]));
            assert_eq!(report.outcome, StepOutcome::Applied { gradient_norm, copied: 0 });
            let state = saved(&optimizer);
            let seen = ["matrix.moments", "vector.moments"].map(|name| floats(&state[name])[0]);
            assert_close(&seen, &clipped, 1e-6, "clipped gradients");
        }
    }
}

fn a_norm_whose_square_is_beyond_fp32_still_clips(target: &Target) {
    let config = LowbitConfig::new(AdamConfig::new().with_beta_1(0.0)).with_clip_norm(Some(1.0));
    let (module, mut optimizer) = pair(1, &config, &target.device);
    step(module, &mut optimizer, &[1.2e19], &[1.6e19]);
    let state = saved(&optimizer);
    let seen = ["matrix.moments", "vector.moments"].map(|name| floats(&state[name])[0]);
    assert_close(&seen, &[0.6, 0.8], 1e-6, "clipped gradients");
}

fn one_bad_element_skips_the_whole_step(target: &Target) {
    for &dtype in target.dtypes {
        for fault in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let scaler = LossScalerConfig::new().with_initial(4.0).with_hysteresis(1);
            let config = LowbitConfig::new(AdamConfig::new())
                .with_precision(precision(dtype))
                .with_loss_scale(Some(scaler));
            let (module, mut optimizer) = pair(4097, &config, &target.device);
            let (good, mut bad) = (noise(4097, 1), noise(4097, 2));
            bad[4096] = fault;
            let (module, _) = step(module, &mut optimizer, &good, &good);
            let snapshot = |module: &Pair, optimizer: &Lowbit| {
                let weights = (values(&module.matrix.val()), values(&module.vector.val()));
                (weights, saved(optimizer), optimizer.updates(), optimizer.header().parameters)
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
        let config = LowbitConfig::new(AdamConfig::new())
            .with_precision(Precision::Fp16)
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

fn steps_copy_nothing_unless_the_module_is_shared(target: &Target) {
    let config = LowbitConfig::new(AdamConfig::new()).with_precision(Precision::Fp16);
    let (module, mut optimizer) = pair(4096, &config, &target.device);
    let grad = [0.01; 4096];
    let (module, report) = step(module, &mut optimizer, &grad, &grad);
    assert!(matches!(report.outcome, StepOutcome::Applied { copied: 0, .. }), "{report:?}");
    let (_, report) = step(module.clone(), &mut optimizer, &grad, &grad);
    assert!(matches!(report.outcome, StepOutcome::Applied { copied: 2, .. }), "{report:?}");
}
