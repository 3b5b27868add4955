//! Muon, against PyTorch's from `fixtures/make_muon.py`.

use burn::module::{Module, Param, ParamGroup};
use burn::nn::conv::{Conv1d, Conv1dConfig};
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_lowbit::*;

use crate::support::*;

on_every_backend!(
    four_steps_match_pytorch,
    an_overflow_changes_nothing_and_a_loss_scale_no_bit,
    fused_matrices_move_as_they_would_alone
);

/// A matrix that is given its gradients.
struct Matrix {
    weight: Param<Tensor<2>>,
    optimizer: Lowbit,
}

impl Matrix {
    fn new(config: &LowbitConfig, start: Tensor<2>) -> Self {
        let (weight, optimizer) = config.init(Param::from_tensor(start.autodiff())).unwrap();
        Self { weight, optimizer }
    }

    fn step(mut self, grad: &[f32]) -> (Self, StepReport) {
        let (weight, scale) = (self.weight, self.optimizer.scaler().scale() as f32);
        let scaled: Vec<_> = grad.iter().map(|x| x * scale).collect();
        let mut sums = self.optimizer.begin_step(1);
        sums.add(&weight, tensor(&scaled, weight.dims(), weight.dtype(), &weight.device().inner()));
        let (weight, report) = self.optimizer.step(0.01, weight, sums).unwrap();
        (Self { weight, ..self }, report)
    }

    fn run<'a>(self, grads: impl IntoIterator<Item = &'a [f32]>) -> Self {
        grads.into_iter().fold(self, |matrix, grad| {
            let (matrix, StepReport { outcome, .. }) = matrix.step(grad);
            assert!(matches!(outcome, StepOutcome::Applied { copied: 0, .. }), "{outcome:?}");
            matrix
        })
    }

    fn stored(&self) -> (Vec<f32>, Vec<TensorData>) {
        let state = self.optimizer.state_tensors().map(|(_, tensor)| tensor.to_data());
        (values(&self.weight.val()), state.collect())
    }
}

fn quantized(rule: MuonConfig, dtype: DType) -> LowbitConfig {
    let config = LowbitConfig::new(rule).with_min_quantized_len(0).with_precision(precision(dtype));
    config.with_loss_scale(Some(LossScalerConfig::fixed(4.0)))
}

fn four_steps_match_pytorch(target: &Target) {
    let fixture = fixture("muon");
    let [start, grads] = ["start", "gradients"].map(|name| floats(&fixture[name]));
    let movement = |config: LowbitConfig, shape| {
        let matrix = Matrix::new(&config, tensor(&start, shape, DType::F32, &target.device));
        let (weight, state) = matrix.run(grads.chunks(start.len())).stored();
        let has_master = config.weights == WeightFormat::Master;
        let end = if has_master { floats(&state[0]) } else { weight };
        Vec::from_iter(end.iter().zip(&start).map(|(end, start)| end - start))
    };
    let usual = MuonConfig::new();
    let original = usual.with_momentum(0.5).with_nesterov(false).with_ns_steps(3);
    let original = original.with_weight_decay(2.0).with_match_rms_adamw(false);
    for (name, rule, shape) in
        [("wide", usual, [8, 24]), ("tall", usual, [24, 8]), ("original", original, [24, 8])]
    {
        let ours = movement(LowbitConfig::new(rule), shape);
        assert_close(&ours, &floats(&fixture[&format!("{name}_fp32")]), 1e-5, name);
        assert_close(&ours, &floats(&fixture[name]), 4e-2, name);
    }
    // With 8-bit momentum, and products in 16 bits.
    for &dtype in &target.dtypes[1..] {
        let ours = movement(quantized(usual, dtype).with_weights(WeightFormat::Master), [24, 8]);
        let bound = if dtype == DType::F16 { 2e-2 } else { 8e-2 };
        assert_close(&ours, &floats(&fixture["tall_fp32"]), bound, &format!("{dtype:?}"));
    }
}

fn an_overflow_changes_nothing_and_a_loss_scale_no_bit(target: &Target) {
    let grads = [1, 2].map(|seed| noise(192, seed));
    let begin = |scale| {
        let scale = Some(LossScalerConfig::fixed(scale));
        let config = quantized(MuonConfig::new(), DType::F16).with_loss_scale(scale);
        Matrix::new(&config, random([24, 8], 0, DType::F32, &target.device)).run([&*grads[0]])
    };
    let matrix = begin(1024.0);
    let before = matrix.stored();
    let (matrix, report) = matrix.step(&[&[f32::INFINITY], &grads[1][1..]].concat());
    assert!(matches!(report.outcome, StepOutcome::Skipped { .. }) && matrix.stored() == before);
    assert!(matrix.run([&*grads[1]]).stored() == begin(1.0).run([&*grads[1]]).stored());
}

