//! The fused update: every rule, state format and weight format against a plain reference.

use burn::tensor::{DType, Device, Tensor};
use burn_lowbit::optim::RuleConfig;
use burn_lowbit::*;
use lowbit_kernels::{Gate, Layout, ParameterState, RandomKey, Step, VectorUpdate};

use crate::reference;
use crate::support::*;

on_every_backend!(
    every_rule_follows_its_reference_in_every_state_format,
    every_weight_format_follows_its_reference,
    every_length_and_block_size_follows_its_reference,
    layout_does_not_change_a_step,
    decay_comes_before_the_update,
    a_step_leaves_clones_alone,
    weights_without_gradient_stay_put,
    a_weight_whose_gradient_turns_zero_comes_to_rest,
    tiny_updates_add_up_in_every_weight_format,
    a_weight_that_was_set_from_outside_counts,
    vectors_updated_together_end_as_they_would_alone,
);

pub const FORMATS: [StateFormat; 4] =
    [StateFormat::Float32, StateFormat::Dynamic8, StateFormat::LogSpan8, StateFormat::LogSpan4];

fn adam(beta_1: f64, beta_2: f64) -> RuleConfig {
    AdamWConfig::new().with_beta_1(beta_1).with_beta_2(beta_2).into()
}

/// With an `epsilon` that matters beside the smaller of the test's gradients.
pub fn rules() -> [RuleConfig; 9] {
    let ademamix = AdEMAMixConfig::new().with_beta_1(0.8).with_beta_2(0.95).with_beta_3(0.99);
    let mut rules = [
        adam(0.9, 0.95),
        ademamix.with_alpha_warmup(2).with_beta_3_warmup(3).into(),
        LionConfig::new().with_beta_1(0.87).with_beta_2(0.97).into(),
        SgdConfig::new().into(),
        SgdConfig::new().with_nesterov(true).into(),
        SgdConfig::new().with_momentum(0.0).into(),
        RmsPropConfig::new().with_alpha(0.9).into(),
        AdaGradConfig::new().into(),
        AdamConfig::new().with_beta_2(0.95).into(),
    ];
    rules.iter_mut().for_each(|rule| rule.set("epsilon", 1e-3));
    rules
}

/// Every way in which `target` can store a weight.
pub fn weight_formats(target: &Target) -> impl Iterator<Item = (DType, WeightFormat)> {
    let formats = [WeightFormat::Master, WeightFormat::Corrected, WeightFormat::Stochastic];
    let all = target.dtypes.iter().flat_map(move |&dtype| formats.map(|format| (dtype, format)));
    all.filter(|&(dtype, format)| format.suits(dtype))
}

/// One parameter under one optimizer.
#[derive(Clone)]
pub struct Subject<const D: usize> {
    pub weight: Tensor<D>,
    pub state: ParameterState,
    pub step: Step,
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub rule: RuleConfig,
    pub state: StateFormat,
    pub weights: WeightFormat,
    pub block_size: usize,
}

/// Small blocks make small kernels, which compile sooner.
pub fn usual() -> Setup {
    let (state, weights) = (StateFormat::LogSpan8, WeightFormat::Master);
    Setup { rule: adam(0.9, 0.999), state, weights, block_size: 64 }
}

impl Setup {
    /// Without weight decay.
    pub fn start<const D: usize>(self, weight: Tensor<D>, lr: f64) -> Subject<D> {
        let Self { mut rule, state, weights, block_size } = self;
        rule.set("weight_decay", 0.0);
        let (len, dtype) = (weight.shape().num_elements(), weight.dtype());
        let layout = Layout {
            len,
            dtype,
            moments: rule.moments(),
            state,
            block_size,
            weights,
            factored: false,
            columns: 0,
        };
        let key = RandomKey::new(7);
        let step = Step { rule, lr, gradient_factor: 1.0, count: 0, key, fused_rows: None };
        Subject { state: ParameterState::new(layout, &weight), weight, step }
    }
}

impl<const D: usize> Subject<D> {
    pub fn run(self, grads: impl IntoIterator<Item = Tensor<D>>) -> Self {
        grads.into_iter().fold(self, |Self { weight, state, mut step }, grad| {
            step.count += 1;
            let (weight, state) = Gate::default().step(weight, grad, state, &step);
            Self { weight, state, step }
        })
    }

