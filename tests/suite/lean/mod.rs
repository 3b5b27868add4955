//! Factored second moments and INT8 weights, against plain references in FP64.

mod products;
mod saving;

use burn::module::ParamGroup;
use burn::tensor::{DType, Device, TensorData};
use burn_lowbit::monitor::Remedy;
use burn_lowbit::nn::{Linear, Weight};
use burn_lowbit::optim::RuleConfig;
use burn_lowbit::*;

use crate::support::*;

on_every_backend!(
    factored_adam_follows_its_formula,
    int8_weights_follow_floats_as_their_rows_grow_and_shrink,
    the_carry_keeps_what_any_rule_does_to_floats,
    an_overflow_changes_nothing,
);

/// Two bands of rows, and columns that fill no word.
const ROWS: usize = 70;
const COLUMNS: usize = 13;
const BETAS: [f64; 2] = [0.8, 0.9];
const DECAY: f64 = 0.1;

fn factored() -> LowbitConfig {
    let rule =
        AdamWConfig::new().with_beta_1(BETAS[0]).with_beta_2(BETAS[1]).with_weight_decay(DECAY);
    LowbitConfig::new(rule).with_min_quantized_len(0).with_second_moment(SecondMoment::Factored)
}

fn lean() -> LowbitConfig {
    factored().with_weights(WeightFormat::Int8)
}

/// A layer that is given its gradients.
struct Layer {
    linear: Linear,
    optimizer: Lowbit,
}

impl Layer {
    fn new(config: &LowbitConfig, start: &[f32], device: &Device) -> Self {
        let values =
            tensor(start, [start.len() / COLUMNS, COLUMNS], DType::F32, &device.clone().autodiff());
        let (linear, optimizer) =
            config.init(Linear::new(burn::module::Param::from_tensor(values), None)).unwrap();
        Self { linear, optimizer }
    }

    fn try_step(mut self, lr: f64, grad: &[f32]) -> (Self, StepReport) {
        let (param, scale) = (self.linear.weight().param(), self.optimizer.scaler().scale() as f32);
        let scaled: Vec<_> = grad.iter().map(|x| x * scale).collect();
        let mut sums = self.optimizer.begin_step(1);
        sums.add(
            param,
            tensor(
                &scaled,
                [grad.len() / COLUMNS, COLUMNS],
                param.dtype(),
                &param.device().inner(),
            ),
        );
        let (linear, report) = self.optimizer.step(lr, self.linear, sums).unwrap();
        (Self { linear, ..self }, report)
    }

    fn step(self, lr: f64, grad: &[f32]) -> Self {
        let (layer, StepReport { outcome, .. }) = self.try_step(lr, grad);
        assert!(matches!(outcome, StepOutcome::Applied { copied: 0, .. }), "{outcome:?}");
        layer
    }

    fn weights(&self) -> Vec<f32> {
        match self.linear.weight().int8() {
            Some(codes) => values(&codes.dequantize(DType::F32)),
            None => values(&self.linear.weight().param().val()),
        }
    }

    fn state(&self) -> Vec<TensorData> {
        self.optimizer.state_tensors().map(|(_, tensor)| tensor.to_data()).collect()
    }

    /// The weights plus their carries, as docs/formats.md lays those out.
    fn goals(&self) -> Vec<f32> {
        let [.., carry, scales] = &self.state()[..] else { panic!("it has no carry") };
        let rows = carry.as_bytes().chunks(64).zip(floats(scales));
        let carries = rows.flat_map(|(row, scale)| {
            row[..COLUMNS].iter().map(move |&it| f32::from(it as i8) * scale)
        });
        self.weights().iter().zip(carries).map(|(weight, carry)| weight + carry).collect()
    }

    /// The largest difference between `ours` and `expected`, in steps of the codes.
    fn steps_between(&self, ours: &[f32], expected: &[f32]) -> f32 {
        let scales = values(&self.linear.weight().int8().unwrap().scales());
        let steps = ours
            .iter()
            .zip(expected)
            .enumerate()
            .map(|(i, (a, b))| (a - b).abs() / scales[i / COLUMNS].max(1e-30));
        steps.max_by(f32::total_cmp).unwrap()
    }
}

/// Rows and columns of very different sizes, one unused row, and one element that stands out.
fn gradient(step: u64) -> Vec<f32> {
    let size = |i: usize| 0.5f32.powi((i / COLUMNS % 5 + i % COLUMNS % 4) as i32) / 16.0;
    let mut grad: Vec<_> =
        noise(ROWS * COLUMNS, step).iter().enumerate().map(|(i, x)| x * size(i)).collect();
    grad[COLUMNS..2 * COLUMNS].fill(0.0);
    grad[4 * COLUMNS + 3] = 0.25;
    grad
}

/// The running means of squares by row and by column.
#[derive(Default)]
struct Marginals {
    means: Vec<f64>,
    count: i32,
}

