//! What the model promises beyond parity: recomputation, dropout, learned positions.

use burn::module::{Module, Param};
use burn::tensor::{Device, Tensor};
use burn_lowbit::optim::GradientSums;
use burn_lowbit::parameters::{
    ParameterMapper, ParameterVisitor, map_parameters, visit_parameters,
};
use burn_lowbit::*;
use neox_config::{Init, Model, Positions};
use neox_model::{GptNeox, GptNeoxConfig, RandomKey, TokenBatch};

use crate::support::*;

on_every_backend!(recomputation_changes_no_bit, a_key_bias_that_softmax_cancels_costs_no_digits);

pub fn tiny_model() -> Model {
    Model {
        layers: 2,
        hidden: 16,
        heads: 2,
        kv_heads: 2,
        attention_bias: true,
        mlp_bias: true,
        intermediate: 40,
        max_positions: 12,
        vocab_multiple: 64,
        positions: Positions::Rotary { dims: 8, base: 10_000.0 },
        init: Init::Normal { std: 0.2 },
        output_init: Init::Normal { std: 0.1 },
        ..Model::default()
    }
}

/// Gathers every parameter's value, or the gradient of each that is trained.
struct Gather<'a>(Option<&'a GradientSums>, Vec<(String, Vec<f32>)>);

impl ParameterVisitor for Gather<'_> {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
        let tensor = self.0.map_or(Some(param.val()), |sums| sums.unscaled(param));
        assert!(tensor.is_some() || !param.is_require_grad(), "{path} has no gradient");
        self.1.extend(tensor.map(|tensor| (path.to_owned(), values(&tensor))));
    }
}

fn gather(model: &GptNeox, sums: Option<&GradientSums>) -> Vec<(String, Vec<f32>)> {
    let mut gather = Gather(sums, Vec::new());
    visit_parameters(model, &mut gather);
    gather.1
}

pub fn weights(model: &GptNeox) -> Vec<(String, Vec<f32>)> {
    gather(model, None)
}

pub fn gradients(model: &GptNeox, sums: &GradientSums) -> Vec<(String, Vec<f32>)> {
    gather(model, Some(sums))
}

/// Takes one micro batch through the model's stages.
pub fn accumulate(
    model: &GptNeox,
    batch: &TokenBatch,
    noise: RandomKey,
    recompute: Option<usize>,
    sums: &mut GradientSums,
) {
    let schedule =
        pass::Schedule { stages: model.config().stages(), micro_batches: 1, recompute, spared: 0 };
    model.run_pass(pass::Executor::default(), schedule.tasks(), &[(batch.clone(), noise)], sums);
}

fn build(config: &Model, precision: Precision, device: &Device) -> (GptNeox, Lowbit, TokenBatch) {
    let model = GptNeoxConfig::new(config, 64).init(RandomKey::new(1), &device.clone().autodiff());
    let (model, optimizer) =
        LowbitConfig::new(AdamConfig::new()).with_precision(precision).init(model).unwrap();
    let tokens: Vec<u32> = (0..39).map(|i| i * i % 61).collect();
    (model, optimizer, TokenBatch::new(&tokens, 12, device))
}

fn noisy_model() -> Model {
    Model {
        layers: 3,
        hidden_dropout: 0.1,
        attention_dropout: 0.2,
        positions: Positions::Learned,
        tied_head: true,
        ..tiny_model()
    }
}

fn recomputation_changes_no_bit(target: &Target) {
    let (model, optimizer, batch) = build(&noisy_model(), Precision::Fp16, &target.device);
    let run = |seed, recompute| {
        let mut sums = optimizer.begin_step(1);
        accumulate(&model, &batch, RandomKey::new(seed), recompute, &mut sums);
        gradients(&model, &sums)
    };
    let expected = run(5, None);
    assert!(run(5, Some(1)) == expected);
    assert!(run(5, Some(2)) == expected);
    assert!(run(6, None) != expected, "another key draws other masks");
}