    pub fn precise(&self) -> Vec<f32> {
        reference::weights(&self.weight, &self.state)
    }

    fn bytes(&self) -> Vec<Vec<u8>> {
        let state = self.state.tensors().map(|(_, tensor)| tensor.to_data());
        state.chain([self.weight.to_data()]).map(|data| data.as_bytes().to_vec()).collect()
    }
}

/// Over eight octaves, and zero for every eleventh element.
pub fn uneven(len: usize, seed: u64) -> Vec<f32> {
    let scale =
        |(i, x): (usize, f32)| if i % 11 == 5 { 0.0 } else { x / (1 << (i * 7 % 9)) as f32 };
    noise(len, seed).into_iter().enumerate().map(scale).collect()
}

/// Takes three steps. Each starts the reference from what the state really held, so that rounding
/// need not be simulated: the new weight and moments must just lie next to the exact ones.
fn check_against_reference(target: &Target, setup: Setup, dtype: DType, len: usize) {
    let what = format!("{setup:?} {dtype:?} {len}");
    let mut subject = setup.start(tensor(&uneven(len, 0), [len], dtype, &target.device), 0.01);
    subject.step.rule.set("weight_decay", 0.0317);
    subject.step.gradient_factor = 0.3;
    for count in 1..=3 {
        let (weights, before) = (subject.precise(), reference::stored(&subject.state));
        let grad = uneven(len, count);
        subject = subject.run([tensor(&grad, [len], dtype, &target.device)]);
        let (moved, after) = (subject.precise(), reference::stored(&subject.state));
        let rounded = values(&subject.weight);
        let [old_offset, offset] = [count - 1, count].map(|n| reference::offset(setup.rule, n));
        let last_place = match dtype {
            DType::F16 => 2f64.powi(-10),
            DType::BF16 => 2f64.powi(-7),
            _ => 0.0,
        };
        for i in 0..len {
            let old = reference::from_stored(&subject.state, before[i], old_offset);
            let (weight, new) =
                reference::update(&subject.step, weights[i].into(), grad[i].into(), old);
            let gap = weight.abs().max(2f64.powi(-14)) * last_place;
            let allowed = match setup.weights {
                WeightFormat::Master => 0.0,
                WeightFormat::Corrected if weight.abs() >= 2f64.powi(-14) => gap / 256.0,
                _ => gap,
            };
            let slack = 2e-7 * (weight.abs() + 0.2);
            let (ours, shown) = (f64::from(moved[i]), f64::from(rounded[i]));
            assert!(
                (ours - weight).abs() <= allowed + slack,
                "{what}: {i} is {ours}, not {weight}"
            );
            assert!(
                (shown - ours).abs() <= gap * 0.501,
                "{what}: {i} is {ours}, but shows {shown}"
            );

            let exact = reference::to_stored(&subject.state, new, after[i][2].value, offset);
            for (moment, (stored, exact)) in after[i].into_iter().zip(exact).enumerate() {
                // A signed moment may be what is left of two terms that cancel.
                let slack = 1e-5 * exact.abs() + if moment < 2 { 1e-7 } else { 0.0 };
                let share = if setup.state == StateFormat::Dynamic8 { 0.5 } else { 1.0 };
                let [below, above] = [stored.below, stored.above]
                    .map(|next| stored.value + share * (next - stored.value));
                // A root that is nothing beside epsilon may be raised.
                let raised = moment == 2
                    && stored.below == 0.0
                    && (exact..=1.001e-3 / 256.0).contains(&stored.value);
                let near = raised || (below - slack..=above + slack).contains(&exact);
                assert!(near, "{what}: moment {moment} of {i} is {stored:?}, for {exact}");
                assert!(exact != 0.0 || stored.value == 0.0, "{what}: {i} has lost its zero");
            }
        }
    }
}

fn every_rule_follows_its_reference_in_every_state_format(target: &Target) {
    for rule in rules() {
        for state in FORMATS.into_iter().filter(|state| state.suits(rule.moments())) {
            check_against_reference(target, Setup { rule, state, ..usual() }, DType::F32, 333);
        }
    }
}

