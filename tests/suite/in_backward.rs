//! The update in the backward pass: where it equals the default step, and where it cannot.

use burn::module::{Module, Param};
use burn::tensor::{DType, Device, Tensor};
use burn_lowbit::nn::{EmbeddingConfig, Weight};
use burn_lowbit::pass::{Executor, Schedule, Stage};
use burn_lowbit::*;
use neox_config::Model;
use neox_model::{GptNeoxConfig, RandomKey, TokenBatch};

use crate::model::{tiny_model, weights};
use crate::support::*;

on_every_backend!(
    a_stage_is_clipped_by_the_last_norm_or_the_norm_so_far,
    an_overflow_leaves_the_later_stages_updated_and_the_others_untouched,
);

/// Adds its weight times a slope to the loss, so that the slope is its gradient.
#[derive(Module, Debug)]
struct Term {
    weight: Param<Tensor<2>>,
    number: usize,
}

impl Stage<2> for Term {
    type Batch = [f32; 3];

    fn forward(&self, input: Option<Tensor<2>>, slopes: &[f32; 3]) -> Tensor<2> {
        input.into_iter().fold(self.weight.val() * slopes[self.number], |own, input| own + input)
    }
}

fn terms(device: &Device) -> Vec<Term> {
    let weight =
        || Param::from_tensor(Tensor::zeros([1, 1], (&device.clone().autodiff(), DType::F32)));
    (0..3).map(|number| Term { weight: weight(), number }).collect()
}

fn held(terms: &[Term]) -> Vec<f32> {
    terms.iter().flat_map(|term| values(&term.weight.val())).collect()
}

fn descent() -> LowbitConfig {
    LowbitConfig::new(SgdConfig::new().with_momentum(0.0))
}

/// A step of two equal micro batches at a rate of 1, of which the pass takes the first few.
fn try_step(
    optimizer: &mut Lowbit,
    terms: Vec<Term>,
    slopes: [f32; 3],
    micro_batches: usize,
) -> Result<(Vec<Term>, StepReport), Failed<Vec<Term>>> {
    let sums = optimizer.begin_step(2);
    let mut step = optimizer.step_in_backward(1.0, &terms, sums);
    let tasks =
        Schedule { stages: 3, micro_batches, recompute: Some(1), spared: 0 }.tasks_by_stage();
    let terms = Executor::default().run(terms, tasks, |_| slopes, &mut step);
    step.finish(terms)
}

fn step(optimizer: &mut Lowbit, terms: Vec<Term>, slopes: [f32; 3]) -> (Vec<Term>, StepReport) {
    try_step(optimizer, terms, slopes, 2).unwrap()
}

fn a_stage_is_clipped_by_the_last_norm_or_the_norm_so_far(target: &Target) {
    let config = descent().with_clip_norm(Some(1.0));
    let (mut terms, mut optimizer) = config.init(terms(&target.device)).unwrap();
    // From the last stage back, the first step's norm so far is 3, 5 and 13.
    for (slopes, norm, moves) in [
        ([12.0, 4.0, 3.0], 13.0, [12.0 / 13.0, 0.8, 1.0]),
        ([1.0, 2.0, 2.0], 3.0, [1.0 / 13.0, 2.0 / 13.0, 2.0 / 13.0]),
        ([4.0, 0.0, 3.0], 5.0, [0.8, 0.0, 1.0]),
    ] {
        let before = held(&terms);
        let report;
        (terms, report) = step(&mut optimizer, terms, slopes);
        assert_eq!(report.outcome, StepOutcome::Applied { gradient_norm: norm, copied: 0 });
        let moved: Vec<_> = before.iter().zip(held(&terms)).map(|(then, now)| then - now).collect();
        assert_close(&moved, &moves, 2e-6, "the updates");
        assert_eq!(optimizer.header().last_norm, Some(norm));
    }
}