fn a_key_bias_that_softmax_cancels_costs_no_digits(target: &Target) {
    struct AddToBias(Vec<f32>);

    impl ParameterMapper for AddToBias {
        fn map<const D: usize>(&mut self, path: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            if !path.ends_with("query_key_value.bias") {
                return param;
            }
            param.map(|bias| {
                let offset = Tensor::<1>::from_floats(&self.0[..], &bias.device());
                (bias.clone() + offset.cast(bias.dtype()).unsqueeze()).detach().require_grad()
            })
        }
    }

    // Heads of 8 dimensions, of which the first 4 turn; where each key starts in the bias.
    for (kv_heads, keys) in [(2, &[8, 32][..]), (1, &[16])] {
        let positions = Positions::Rotary { dims: 4, base: 10_000.0 };
        let config = Model { layers: 1, kv_heads, positions, ..tiny_model() };
        let run = |dimensions: std::ops::Range<usize>| {
            let mut offset = vec![0.0; config.qkv_width()];
            keys.iter().for_each(|&key| offset[key..][dimensions.clone()].fill(64.0));
            let (model, optimizer, batch) = build(&config, Precision::Fp16, &target.device);
            let model = map_parameters(model, &mut AddToBias(offset));
            let mut sums = optimizer.begin_step(1);
            accumulate(&model, &batch, RandomKey::new(0), None, &mut sums);
            (values(&model.logits(&batch.inputs)), gradients(&model, &sums))
        };
        let plain = run(0..0);
        assert!(run(4..8) == plain, "{kv_heads} keys");
        assert!(run(3..4).0 != plain.0, "a bias that turns is part of the function");
    }
}

#[test]
fn the_staged_backward_pass_equals_one_graph() {
    let (model, optimizer, batch) = build(&noisy_model(), Precision::Fp32, &Device::flex());
    let (mut staged, mut whole) = (optimizer.begin_step(1), optimizer.begin_step(1));
    accumulate(&model, &batch, RandomKey::new(5), Some(2), &mut staged);
    whole.backward(&model, model.loss(&batch, Some(RandomKey::new(5))));
    for ((path, staged), (_, whole)) in
        gradients(&model, &staged).iter().zip(gradients(&model, &whole))
    {
        assert_close(staged, &whole, 1e-6, path);
    }
}

#[test]
fn each_kind_of_dropout_acts_only_with_a_key() {
    let loss = |hidden_dropout, attention_dropout, noise| {
        let config = Model { hidden_dropout, attention_dropout, ..tiny_model() };
        let (model, _, batch) = build(&config, Precision::Fp32, &Device::flex());
        values(&model.loss(&batch, noise))[0]
    };
    let (plain, key) = (loss(0.0, 0.0, None), Some(RandomKey::new(1)));
    assert_eq!([loss(0.5, 0.5, None), loss(0.0, 0.0, key)], [plain; 2]);
    assert!((loss(0.5, 0.0, key) - plain).abs() > 1e-4);
    assert!((loss(0.0, 0.5, key) - plain).abs() > 1e-4);
}

#[test]
fn learned_positions_tell_equal_tokens_apart_in_every_sample() {
    for positions in [Positions::None, Positions::Learned] {
        let (model, ..) =
            build(&Model { positions, ..tiny_model() }, Precision::Fp32, &Device::flex());
        let logits = values(&model.logits(&TokenBatch::new(&[7; 6], 2, &Device::flex()).inputs));
        assert_eq!(logits[..128], logits[128..]);
        assert_eq!(
            relative_error(&logits[..64], &logits[64..128]) > 1e-3,
            positions == Positions::Learned
        );
        assert_close(
            &values(&model.next_token_logits(&[7, 7])),
            &logits[64..128],
            1e-6,
            "next token",
        );
    }
}

/// A norm after each table makes the model blind to how large the table is.
#[test]
fn stable_tables_are_normalised() {
    struct Enlarge;

    impl ParameterMapper for Enlarge {
        fn map<const D: usize>(&mut self, path: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            let is_table = matches!(path, "embed_in.weight" | "embed_positions.weight");
            if is_table { param.map(|table| table * 4) } else { param }
        }
    }

    for stable in [[true, true], [true, false], [false, true]] {
        let [stable_tokens, stable_positions] = stable;
        let config = Model {
            stable_tokens,
            stable_positions,
            positions: Positions::Learned,
            ..tiny_model()
        };
        let (model, _, batch) = build(&config, Precision::Fp32, &Device::flex());
        let enlarged = map_parameters(model.valid(), &mut Enlarge);
        let [before, after] = [model, enlarged].map(|model| values(&model.logits(&batch.inputs)));
        assert_eq!(relative_error(&after, &before) < 2e-3, stable == [true, true], "{stable:?}");
    }
}

#[test]
fn output_layers_have_their_own_init() {
    let (model, ..) = build(&tiny_model(), Precision::Fp32, &Device::flex());
    for (path, values) in weights(&model) {
        let spread = (values.iter().map(|x| x * x).sum::<f32>() / values.len() as f32).sqrt();
        let expected = match path.rsplit('.').take(2).collect::<Vec<_>>()[..] {
            ["bias", _] => 0.0,
            [_, layer] if layer.contains("norm") => 1.0,
            [_, "dense" | "dense_4h_to_h"] => 0.1,
            _ => 0.2,
        };
        assert!((spread - expected).abs() <= 0.15 * expected, "{path}: {spread}");
    }
}