fn every_weight_format_follows_its_reference(target: &Target) {
    for (dtype, weights) in weight_formats(target) {
        check_against_reference(
            target,
            Setup { rule: rules()[0], weights, ..usual() },
            dtype,
            1500,
        );
    }
}

fn every_length_and_block_size_follows_its_reference(target: &Target) {
    let [_, dynamic, eight, four] = FORMATS;
    for (state, block_size) in [(eight, 256), (four, 32), (dynamic, 512), (eight, 1024)] {
        let setup = Setup { rule: rules()[0], state, block_size, weights: WeightFormat::Corrected };
        // The last is more than two of the host's tasks.
        for len in [1, 255, 257, 4095, 4097, 66_001] {
            check_against_reference(target, setup, DType::F16, len);
        }
    }
}

/// Single steps cannot show an error that compounds. Each block here has gradients of 0.1 beside
/// some of 1e-9, and one enormous spike.
#[test]
fn rounding_does_not_compound_over_thousands_of_steps() {
    let ademamix = |beta_2| AdEMAMixConfig::new().with_beta_2(beta_2).into();
    let grad = |step, spike: bool| {
        let size = |i| match i % 64 {
            3 if spike && step == 10 => 1e3,
            _ if i % 8 == 0 => 1e-9,
            _ => 0.1,
        };
        let noise = noise(256, step).into_iter().enumerate();
        let grad: Vec<f32> = noise.map(|(i, g)| (g + 0.1) * size(i)).collect();
        tensor(&grad, [256], DType::F32, &Device::flex())
    };
    let bounds = [
        (adam(0.9, 0.999), 0.1),
        (adam(0.99, 0.95), 0.085),
        (ademamix(0.95), 0.09),
        (ademamix(0.999), 0.125),
        (RmsPropConfig::new().into(), 0.045),
        (AdaGradConfig::new().into(), 0.14),
        (SgdConfig::new().with_momentum(0.99).into(), 0.016),
    ];
    for (rule, bound) in bounds {
        // A spike would rule the slow mean's scale for all these steps, as docs/formats.md warns.
        let grads: Vec<_> = (0..6000).map(|step| grad(step, !rule.moments().slow)).collect();
        let moved = |state| {
            let (early, late) = grads.split_at(3000);
            let subject = Setup { rule, state, ..usual() }
                .start(grads[0].zeros_like(), 1.0)
                .run(early.to_vec());
            Subject { weight: grads[0].zeros_like(), ..subject }.run(late.to_vec()).precise()
        };
        let [exact, ours] = [StateFormat::Float32, StateFormat::LogSpan8].map(moved);
        let norm = |x: &mut dyn Iterator<Item = f32>| x.map(|x| x * x).sum::<f32>().sqrt();
        let error = norm(&mut exact.iter().zip(&ours).map(|(a, b)| a - b))
            / norm(&mut exact.iter().copied());
        assert_within(error, bound, &format!("{rule:?}"));
    }
}

pub type View = fn(Tensor<2>) -> Tensor<2>;

/// The same values, transposed in memory, with padded rows, and in the middle of a buffer.
pub const VIEWS: [View; 3] = [
    |x| {
        tensor(&values(&x.clone().transpose()), [x.dims()[1], x.dims()[0]], x.dtype(), &x.device())
            .transpose()
    },
    |x| Tensor::cat(vec![x.clone(), x.clone() * 3], 1).narrow(1, 0, x.dims()[1]),
    |x| {
        let [rows, _] = x.dims();
        Tensor::cat(vec![x.clone() * 3, x.clone(), x.clone() * 5], 0).narrow(0, rows, rows)
    },
];

fn layout_does_not_change_a_step(target: &Target) {
    let setups = [
        (DType::F32, Setup { state: StateFormat::Float32, ..usual() }),
        (DType::F16, Setup { state: StateFormat::Dynamic8, ..usual() }),
        (DType::F16, Setup { weights: WeightFormat::Corrected, ..usual() }),
    ];
    for (dtype, setup) in setups {
        for shape in [[1, 1], [15, 17], [257, 1], [63, 65], [17, 241]] {
            let result = |view: View| {
                let input = |seed| view(random(shape, seed, dtype, &target.device));
                setup.start(input(0), 0.01).run([input(1), input(2)]).bytes()
            };
            let expected = result(|x| x);
            for view in VIEWS {
                assert!(result(view) == expected, "{setup:?} {dtype:?} {shape:?}");
            }
        }
    }
}

