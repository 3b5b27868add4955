//! Packing, micro batches and replicas change no maths: an example is what it is alone.

use std::sync::Arc;

use burn::tensor::{Device, Tensor};
use burn_lowbit::optim::GradientSums;
use burn_lowbit::*;
use lowbit_kernels::{
    AttentionTiles, Boundaries, Dropout, Heads, Reach, Scoring, backward_from, causal_attention,
};
use neox_config::{Model, Positions};
use neox_model::{GptNeox, GptNeoxConfig, RandomKey, TokenBatch};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::model::{accumulate, gradients, tiny_model};
use crate::parallel::threads::on_grid;
use crate::support::*;

on_every_backend!(tiles_of_other_examples_are_not_read, a_step_is_the_mean_over_its_examples_alone);

/// A NaN that was only masked would still reach the result, as 0 · NaN.
fn tiles_of_other_examples_are_not_read(target: &Target) {
    // The first example ends where the tiles of all three forms do.
    let (device, [first, length]) = (&target.device, [384, 420]);
    let boundaries = Boundaries::new(&positions(&[384, 30, 6]), length, device);
    for &dtype in &target.dtypes[..2] {
        let run = |poisoned: std::ops::Range<usize>, kept: std::ops::Range<usize>| {
            let mut qkv = noise(length * 48, 0);
            qkv[poisoned.start * 48..poisoned.end * 48].fill(f32::NAN);
            let qkv = tensor(&qkv, [1, length, 48], dtype, device).autodiff().require_grad();
            let (reach, tiles) = (Reach::default(), AttentionTiles::default());
            let (heads, scoring) = (Heads::new(1, 1, 16), Scoring::standard(16));
            let output = causal_attention(
                qkv.clone(),
                heads,
                scoring,
                reach,
                Some(&boundaries),
                Dropout::NONE,
                tiles,
            );
            let own = |x: Tensor<3>| values(&x.narrow(1, kept.start, kept.len()));
            let (result, grad) = (own(output.clone()), random(output.dims(), 1, dtype, device));
            [result, own(qkv.grad(&backward_from(output, grad)).unwrap())].concat()
        };
        assert!(run(0..first, first..length) == run(0..0, first..length), "{dtype:?}");
        assert!(run(first..length, 0..first) == run(0..0, 0..first), "{dtype:?}");
    }
}

const LENGTH: usize = 12;

/// Tokens, each with whether it counts as a target.
type Example = Vec<(u32, bool)>;

/// Samples of `LENGTH` inputs, with as many of `examples` in turn as fit, or one each.
fn samples(examples: &[Example], is_packed: bool) -> Vec<Vec<&Example>> {
    let mut samples: Vec<Vec<&Example>> = Vec::new();
    for example in examples {
        let fits = |sample: &&mut Vec<&Example>| {
            is_packed
                && sample.iter().map(|it| it.len()).sum::<usize>() + example.len() <= LENGTH + 1
        };
        match samples.last_mut().filter(fits) {
            Some(sample) => sample.push(example),
            None => samples.push(vec![example]),
        }
    }
    samples
}

fn batch(samples: &[Vec<&Example>], device: &Device) -> TokenBatch {
    let (mut tokens, mut counted, mut places) = (Vec::new(), Vec::new(), Vec::new());
    let padding = vec![(0, false); LENGTH + 1];
    for sample in samples {
        let all = sample.iter().copied().chain([&padding]).flat_map(|it| it.iter().zip(0..));
        let all: Vec<_> = all.take(LENGTH + 1).collect();
        tokens.extend(all.iter().map(|&(&(id, _), _)| id));
        counted.extend(all[1..].iter().map(|&(&(_, counts), place)| counts && place > 0));
        places.extend(all[..LENGTH].iter().map(|&(_, place)| place));
    }
    TokenBatch::masked(&tokens, &counted, LENGTH, device).packed(&places)
}