impl Marginals {
    fn normalize(&mut self, grad: &[f32], factor: f64) -> Vec<f64> {
        let grad: Vec<_> = grad.iter().map(|&x| f64::from(x) * factor).collect();
        self.means.resize(ROWS + COLUMNS, 0.0);
        self.means.iter_mut().for_each(|mean| *mean *= BETAS[1]);
        for (i, x) in grad.iter().enumerate() {
            self.means[i / COLUMNS] += (1.0 - BETAS[1]) * x * x / COLUMNS as f64;
            self.means[ROWS + i % COLUMNS] += (1.0 - BETAS[1]) * x * x / ROWS as f64;
        }
        self.count += 1;
        let bias = 1.0 - BETAS[1].powi(self.count);
        let (root, bound) =
            (|mean: f64| (mean / bias).sqrt() + 1e-8, 3.0 * (bias / (1.0 - BETAS[1])).sqrt());
        let all = root(self.means[..ROWS].iter().sum::<f64>() / ROWS as f64);
        let divisor =
            |i: usize| root(self.means[i / COLUMNS]) * root(self.means[ROWS + i % COLUMNS]) / all;
        grad.iter().enumerate().map(|(i, x)| (x / divisor(i)).clamp(-bound, bound)).collect()
    }
}

fn narrow(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&x| x as f32).collect()
}

fn factored_adam_follows_its_formula(target: &Target) {
    let (start, lr, clip) = (noise(ROWS * COLUMNS, 0), 0.05, 0.1);
    let mut expected: Vec<_> = start.iter().map(|&x| f64::from(x)).collect();
    let (mut marginals, mut firsts) = (Marginals::default(), vec![0.0; start.len()]);
    for step in 1..=5 {
        let norm = gradient(step).iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt();
        let directions = marginals.normalize(&gradient(step), clip / (norm + 1e-6));
        for ((weight, first), direction) in expected.iter_mut().zip(&mut firsts).zip(directions) {
            *first = BETAS[0] * *first + (1.0 - BETAS[0]) * direction;
            *weight =
                *weight * (1.0 - lr * DECAY) - lr * *first / (1.0 - BETAS[0].powi(step as i32));
        }
    }
    let config =
        factored().with_clip_norm(Some(clip)).with_loss_scale(Some(LossScalerConfig::fixed(256.0)));
    for (dtype, state, bound) in
        [(DType::F32, StateFormat::Float32, 1e-6), (DType::F16, StateFormat::LogSpan8, 3e-3)]
    {
        let config = config.clone().with_precision(precision(dtype)).with_state(state);
        let layer = (1..=5).fold(Layer::new(&config, &start, &target.device), |it, step| {
            it.step(lr, &gradient(step))
        });
        assert_close(&layer.weights(), &narrow(&expected), bound, &format!("{dtype:?}"));
    }
}

fn int8_weights_follow_floats_as_their_rows_grow_and_shrink(target: &Target) {
    // Rows from far below an update's size to far above it, and one of zeros.
    let size = |row: usize| if row == 7 { 0.0 } else { 4f32.powi(row as i32 % 6) / 512.0 };
    let start: Vec<_> =
        noise(ROWS * COLUMNS, 0).iter().enumerate().map(|(i, x)| x * size(i / COLUMNS)).collect();
    let mut layer = Layer::new(
        &lean()
            .with_precision(Precision::Fp16)
            .with_loss_scale(Some(LossScalerConfig::fixed(256.0))),
        &start,
        &target.device,
    );
    assert_within(layer.steps_between(&layer.goals(), &start), 0.005, "the first carry");

    let mut goals: Vec<_> = start.iter().map(|&x| f64::from(x)).collect();
    let (mut weights, mut marginals, lr) = (goals.clone(), Marginals::default(), 0.002);
    let mut widest = vec![0.0f32; ROWS];
    // There and back, and then with no gradient.
    for step in 0..60 {
        let sign = [1.0, -1.0, 0.0, 0.0][step / 15];
        let grad: Vec<_> = gradient(step as u64 % 3).iter().map(|x| x * sign).collect();
        layer = layer.step(lr, &grad);
        for ((goal, weight), direction) in
            goals.iter_mut().zip(&mut weights).zip(marginals.normalize(&grad, 1.0))
        {
            *goal = *goal * (1.0 - lr * DECAY) - lr * direction;
            *weight = BETAS[0] * *weight * (1.0 - lr * DECAY) + (1.0 - BETAS[0]) * *goal;
        }
        if step == 14 {
            assert_within(
                layer.steps_between(&layer.weights(), &narrow(&weights)),
                2.5,
                "the lagging weights",
            );
            widest = values(&layer.linear.weight().int8().unwrap().scales());
        }
    }
    let scales = values(&layer.linear.weight().int8().unwrap().scales());
    assert!(
        widest[0] > 4.0 * size(0) / 127.0 && scales[0] < 0.75 * widest[0],
        "{} {}",
        widest[0],
        scales[0]
    );
    let errors =
        layer.goals().into_iter().zip(narrow(&goals)).map(|(ours, goal)| (ours - goal).abs());
    // Each rounding of a carry adds 0.41 of its step in the root mean square. This is five deviations of 60.
    let scatter = 5.0 * 0.41 * 60f32.sqrt() * size(5) / 127.0 / 254.0;
    assert_within(errors.max_by(f32::total_cmp).unwrap(), scatter, "the goals");
    // The lag has shrunk to a thousandth of four updates, which in the finest rows is still a step.
    let layer = (0..40).fold(layer, |layer, _| layer.step(lr, &[0.0; ROWS * COLUMNS]));
    assert_within(
        layer.steps_between(&layer.weights(), &layer.goals()),
        0.51,
        "the settled weights",
    );
}