fn decay_comes_before_the_update(target: &Target) {
    for state in FORMATS {
        let ones = || Tensor::<1>::ones([300], (&target.device, DType::F32));
        let mut subject = Setup { state, ..usual() }.start(ones(), 0.1);
        subject.step.rule.set("weight_decay", 0.5);
        assert_close(&subject.run([ones()]).precise(), &[0.85; 300], 1e-6, "weights");
    }
}

fn a_step_leaves_clones_alone(target: &Target) {
    for weights in [WeightFormat::Master, WeightFormat::Corrected] {
        let input = |seed| random([600], seed, DType::F16, &target.device);
        let subject = Setup { weights, ..usual() }.start(input(0), 0.1).run([input(1)]);
        let before = subject.bytes();
        let moved = subject.clone().run([input(2)]).bytes();
        assert!(moved.iter().zip(&before).all(|(moved, before)| moved != before));
        assert!(subject.bytes() == before);
    }
}

#[test]
fn a_host_step_reuses_the_weights_buffer() {
    let address = |weight: &Tensor<1>| {
        weight.clone().try_into_primitive::<burn::backend::Flex>().unwrap().bytes().as_ptr()
    };
    let input = |seed| random([5000], seed, DType::F16, &Device::flex());
    let subject = usual().start(input(0), 0.1);
    let before = address(&subject.weight);
    assert_eq!(address(&subject.run([input(1)]).weight), before);
}

/// Of the first block only the odd weights are busy, and of the second none.
fn is_busy(i: usize) -> bool {
    i < 64 && i % 2 == 1
}

fn weights_without_gradient_stay_put(target: &Target) {
    let states = FORMATS.into_iter().map(|state| Setup { state, ..usual() });
    let rules = states.chain(rules().map(|rule| Setup { rule, ..usual() }));
    let weights =
        weight_formats(target).map(|(dtype, weights)| (dtype, Setup { weights, ..usual() }));
    for (dtype, setup) in rules.map(|setup| (DType::F32, setup)).chain(weights) {
        let grads = [1, 2, 3, 4, 5].map(|seed| {
            let busy = |(i, g)| if is_busy(i) { g + 0.3 } else { 0.0 };
            let grad: Vec<f32> = noise(128, seed).into_iter().enumerate().map(busy).collect();
            tensor(&grad, [128], dtype, &target.device)
        });
        // Down to FP16's subnormals, and with corrections from a first step of plain decay.
        let start: Vec<f32> = (0..128).map(|i| 0.9 * (-0.85f32).powi(i % 64) / 4.0).collect();
        let mut subject = setup.start(tensor(&start, [128], dtype, &target.device), 0.01);
        if setup.rule.facts().decouples_decay {
            subject.step.rule.set("weight_decay", 0.3);
        }
        subject = subject.run([grads[0].zeros_like()]);
        subject.step.rule.set("weight_decay", 0.0);
        let before = [subject.precise(), values(&subject.weight)];
        let subject = subject.run(grads.into_iter().cycle().take(500));
        for (before, after) in before.iter().zip([subject.precise(), values(&subject.weight)]) {
            for i in 0..128 {
                assert_eq!(after[i] != before[i], is_busy(i), "{setup:?} {dtype:?}: weight {i}");
            }
        }
    }
}

/// Rounded to the nearest, a small first moment would stay at its code for ever.
fn a_weight_whose_gradient_turns_zero_comes_to_rest(target: &Target) {
    for beta_2 in [0.95, 0.999] {
        let distance = |state| {
            let grad = |seed, silent: bool| {
                let keep = |(i, g)| if silent && i % 2 == 0 { 0.0 } else { g };
                let grad: Vec<f32> = noise(512, seed).into_iter().enumerate().map(keep).collect();
                tensor(&grad, [512], DType::F32, &target.device)
            };
            let rule = adam(0.9, beta_2);
            let subject = Setup { rule, state, ..usual() }.start(grad(0, false), 0.01);
            let subject = subject.run((1..50).map(|seed| grad(seed, false)));
            let before = subject.precise();
            let after = subject.run((50..350).map(|seed| grad(seed, true))).precise();
            before.iter().zip(after).step_by(2).map(|(a, b)| (a - b).abs()).sum::<f32>()
        };
        let ratio = distance(StateFormat::LogSpan8) / distance(StateFormat::Float32);
        assert!((0.9..=1.1).contains(&ratio), "beta_2 {beta_2}: {ratio}");
    }
}