fn an_overflow_leaves_the_later_stages_updated_and_the_others_untouched(target: &Target) {
    let scale = LossScalerConfig::new().with_initial(1024.0).with_hysteresis(1);
    let config = LowbitConfig::new(AdamWConfig::new())
        .with_precision(Precision::Fp16)
        .with_loss_scale(Some(scale));
    let (terms, mut optimizer) = config.init(terms(&target.device)).unwrap();
    let counts = |optimizer: &Lowbit| -> Vec<u64> {
        optimizer.header().parameters.into_values().map(|it| it.unwrap().updates).collect()
    };

    // Only the middle stage's gradient passes 65,504.
    let (terms, report) = step(&mut optimizer, terms, [1.0, 1000.0, 1.0]);
    assert_eq!(report.outcome, StepOutcome::Skipped { parameter: "1.weight".into() });
    assert_eq!((report.updated_before_skip, held(&terms)), (1, vec![0.0, 0.0, -1.0]));
    assert_eq!((optimizer.updates(), counts(&optimizer)), (0, vec![0, 0, 1]));
    assert_eq!((optimizer.scaler().scale(), optimizer.header().last_norm), (512.0, None));
    for (name, tensor) in optimizer.state_tensors().filter(|(name, _)| !name.starts_with('2')) {
        assert!(floats(&tensor.to_data()).iter().all(|&value| value == 0.0), "{name}");
    }

    // Adam moves a weight by the rate only if it corrects the bias by the weight's own count.
    let (terms, report) = step(&mut optimizer, terms, [1.0; 3]);
    assert_eq!((report.updated_before_skip, counts(&optimizer)), (0, vec![1, 1, 2]));
    assert_close(&held(&terms), &[-1.0, -1.0, -1.99], 1e-3, "the weights");
}

#[test]
fn a_weight_in_two_stages_is_updated_once_and_in_place() {
    let mut terms = terms(&Device::flex());
    terms[2].weight = terms[0].weight.clone();
    let (mut terms, mut optimizer) = descent().init(terms).unwrap();
    for count in [1.0, 2.0] {
        let report;
        (terms, report) = step(&mut optimizer, terms, [1.0, 4.0, 2.0]);
        assert_eq!(report.outcome, StepOutcome::Applied { gradient_norm: 5.0, copied: 0 });
        assert_eq!(held(&terms), [-3.0 * count, -4.0 * count, -3.0 * count]);
        assert_eq!(terms[2].weight.id, terms[0].weight.id);
    }
}

/// Adds the squares of a matrix's first column to the loss.
#[derive(Module, Debug)]
struct Squares {
    weight: Weight,
}

impl Stage<2> for Squares {
    type Batch = ();

    fn forward(&self, input: Option<Tensor<2>>, (): &()) -> Tensor<2> {
        let first = Tensor::<1>::from_floats([1.0, 0.0], &self.weight.param().device()).unsqueeze();
        let own = lowbit_kernels::linear(first, self.weight.operand(), None).square().sum_dim(1);
        input.into_iter().fold(own, |own, input| own + input)
    }
}

#[test]
fn a_tied_int8_weight_stays_one_and_is_updated_in_place() {
    let table = EmbeddingConfig::new(8, 2).init(&Device::flex().autodiff());
    let stages = Vec::from([table.weight.clone(), table.weight].map(|weight| Squares { weight }));
    let config = descent().with_weights(WeightFormat::Int8).with_min_quantized_len(0);
    let (stages, mut optimizer) = config.init(stages).unwrap();
    let decoded = |stage: &Squares| values(&stage.weight.int8().unwrap().dequantize(DType::F32));
    let before = decoded(&stages[0]);

    let sums = optimizer.begin_step(1);
    let mut step = optimizer.step_in_backward(0.125, &stages, sums);
    let tasks =
        Schedule { stages: 2, micro_batches: 1, recompute: None, spared: 0 }.tasks_by_stage();
    let stages = Executor::default().run(stages, tasks, |_| (), &mut step);
    let (stages, report) = step.finish(stages).unwrap();
    assert!(matches!(report.outcome, StepOutcome::Applied { copied: 0, .. }), "{report:?}");
    assert_eq!(decoded(&stages[1]), decoded(&stages[0]));
    let halved: Vec<_> = before.chunks(2).flat_map(|row| [row[0] / 2.0, row[1]]).collect();
    assert_close(&decoded(&stages[0]), &halved, 0.01, "the weights");
}