fn fused_matrices_move_as_they_would_alone(target: &Target) {
    let config = LowbitConfig::new(MuonConfig::new());
    let moved = |config: &LowbitConfig, grad: &[f32]| {
        let zeros = Tensor::zeros([grad.len() / 8, 8], &target.device);
        Matrix::new(config, zeros).run([grad]).stored().0
    };
    let grad = noise(24 * 8, 1);
    for runs in [[2, 1, 1], [16, 8, 0]] {
        let group = Group::new(ParamGroup::all()).with_fused_rows(Some(runs));
        let (fused, mut start) = (moved(&config.clone().with_group(group), &grad), 0);
        for run in runs.into_iter().filter(|&run| run > 0) {
            let part = |all: &[f32]| -> Vec<f32> {
                let turns = all.chunks(8 * runs.iter().sum::<usize>());
                turns.flat_map(|turn| &turn[8 * start..][..8 * run]).copied().collect()
            };
            assert_close(&part(&fused), &moved(&config, &part(&grad)), 1e-5, "a part");
            start += run;
        }
    }
}

#[test]
fn a_gradient_of_zeros_only_decays_a_matrix() {
    let ones = Tensor::ones([4, 4], &Device::flex());
    let matrix = Matrix::new(&LowbitConfig::new(MuonConfig::new()), ones).run([&[0.0; 16][..]]);
    assert_eq!(matrix.stored().0, [0.999; 16]);
}

#[derive(Module, Debug)]
struct Mixed {
    tokens: Embedding,
    filter: Conv1d,
    hidden: Linear,
}

fn mixed() -> Mixed {
    let device = Device::flex().autodiff();
    Mixed {
        tokens: EmbeddingConfig::new(16, 8).init(&device),
        filter: Conv1dConfig::new(8, 4, 3).init(&device),
        hidden: LinearConfig::new(4, 6).init(&device),
    }
}

#[test]
fn vectors_and_tables_get_adamw_and_a_filter_is_a_matrix() {
    let (model, mut optimizer) = LowbitConfig::new(MuonConfig::new()).init(mixed()).unwrap();
    let mut parameters = optimizer.header().parameters;
    parameters.retain(|_, saved| saved.as_ref().unwrap().rule.as_deref() == Some("AdamW"));
    assert_eq!(Vec::from_iter(parameters.keys()), ["filter.bias", "hidden.bias", "tokens.weight"]);

    let (start, grad) = (model.filter.weight.val().inner().reshape([4, 24]), noise(96, 1));
    let alone = Matrix::new(&LowbitConfig::new(MuonConfig::new()), start * 1.0).run([&*grad]);
    let mut sums = optimizer.begin_step(1);
    sums.add(&model.filter.weight, tensor(&grad, [4, 8, 3], DType::F32, &Device::flex()));
    let (model, _) = optimizer.step(0.01, model, sums).unwrap();
    assert_eq!(values(&model.filter.weight.val()), alone.stored().0);
}

#[test]
fn rows_that_do_not_make_whole_turns_are_refused() {
    for runs in [[2, 1, 0], [0; 3], [usize::MAX; 3]] {
        let group = Group::new(ParamGroup::from_path("hidden.weight")).with_fused_rows(Some(runs));
        let error =
            LowbitConfig::new(MuonConfig::new()).with_group(group).init(mixed()).unwrap_err();
        assert!(error.to_string().contains("`hidden.weight` has 4 rows"), "{error}");
    }
}

/// The momentum of these gradients would be lost beside a weight of 1, and Muon's update is not.
#[test]
fn the_monitor_reads_the_momentum_and_the_real_size_of_an_update() {
    let monitor = Some(MonitorConfig::new().with_interval(1));
    let config = quantized(MuonConfig::new(), DType::F32).with_monitor(monitor);
    let grad = Vec::from_iter(noise(4096, 1).iter().map(|x| x * 1e-6));
    let matrix = Matrix::new(&config, Tensor::ones([64, 64], &Device::flex())).run([&*grad]);
    let reading = matrix.step(&grad).1.reading.unwrap().tensors.remove(0);
    assert_eq!(reading.lost_updates, Some(0.0));
    assert!(
        reading.first_moment_error.is_some_and(|it| (0.003..0.015).contains(&it)),
        "{reading:?}"
    );
}