fn tiny_updates_add_up_in_every_weight_format(target: &Target) {
    // The second is a quarter of FP16's smallest step, and the third an eighth of a correction's.
    // Both are powers of two, so that the FP32 arithmetic of the update loses nothing.
    for (start, lr) in [(1.0, 1e-5), (0.0, 2f64.powi(-26)), (1.5, 2f64.powi(-21))] {
        for (dtype, weights) in weight_formats(target) {
            let ones = Tensor::<1>::ones([1024], (&target.device, dtype));
            let subject = Setup { weights, ..usual() }.start(ones.clone() * start, lr);
            let subject = subject.run(std::iter::repeat_n(ones, 1000));
            let mean = |x: Vec<f32>| x.into_iter().map(f64::from).sum::<f64>() / 1024.0;
            let moved = (start - mean(subject.precise())) / (1000.0 * lr);
            assert!((moved - 1.0).abs() <= 0.02, "{dtype:?} {weights:?} from {start}: {moved}");
            if start == 1.0 && weights == WeightFormat::Stochastic {
                assert!((mean(values(&subject.weight)) - 0.99).abs() <= 0.001);
            }
        }
    }
}

fn a_weight_that_was_set_from_outside_counts(target: &Target) {
    for (dtype, weights) in weight_formats(target) {
        let input = |seed| random([300], seed, dtype, &target.device);
        let mut subject = Setup { weights, ..usual() }.start(input(0), 0.01).run([input(1)]);
        // Pruning by a mask leaves zeros of both signs.
        let set: Vec<f32> = (0..300).map(|i| [0.0, -0.0, 3.0][i % 3]).collect();
        subject.weight = tensor(&set, [300], dtype, &target.device);
        subject.step.lr = 0.0;
        assert_eq!(values(&subject.run([input(2)]).weight), set, "{dtype:?} {weights:?}");
    }
}

fn vectors_updated_together_end_as_they_would_alone(target: &Target) {
    let (device, plain) = (&target.device, Setup { state: StateFormat::Float32, ..usual() });
    let corrected = Setup { weights: WeightFormat::Corrected, ..plain };
    // More alike than one launch takes, among others that differ in one way each.
    let mut cases = vec![(corrected, 0.01); 18];
    cases.insert(3, (corrected, 0.02));
    cases.insert(5, (Setup { rule: rules()[1], ..plain }, 0.01));
    cases.insert(7, (Setup { rule: rules()[7], ..corrected }, 0.01));
    cases.insert(9, (usual(), 0.01));
    let vector =
        |index: usize, seed| random([1 + 59 * index], seed + index as u64, DType::F16, device);
    let start = cases.iter().enumerate().map(|(index, &(setup, lr))| {
        let mut subject = setup.start(vector(index, 0), lr);
        subject.step.key = RandomKey::new(index as u64);
        subject
    });
    let start: Vec<_> = start.collect();

    let mut together = start.clone();
    for count in 1..=2 {
        let updates =
            together.drain(..).enumerate().map(|(index, Subject { weight, state, step })| {
                VectorUpdate {
                    weight,
                    grad: vector(index, 100 * count),
                    state,
                    step: Step { count, ..step },
                }
            });
        let results = Gate::default().steps(updates.collect()).into_iter().zip(&start);
        together.extend(results.map(|((weight, state), old)| Subject {
            weight,
            state,
            step: old.step,
        }));
    }
    for (index, (together, start)) in together.into_iter().zip(start).enumerate() {
        let alone = start.run([100, 200].map(|seed| vector(index, seed)));
        assert!(together.bytes() == alone.bytes(), "vector {index}");
    }
}