#[test]
fn a_pass_that_is_short_of_a_micro_batch_or_of_another_module_is_refused() {
    let (own, mut optimizer) = descent().init(terms(&Device::flex())).unwrap();
    let failed = try_step(&mut optimizer, own, [1.0; 3], 1).unwrap_err();
    assert_eq!(failed.to_string(), "stage 2 has had 1 of the step's 2 micro batches");
    assert_eq!(held(&failed.module), [0.0; 3]);

    let sums = optimizer.begin_step(1);
    let mut step = optimizer.step_in_backward(1.0, &*failed.module, sums);
    let tasks =
        Schedule { stages: 3, micro_batches: 1, recompute: None, spared: 0 }.tasks_by_stage();
    let others = Executor::default().run(terms(&Device::flex()), tasks, |_| [1.0; 3], &mut step);
    assert!(step.finish(others).unwrap_err().to_string().contains("another module's"));
}

#[test]
fn with_nothing_to_clip_it_gives_the_bits_and_the_readings_of_the_default_step() {
    let noisy = Model { layers: 3, hidden_dropout: 0.1, ..tiny_model() };
    let tied = Model { tied_head: true, ..noisy.clone() };
    for (shape, precision, micro_batches, recompute) in [
        (&noisy, Precision::Fp16, 3, Some(2)),
        (&noisy, Precision::Bf16, 2, None),
        (&tied, Precision::Fp16, 1, Some(1)),
    ] {
        let config = LowbitConfig::new(AdamWConfig::new())
            .with_precision(precision)
            .with_loss_scale(Some(LossScalerConfig::fixed(64.0)))
            .with_fp32_gradients(precision == Precision::Bf16)
            .with_min_quantized_len(256)
            .with_clip_norm(Some(1e3))
            .with_monitor(Some(MonitorConfig::new()));
        let schedule = Schedule { stages: shape.stages(), micro_batches, recompute, spared: 0 };
        let [after, during] = [false, true].map(|in_backward| {
            let device = Device::flex();
            let model =
                GptNeoxConfig::new(shape, 64).init(RandomKey::new(1), &device.clone().autodiff());
            let ((mut model, mut optimizer), mut seen) = (config.init(model).unwrap(), Vec::new());
            for step in 0..2 {
                let batch = |index| {
                    let key = RandomKey::new(step).child(index as u64);
                    let tokens: Vec<_> = (0..26).map(|i| key.bits(i) as u32 % 64).collect();
                    (TokenBatch::new(&tokens, 12, &device), key)
                };
                let batches: Vec<_> = (0..micro_batches).map(batch).collect();
                let mut sums = optimizer.begin_step(micro_batches);
                let report;
                (model, report) = if in_backward {
                    let mut sink = optimizer.step_in_backward(0.01, &model, sums);
                    let (model, _) = model.run_updating_pass(
                        Executor::default(),
                        schedule.tasks_by_stage(),
                        &batches,
                        &mut sink,
                    );
                    sink.finish(model).unwrap()
                } else {
                    model.run_pass(Executor::default(), schedule.tasks(), &batches, &mut sums);
                    optimizer.step(0.01, model, sums).unwrap()
                };
                let StepOutcome::Applied { gradient_norm, copied: 0 } = report.outcome else {
                    panic!("{:?}", report.outcome);
                };
                assert_eq!(report.reading.is_some(), step == 0);
                seen.push((report.loss, gradient_norm as f32, report.reading.map(|it| it.tensors)));
            }
            let state: Vec<_> = optimizer.state_tensors().map(|(_, it)| it.to_data()).collect();
            (seen, weights(&model), state)
        });
        assert_eq!(during.0, after.0);
        assert!(during == after, "{precision:?} with {micro_batches} micro batches");
    }
}