fn the_carry_keeps_what_any_rule_does_to_floats(target: &Target) {
    let start = noise(ROWS * COLUMNS, 0);
    let plain = |rule: RuleConfig| LowbitConfig::new(rule).with_min_quantized_len(0);
    let configs = [plain(AdamWConfig::new().into()), plain(MuonConfig::new().into()), factored()];
    for config in configs.map(|config| config.with_state(StateFormat::Float32)) {
        let [floats, codes] = [WeightFormat::Master, WeightFormat::Int8].map(|format| {
            let layer = Layer::new(&config.clone().with_weights(format), &start, &target.device);
            (1..=4).fold(layer, |layer, step| layer.step(0.003, &gradient(step)))
        });
        assert_within(codes.steps_between(&codes.goals(), &floats.weights()), 0.02, "the goals");
        assert_within(codes.steps_between(&codes.weights(), &floats.weights()), 0.52, "the codes");
    }
}

fn an_overflow_changes_nothing(target: &Target) {
    for config in [factored(), lean(), lean().with_state(StateFormat::Float32)] {
        let config = config
            .with_precision(Precision::Fp16)
            .with_loss_scale(Some(LossScalerConfig::fixed(256.0)));
        let layer =
            Layer::new(&config, &noise(ROWS * COLUMNS, 0), &target.device).step(0.01, &gradient(1));
        let before = (layer.weights(), layer.state());
        let (layer, report) = layer.try_step(0.01, &[&[f32::INFINITY], &gradient(2)[1..]].concat());
        assert!(matches!(report.outcome, StepOutcome::Skipped { .. }));
        assert!((layer.weights(), layer.state()) == before);
    }
}

/// Rounding each step's weights stochastically would scatter them by about three steps.
#[test]
fn a_thousand_updates_of_a_hundredth_of_a_step_add_up_with_no_scatter() {
    let mut start = noise(ROWS * COLUMNS, 0).iter().map(|x| x * 0.8).collect::<Vec<_>>();
    start.iter_mut().step_by(COLUMNS).for_each(|peak| *peak = 1.0);
    let config = lean().with_group(Group::new(ParamGroup::all()).with_weight_decay(Some(0.0)));
    let (layer, lr) = (Layer::new(&config, &start, &Device::flex()), 0.01 / 127.0);
    let layer = (0..1000).fold(layer, |layer, _| layer.step(lr, &[1.0; ROWS * COLUMNS]));
    let expected: Vec<_> = start.iter().map(|x| x - 10.0 / 127.0).collect();
    assert_within(layer.steps_between(&layer.goals(), &expected), 0.2, "the goals");
    assert_within(layer.steps_between(&layer.weights(), &expected), 0.8, "the codes");
}

#[test]
fn the_monitor_finds_a_weight_that_outliers_flatten_and_the_noise_of_a_carry() {
    let config = lean().with_monitor(Some(MonitorConfig::new()));
    let read = |peak: f32, lr: f64| {
        let mut start = noise(ROWS * COLUMNS, 0);
        start.iter_mut().step_by(COLUMNS).for_each(|first| *first = peak);
        let (_, report) =
            Layer::new(&config, &start, &Device::flex()).try_step(lr, &[1.0; ROWS * COLUMNS]);
        (report.reading.unwrap().tensors.remove(0), report.warnings)
    };
    // The carry's step is a 254th of the weight's, and this update a tenth of that.
    let (reading, warnings) = read(1.0, 0.1 / 127.0 / 254.0);
    assert!(warnings.is_empty() && reading.weight_underflow.unwrap() < 0.02, "{reading:?}");
    assert_close(&[reading.carry_error.unwrap() as f32], &[3.0], 0.01, "the carry's noise");
    let (reading, warnings) = read(1000.0, 0.01);
    assert_eq!(reading.weight_underflow, Some(12.0 / 13.0));
    assert_eq!(
        (warnings[0].symptom, warnings[0].remedy),
        (Symptom::WeightUnderflow, Remedy::FloatWeights)
    );
}

#[test]
fn what_cannot_be_trained_in_int8_is_refused() {
    let device = Device::flex().autodiff();
    let error = lean().init(burn::nn::LinearConfig::new(64, 64).init(&device)).unwrap_err();
    assert!(error.to_string().contains("layers of `burn_lowbit::nn`"), "{error}");

    let Layer { linear, .. } = Layer::new(&lean(), &noise(ROWS * COLUMNS, 0), &device);
    let error = factored().init::<Weight>(linear.weight().clone()).unwrap_err();
    assert!(error.to_string().contains("is stored as codes"), "{error}");
}
