//! Gradients in FP16's range, against the FP32 values that they were rounded from.

use burn::module::{Module, Param};
use burn::nn::attention::{MhaInput, MultiHeadAttention, MultiHeadAttentionConfig};
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::tensor::activation::relu;
use burn::tensor::{DType, Device, Int, Tensor, f16};
use burn_lowbit::monitor::TensorReading;
use burn_lowbit::parameters::{ParameterMapper, map_parameters};
use burn_lowbit::*;
use neox_config::{Init, Model};
use neox_model::{GptNeoxConfig, RandomKey, TokenBatch};

use super::{Vectors, normal, times, watched};
use crate::model::{accumulate, gradients, tiny_model};
use crate::support::*;

const LEN: usize = 4096;

fn read(grads: &[Vec<f32>]) -> Vec<TensorReading> {
    let weights: Vec<_> = grads.iter().map(|grad| vec![1.0; grad.len()]).collect();
    let mut vectors = Vectors::new(&watched(LossScalerConfig::fixed(1.0)), &weights);
    vectors.step(0.01, grads).reading.unwrap().tensors
}

/// The share of the gradients that are not zero whose rounded magnitude passes `test`.
fn true_share(grads: &[f32], test: impl Fn(f32) -> bool) -> f64 {
    let real = || grads.iter().filter(|&&grad| grad != 0.0);
    let passing = real().filter(|&&grad| test(f16::from_f32(grad).to_f32().abs()));
    passing.count() as f64 / real().count() as f64
}

#[test]
fn underflow_is_the_share_rounded_to_zero_whatever_a_tables_unused_rows() {
    let device = Device::flex();
    for size in [1e-10, 1e-8, 2e-8, 6e-8, 2e-7, 1e-6, 1e-5, 1e-3, 1.0] {
        let mut grads = times(normal(LEN, 1), size);
        let dense = (read(&[grads.clone()])[0].underflow, true_share(&grads, |x| x == 0.0));

        grads[16 * 64..].fill(0.0);
        let table = EmbeddingConfig::new(64, 64).init(&device.clone().autodiff());
        let (table, mut optimizer) = watched(LossScalerConfig::fixed(1.0)).init(table).unwrap();
        let mut sums = optimizer.begin_step(1);
        sums.add(&table.weight, tensor(&grads, [64, 64], DType::F16, &device));
        let reading = optimizer.step(0.01, table, sums).unwrap().1.reading.unwrap();
        let sparse = (reading.tensors[0].underflow, true_share(&grads, |x| x == 0.0));

        for (found, expected) in [dense, sparse] {
            assert!((found.unwrap() - expected).abs() < 0.04, "{size:e}: {found:?} for {expected}");
        }
    }
}

/// As the rows of queries and keys do, beside those of values.
#[test]
fn whole_rows_that_underflow_beside_faint_ones_are_counted() {
    let grads = [times(normal(3 * LEN / 4, 1), 1e-10), times(normal(LEN / 4, 2), 1e-5)].concat();
    let expected = true_share(&grads, |rounded| rounded == 0.0);
    assert!((read(&[grads])[0].underflow.unwrap() - expected).abs() < 0.01);
}

#[test]
fn dead_units_among_healthy_gradients_are_not_underflow() {
    let mut grads = times(normal(LEN, 2), 1e-4);
    grads.iter_mut().step_by(2).for_each(|grad| *grad = 0.0);
    grads[..LEN / 2].fill(0.0);
    let mut one_used_row = vec![0.0; 1 << 18];
    one_used_row[..64].fill(1e-4);
    let readings = read(&[grads, vec![0.0; LEN], one_used_row]);
    assert!(readings[0].underflow.unwrap() < 0.005, "{readings:?}");
    assert_eq!([readings[1].underflow, readings[2].underflow], [None; 2]);
}

#[test]
fn a_tensor_of_zeros_has_underflowed_if_another_is_fading() {
    let of_sizes = |sizes: [f32; 3]| sizes.map(|size| times(normal(LEN, 3), size));
    assert_eq!(read(&of_sizes([1e-10, 1e-5, 1.0]))[0].underflow, Some(1.0));
    let mut last_survivor = vec![0.0; 1 << 18];
    last_survivor[0] = 6e-8;
    assert_eq!(read(&[last_survivor, normal(LEN, 3)])[0].underflow, Some(1.0));
}

#[test]
fn a_loss_of_zero_has_gradients_of_zero_without_underflow() {
    let Vectors { module, mut optimizer } =
        Vectors::new(&watched(LossScalerConfig::fixed(1.0)), &[vec![-1.0; 8]]);
    let mut sums = optimizer.begin_step(1);
    sums.backward(&module, relu(module[0].val()).sum());
    let (_, report) = optimizer.step(0.01, module, sums).unwrap();
    assert_eq!(report.reading.unwrap().tensors[0].underflow, None);
}

