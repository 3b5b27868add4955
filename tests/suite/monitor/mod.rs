//! Precision monitoring.

mod gradients;
mod rounding;
mod warnings;

use burn::module::Param;
use burn::tensor::{Device, Tensor};
use burn_lowbit::*;
use lowbit_kernels::RandomKey;

use crate::modules::{Network, config, train};
use crate::support::*;

on_every_backend!(monitoring_changes_no_bit_and_shares_no_tensor);

/// Standard normal values.
fn normal(len: usize, seed: u64) -> Vec<f32> {
    let uniform = |i| ((RandomKey::new(seed).bits(i) >> 11) + 1) as f64 / 2f64.powi(53);
    let draw = |i| {
        (-2.0 * uniform(2 * i).ln()).sqrt() * (std::f64::consts::TAU * uniform(2 * i + 1)).cos()
    };
    (0..len as u64).map(|i| draw(i) as f32).collect()
}

fn times(values: Vec<f32>, factor: f32) -> Vec<f32> {
    values.into_iter().map(|value| value * factor).collect()
}

/// AdamW in FP16, read at every step.
fn watched(loss_scale: LossScalerConfig) -> LowbitConfig {
    LowbitConfig::new(AdamWConfig::new())
        .with_precision(Precision::Fp16)
        .with_loss_scale(Some(loss_scale))
        .with_monitor(Some(MonitorConfig::new().with_interval(1)))
}

/// Vectors, named `0`, `1` and so on, that are given their gradients.
struct Vectors {
    module: Vec<Param<Tensor<1>>>,
    optimizer: Lowbit,
}

impl Vectors {
    fn new(config: &LowbitConfig, weights: &[Vec<f32>]) -> Self {
        let device = Device::flex().autodiff();
        let param =
            |weight: &Vec<f32>| Param::from_tensor(Tensor::from_floats(&weight[..], &device));
        let (module, optimizer) = config.init(weights.iter().map(param).collect()).unwrap();
        Self { module, optimizer }
    }

    /// The gradients are multiplied by the loss scale here, and then rounded.
    fn step(&mut self, lr: f64, grads: &[Vec<f32>]) -> StepReport {
        let mut sums = self.optimizer.begin_step(1);
        for (param, grad) in self.module.iter().zip(grads) {
            let scaled = times(grad.clone(), self.optimizer.scaler().scale() as f32);
            sums.add(param, tensor(&scaled, [grad.len()], param.dtype(), &Device::flex()));
        }
        let report;
        (self.module, report) =
            self.optimizer.step(lr, std::mem::take(&mut self.module), sums).unwrap();
        report
    }
}

fn monitoring_changes_no_bit_and_shares_no_tensor(target: &Target) {
    let trained = |monitor: Option<MonitorConfig>| {
        let config = config(Precision::Fp16).with_monitor(monitor);
        let (network, mut optimizer) = config.init(Network::new(16, &target.device)).unwrap();
        let (network, losses) = train(network, &mut optimizer, 0..12);
        let mut sums = optimizer.begin_step(1);
        sums.backward(
            &network,
            network.loss(random(
                [32, 8],
                0,
                burn::tensor::DType::F32,
                &target.device.clone().autodiff(),
            )),
        );
        let (network, report) = optimizer.step(0.01, network, sums).unwrap();
        assert!(matches!(report.outcome, StepOutcome::Applied { copied: 0, .. }), "{report:?}");
        assert_eq!(report.reading.map(|reading| reading.tensors.len()), monitor.map(|_| 6));
        let state: Vec<_> = optimizer.state_tensors().map(|(_, tensor)| tensor.to_data()).collect();
        (losses, network.weights(), state, optimizer.scaler().state())
    };
    let monitor = MonitorConfig::new().with_interval(1).with_sample_len(64);
    assert!(trained(Some(monitor)) == trained(None));
}

#[test]
fn readings_come_early_then_at_the_interval_and_count_the_skips_between() {
    let config = watched(LossScalerConfig::fixed(1.0));
    let config = config.with_monitor(Some(MonitorConfig::new().with_interval(25)));
    let mut vectors = Vectors::new(&config, &[vec![1.0]]);
    let mut step = |step| {
        let grad = if [1, 12, 13].contains(&step) { f32::NAN } else { 1.0 };
        let reading = vectors.step(0.01, &[vec![grad]]).reading?;
        Some((step, reading.update, reading.skipped))
    };
    let readings: Vec<_> = (1..=60).filter_map(&mut step).collect();
    assert_eq!(readings, [(2, 1, 1), (11, 10, 0), (28, 25, 2), (53, 50, 0)]);
}

#[test]
fn monitor_settings_out_of_range_are_refused_by_name() {
    let monitor = MonitorConfig::new();
    for (name, monitor) in [
        ("interval", monitor.with_interval(0)),
        ("sample_len", monitor.with_sample_len(0)),
        ("max_update_error", monitor.with_max_update_error(f64::NAN)),
        ("max_underflow", monitor.with_max_underflow(25.0)),
    ] {
        let error = config(Precision::Fp16).with_monitor(Some(monitor)).validate().unwrap_err();
        assert!(error.to_string().starts_with(&format!("`{name}`")), "{error}");
    }
}
