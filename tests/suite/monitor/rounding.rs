//! What a sample says of rounding, against what the real update then does.

use burn::tensor::{DType, Device, Tensor};
use burn_lowbit::{SgdConfig, StateFormat, WeightFormat};
use lowbit_kernels::{RandomKey, Rounding, Sample, Sampler, Step};

use crate::optimizer::{
    FORMATS, Setup, Subject, VIEWS, View, rules, uneven, usual, weight_formats,
};
use crate::reference::{self, Moments};
use crate::support::*;

on_every_backend!(a_sample_of_blocks_speaks_for_the_whole_in_any_layout);

fn sample<const D: usize>(subject: &Subject<D>, grad: &Tensor<D>, len: usize, key: u64) -> Sample {
    let mut sampler = Sampler::default();
    sampler.push(subject.weight.clone(), grad.clone(), &subject.state, len, RandomKey::new(key));
    sampler.read().unwrap().remove(0)
}

fn next_step<const D: usize>(subject: &Subject<D>) -> Step {
    Step { count: subject.step.count + 1, ..subject.step }
}

fn moments(subject: &Subject<1>) -> Vec<Moments> {
    let offset = reference::offset(subject.step.rule, subject.step.count);
    let decode = |stored| reference::from_stored(&subject.state, stored, offset);
    reference::stored(&subject.state).into_iter().map(decode).collect()
}

/// The relative L2 error of pairs of a rounded and an exact value.
fn error(pairs: impl Iterator<Item = (f64, f64)> + Clone) -> Option<f64> {
    let size: f64 = pairs.clone().map(|(_, exact)| exact * exact).sum();
    let difference: f64 = pairs.map(|(rounded, exact)| (rounded - exact).powi(2)).sum();
    (size > 0.0).then(|| (difference / size).sqrt())
}

fn errors(rounding: Rounding) -> [Option<f64>; 3] {
    [rounding.first_moment_error, rounding.second_moment_error, rounding.update_error]
}

#[track_caller]
fn assert_agree(found: [Option<f64>; 3], expected: [Option<f64>; 3], bound: f64, what: &str) {
    let agree = |pair| match pair {
        (Some(found), Some(expected)) => f64::abs(found - expected) <= bound * expected,
        (found, expected) => found == expected,
    };
    assert!(found.into_iter().zip(expected).all(agree), "{what}: {found:?} for {expected:?}");
}

#[test]
fn the_errors_are_those_of_the_real_update_for_every_rule_and_format() {
    const LEN: usize = 1001;
    let flat = |seed| tensor(&uneven(LEN, seed), [LEN], DType::F16, &Device::flex());
    for (rule, state) in rules().into_iter().flat_map(|rule| FORMATS.map(|state| (rule, state))) {
        let has_state = rule.moments().count() > 0;
        if !state.suits(rule.moments()) || !has_state && state != StateFormat::Float32 {
            continue;
        }
        let setup = Setup { rule, state, weights: WeightFormat::Corrected, ..usual() };
        let mut before = setup.start(flat(0), 0.01);
        if !rule.facts().decouples_decay {
            before.step.rule.set("weight_decay", 0.0317);
        }
        before.step.gradient_factor = 0.3;
        let before = before.run([flat(1), flat(2)]);
        let step = next_step(&before);
        let found = errors(sample(&before, &flat(3), LEN, 0).rounding(&step));

        let (weights, grads, old) = (before.precise(), values(&flat(3)), moments(&before));
        let update = |step: &Step, i: usize, moments| {
            let weight = f64::from(weights[i]);
            let (moved, moments) = reference::update(step, weight, grads[i].into(), moments);
            (moved - weight, moments)
        };
        let exact: Vec<_> = (0..LEN).map(|i| update(&step, i, old[i]).1).collect();
        let after = before.run([flat(3)]);
        let (stored, next) = (moments(&after), next_step(&after));
        let [first, slow, second] =
            [0, 1, 2].map(|moment| error((0..LEN).map(|i| (stored[i][moment], exact[i][moment]))));
        let moves = (0..LEN).map(|i| (update(&next, i, stored[i]).0, update(&next, i, exact[i]).0));
        let expected = match state {
            StateFormat::Float32 => [None; 3],
            _ => [first.into_iter().chain(slow).reduce(f64::max), second, error(moves)],
        };
        assert_agree(found, expected, 1e-3, &format!("{setup:?}"));
    }
}