#[test]
fn the_shares_at_both_ends_of_the_range_are_exact_and_only_for_fp16() {
    let clear_of_zero = normal(LEN, 4).into_iter().map(|x| x.abs() * 1e-3 + 1e-7).collect();
    let grads = [clear_of_zero, times(normal(LEN, 5), 1e4)];
    let readings = read(&grads);
    let subnormal = true_share(&grads[0], |rounded| rounded < 2f32.powi(-14));
    let high = true_share(&grads[1], |rounded| rounded >= 16_384.0);
    assert!(subnormal > 0.01 && high > 0.01);
    assert_eq!([readings[0].subnormal, readings[0].near_overflow], [Some(subnormal), Some(0.0)]);
    assert_eq!([readings[1].subnormal, readings[1].near_overflow], [Some(0.0), Some(high)]);

    let in_bf16 = watched(LossScalerConfig::fixed(1.0)).with_precision(Precision::Bf16);
    let reading = Vectors::new(&in_bf16, &grads).step(0.01, &grads).reading.unwrap();
    let names: Vec<_> = reading.tensors[0].figures().map(|(name, _)| name).collect();
    assert_eq!(
        names,
        ["first_moment_error", "second_moment_error", "update_error", "lost_updates"]
    );
}

#[derive(Module, Debug)]
struct Block {
    table: Embedding,
    attention: MultiHeadAttention,
    mlp: Linear,
}

/// Uniform within ±1/4, whatever Burn's own generator holds.
struct Seeded(u64);

impl ParameterMapper for Seeded {
    fn map<const D: usize>(&mut self, _: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.0 += 1;
        param.map(|x| {
            (random(x.dims(), self.0, DType::F32, &x.device()) / 4).detach().require_grad()
        })
    }
}

#[test]
fn burns_own_layers_raise_no_alarm_for_their_key_bias_or_unused_rows() {
    let device = Device::flex().autodiff();
    let block = Block {
        table: EmbeddingConfig::new(64, 32).init(&device),
        attention: MultiHeadAttentionConfig::new(32, 2).with_dropout(0.0).init(&device),
        mlp: LinearConfig::new(32, 32).init(&device),
    };
    let config = watched(LossScalerConfig::fixed(1.0));
    let (block, mut optimizer) = config.init(map_parameters(block, &mut Seeded(0))).unwrap();
    let x = block.table.forward(Tensor::<1, Int>::arange(0..8, &device).reshape([1, 8]));
    let x = block.attention.forward(MhaInput::self_attn(x)).context;
    let mut sums = optimizer.begin_step(1);
    sums.backward(&block, relu(block.mlp.forward(x)).cast(DType::F32).mean());

    let key_bias = values(&sums.unscaled(block.attention.key.bias.as_ref().unwrap()).unwrap());
    assert!(key_bias.iter().filter(|&&grad| grad == 0.0).count() >= 4, "{key_bias:?}");
    let (_, report) = optimizer.step(0.01, block, sums).unwrap();
    assert_eq!(report.warnings, []);
    for tensor in report.reading.unwrap().tensors {
        assert!(tensor.underflow.unwrap() < 0.05, "{tensor:?}");
    }
}

#[test]
fn a_transformers_underflow_is_the_share_of_zeros_that_fp32_does_not_have() {
    let device = Device::flex();
    let tokens: Vec<u32> = (0..39).map(|i| i * i % 61).collect();
    let batch = TokenBatch::new(&tokens, 12, &device);
    for (std, warns) in [(2e-2, false), (3e-3, true), (1e-3, true), (3e-4, true)] {
        let init = Init::Normal { std };
        let shape = Model { hidden: 32, init, output_init: init, ..tiny_model() };
        let step_in = |precision| {
            let model =
                GptNeoxConfig::new(&shape, 64).init(RandomKey::new(1), &device.clone().autodiff());
            let config = watched(LossScalerConfig::fixed(1.0)).with_precision(precision);
            let (model, mut optimizer) = config.init(model).unwrap();
            let mut sums = optimizer.begin_step(1);
            accumulate(&model, &batch, RandomKey::new(0), None, &mut sums);
            (gradients(&model, &sums), optimizer.step(0.01, model, sums).unwrap().1)
        };
        let ((rounded, report), (exact, _)) = (step_in(Precision::Fp16), step_in(Precision::Fp32));
        let readings = report.reading.unwrap().tensors;
        let all = rounded.iter().zip(&exact).zip(readings);
        for (((path, rounded), (_, exact)), reading) in all {
            // The monitor cannot tell the unused part of a key's bias from its faint neighbours.
            let all_count = path.ends_with("query_key_value.bias");
            let real = || rounded.iter().zip(exact).filter(|&(_, &x)| all_count || x != 0.0);
            let expected =
                real().filter(|&(&x, _)| x == 0.0).count() as f64 / real().count() as f64;
            let found = reading.underflow.unwrap();
            // A bias is never given a higher share than its layer's weight.
            let agrees =
                (found - expected).abs() < 0.03 || path.ends_with("bias") && found < expected;
            assert!(agrees, "{std} {path}: {found} for {expected}");
        }
        assert_eq!(report.warnings.len(), usize::from(warns), "{std}");
    }
}