fn build(config: &Model, replicas: Arc<dyn Ranks>, device: &Device) -> (GptNeox, Lowbit) {
    let model = GptNeoxConfig::new(config, 64).init(RandomKey::new(1), &device.clone().autodiff());
    let parallel = Parallel::data(replicas, Sharding::None);
    LowbitConfig::new(AdamConfig::new()).init_parallel(model, parallel).unwrap()
}

fn flat_gradient(model: &GptNeox, sums: &GradientSums) -> Vec<f32> {
    gradients(model, sums).into_iter().flat_map(|(_, values)| values).collect()
}

/// The mean loss and its gradient, from a pass of its own for each example and sums in FP64.
fn alone(config: &Model, examples: &[Example]) -> (f32, Vec<f32>) {
    let device = Device::flex();
    let (model, optimizer) = build(config, Arc::new(lowbit_kernels::Alone), &device);
    let (mut loss, mut gradient, mut total) = (0.0, Vec::new(), 0.0);
    for example in examples {
        let (tokens, counted): (Vec<_>, Vec<_>) = example.iter().copied().unzip();
        let batch = TokenBatch::masked(&tokens, &counted[1..], tokens.len() - 1, &device);
        let (mut sums, count) = (optimizer.begin_step(1), batch.counted() as f64);
        accumulate(&model, &batch, RandomKey::new(0), None, &mut sums);
        let own = flat_gradient(&model, &sums);
        gradient.resize(own.len(), 0.0);
        gradient.iter_mut().zip(own).for_each(|(sum, value)| *sum += count * f64::from(value));
        loss += count * f64::from(values(&model.loss(&batch, None))[0]);
        total += count;
    }
    ((loss / total) as f32, gradient.iter().map(|sum| (sum / total) as f32).collect())
}

fn a_step_is_the_mean_over_its_examples_alone(target: &Target) {
    let example = vec((0..64u32, any::<bool>()), 2..=LENGTH + 1);
    let examples = vec(prop_oneof![example, vec((0..64u32, any::<bool>()), 2..5)], 1..9);
    let kinds =
        [tiny_model().positions, Positions::Learned, Positions::Sinusoidal, Positions::Alibi];
    // Software devices compile kernels for each new shape.
    let is_host = target.device == Device::flex();
    let (cases, rng_seed) = (if is_host { 40 } else { 2 }, RngSeed::Fixed(1));
    let layout = (prop::bool::weighted(0.8), 1..=3usize, 1..=3usize);
    for (positions, window) in kinds.into_iter().zip([None, None, Some(3), None]) {
        let config = Model { positions, window, layers: 1 + usize::from(is_host), ..tiny_model() };
        let settings = Config { cases, rng_seed, failure_persistence: None, ..Config::default() };
        let check = |(mut examples, (is_packed, micro, ranks)): (Vec<Example>, _)| {
            examples[0].last_mut().unwrap().1 = true;
            let (loss, gradient) = alone(&config, &examples);
            let mut samples = samples(&examples, is_packed);
            samples.resize(samples.len().next_multiple_of(micro * ranks), Vec::new());
            let ends = on_grid([ranks, 1], |replicas, _| {
                let own = samples.chunks(micro).skip(replicas.rank()).step_by(ranks);
                let batches: Vec<_> = own.map(|samples| batch(samples, &target.device)).collect();
                let counts: Vec<_> = batches.iter().map(TokenBatch::counted).collect();
                let (model, mut optimizer) = build(&config, replicas, &target.device);
                let mut sums = optimizer.begin_weighted_step(&counts);
                for batch in &batches {
                    accumulate(&model, batch, RandomKey::new(0), Some(1), &mut sums);
                }
                sums.finish(&model);
                (flat_gradient(&model, &sums), optimizer.step(0.0, model, sums).unwrap().1.loss)
            });
            let bound = 2e-6;
            for (actual, mean) in ends {
                assert_close(&[mean as f32], &[loss], bound, "the loss");
                assert_close(&actual, &gradient, bound, "the gradient");
            }
            Ok(())
        };
        TestRunner::new(settings).run(&(&examples, &layout), check).unwrap();
    }
}