/// Every block holds the same values times its own power of two, so any whole blocks have the same
/// relative errors, and ones that were pieced together from several do not.
fn a_sample_of_blocks_speaks_for_the_whole_in_any_layout(target: &Target) {
    const SHAPE: [usize; 2] = [63, 129];
    let input = |seed, view: View| {
        let block = uneven(64, seed);
        let value = |i: usize| block[i % 64] * (1 << (i / 64 % 5)) as f32;
        let values: Vec<_> = (0..SHAPE[0] * SHAPE[1]).map(value).collect();
        view(tensor(&values, SHAPE, DType::F16, &target.device))
    };
    // Stochastic rounding falls otherwise on a block that has moved.
    for (setup, bound) in [
        (Setup { state: StateFormat::Dynamic8, ..usual() }, 0.01),
        (Setup { weights: WeightFormat::Corrected, ..usual() }, 0.2),
        (Setup { state: StateFormat::LogSpan4, ..usual() }, 0.2),
    ] {
        let trained = setup.start(input(0, |x| x), 0.01).run([input(1, |x| x)]);
        let rounding = |view: View, len| {
            let subject = Subject { weight: view(trained.weight.clone()), ..trained.clone() };
            sample(&subject, &input(2, view), len, 5).rounding(&next_step(&subject))
        };
        let (whole, some) = (rounding(|x| x, usize::MAX), rounding(|x| x, 40 * 64));
        assert_agree(errors(some), errors(whole), bound, &format!("{setup:?}"));
        let with_gradient = uneven(64, 2).into_iter().filter(|&grad| grad != 0.0).count();
        assert_eq!(some.updates, 40 * with_gradient);
        for view in VIEWS {
            assert_eq!(rounding(view, 40 * 64), some, "{setup:?}");
        }
    }
}

#[test]
fn samples_reach_every_row_and_column_evenly() {
    let (shape, device) = ([48, 256], Device::flex());
    let subject = usual().start(random(shape, 0, DType::F16, &device), 0.01);
    let share_in = |is_marked: fn(usize) -> bool, key| {
        let marks: Vec<_> = (0..48 * 256).map(|i| f32::from(is_marked(i))).collect();
        let grad = tensor(&marks, shape, DType::F16, &device);
        sample(&subject, &grad, 24 * 64, key).fp16_range().nonzero as f64 / (24.0 * 64.0)
    };
    for key in 0..4 {
        assert_eq!(share_in(|i| i % 256 < 64, key), 0.25, "the first columns");
        assert!((share_in(|i| i < 12 * 256, key) - 0.25).abs() < 0.15, "the first rows");
    }
}

#[test]
fn an_update_is_lost_only_if_repeating_it_never_moves_the_weight() {
    // Weights with their updates: far too small, too small only for a corrected FP16 subnormal,
    // and too small for 16 bits to take at once. The last has no gradient.
    let cases = [(1.0, 1e-9), (0.0, 1e-10), (0.0, 1e-8), (1.0, 1e-4), (-0.5, 1e-4), (1.0, 0.0)];
    let (weights, grads): (Vec<f32>, Vec<f32>) = cases.into_iter().unzip();
    let flex = Target { device: Device::flex(), dtypes: ALL_TYPES };
    for (dtype, format) in weight_formats(&flex) {
        let rule = SgdConfig::new().with_momentum(0.0).into();
        let setup = Setup { rule, state: StateFormat::Float32, weights: format, ..usual() };
        let subject = setup.start(tensor(&weights, [6], dtype, &flex.device), 1.0);
        let grad = tensor(&grads, [6], DType::F32, &flex.device);
        let found = sample(&subject, &grad, 6, 0).rounding(&next_step(&subject));

        let ends = subject.run(vec![grad; 200]).precise();
        let unmoved = (0..5).filter(|&i| ends[i] == weights[i]).count();
        let counts = (found.updates, found.lost, found.lost_in_fp32);
        assert_eq!(counts, (5, unmoved, 1), "{dtype:?} {format}");
        assert_eq!(unmoved == 2, (dtype, format) == (DType::F16, WeightFormat::Corrected));
    }
}
