//! DPO's loss, against trl's from `fixtures/make_dpo.py` and against its definition.
//!
//! Errors are the largest difference in a tensor over that tensor's largest magnitude.

use burn::tensor::activation::{log_sigmoid, log_softmax};
use burn::tensor::{DType, Device, Int, Tensor};
use burn_lowbit::pass::{Executor, Schedule};
use burn_lowbit::*;
use lowbit_kernels::{Pairs, linear_preference_loss};
use neox_config::{Model, Parameter};
use neox_model::{GptNeoxConfig, RandomKey, TokenBatch};

use crate::model::{gradients, tiny_model};
use crate::support::*;

on_backends!(flex, cuda: dpo_is_trls_in_any_micro_batches);
on_every_backend!(the_head_takes_pairs_in_runs_of_classes);

fn dpo_is_trls_in_any_micro_batches(target: &Target) {
    let fixture = fixture("dpo");
    let tokens: Vec<u32> = fixture["tokens"].iter().collect();
    let counted: Vec<_> = fixture["counted"].iter::<i32>().map(|flag| flag == 1).collect();
    // The last is padding alone, as at the end of an epoch.
    let uneven = || {
        let pairs = tokens.chunks(3 * 26).zip(counted.chunks(3 * 24));
        pairs.chain([(&[0; 26][..], &[false; 24][..])]).collect()
    };
    let cases = [
        (Precision::Fp32, vec![(&tokens[..], &counted[..])], None, [1e-6, 3e-6]),
        (Precision::Fp32, uneven(), Some(1), [1e-6, 3e-6]),
        (Precision::Fp16, uneven(), None, [6e-4, 4e-3]),
    ];
    for (precision, micro_batches, recompute, [loss_bound, gradient_bound]) in cases {
        let load = |which: &str| {
            // As in trl, pairs take no dropout.
            let config = Model { hidden_dropout: 0.5, attention_dropout: 0.5, ..tiny_model() };
            let fetch =
                |it: &Parameter| fixture.get(&format!("{which}.{}", it.path)).cloned().ok_or(());
            let model =
                GptNeoxConfig::new(&config, 64).load(&target.device.clone().autodiff(), fetch);
            let settings = LowbitConfig::new(AdamConfig::new()).with_precision(precision);
            settings
                .with_loss_scale(Some(LossScalerConfig::fixed(1024.0)))
                .init(model.unwrap())
                .unwrap()
        };
        let ((reference, _), (policy, mut optimizer)) = (load("reference"), load("policy"));
        let paired = |(tokens, counted)| {
            let batch = TokenBatch::masked(tokens, counted, 12, &target.device);
            let reference =
                values(&reference.log_probabilities(Executor::default(), batch.clone()));
            (batch.paired(&reference, 0.3), RandomKey::new(0))
        };
        let batches: Vec<_> = micro_batches.into_iter().map(paired).collect();
        let counts: Vec<_> = batches.iter().map(|(batch, _)| batch.counted()).collect();
        let mut sums = optimizer.begin_weighted_step(&counts);
        let schedule = Schedule { stages: 4, micro_batches: batches.len(), recompute, spared: 0 };
        let rewards = values(&Tensor::cat(
            policy.run_pass(Executor::default(), schedule.tasks(), &batches, &mut sums),
            0,
        ));

        let check = |name: &str, ours: &[f32], bound| {
            let error = relative_error(ours, &floats(&fixture[name]));
            println!("{precision:?} {name}: {error:.1e}");
            assert_within(error, bound, name);
        };
        let margins: Vec<_> = rewards.chunks(2).map(|pair| pair[0] - pair[1]).collect();
        check("margin", &[margins.iter().sum::<f32>() / 5.0], gradient_bound);
        check("accuracy", &[margins.iter().filter(|&&it| it > 0.0).count() as f32 / 5.0], 0.0);
        let ours = gradients(&policy, &sums);
        assert_eq!(ours.len(), fixture.keys().filter(|key| key.starts_with("grad.")).count());
        ours.iter().for_each(|(path, ours)| check(&format!("grad.{path}"), ours, gradient_bound));
        check("loss", &[optimizer.step(0.0, policy, sums).unwrap().1.loss as f32], loss_bound);
    }
}

fn the_head_takes_pairs_in_runs_of_classes(target: &Target) {
    let (targets, answers) = ([0, 49, 7, 7, 20, 3, 48], [0, 0, 1, 2, 3, 3, 3]);
    let (reference, beta, cap) = ([-9.0, -2.0, -4.0, -11.0], 0.5, 1.5);
    let results = |device: &Device, dtype, is_fused| {
        let [x, weight] = [([7, 12], 0), ([50, 12], 1)]
            .map(|(shape, seed)| random(shape, seed, dtype, device).autodiff().require_grad());
        let targets = Tensor::<1, Int>::from_data(targets, &x.device());
        let reference = tensor(&reference, [4], DType::F32, &x.device());
        let loss = if is_fused {
            let pairs = Pairs { answers: Tensor::from_data(answers, device), reference, beta };
            linear_preference_loss(x.clone(), weight.clone(), targets, pairs, 20, Some(cap), None).0
        } else {
            let logits = (x.clone().matmul(weight.clone().transpose()) / cap).tanh() * cap;
            let picked = log_softmax(logits, 1).gather(1, targets.reshape([7, 1]));
            let sums = [0..2, 2..3, 3..4, 4..7].map(|rows| picked.clone().slice([rows]).sum());
            let rewards = ((Tensor::cat(sums.into(), 0) - reference) * beta).reshape([2, 2]);
            -log_sigmoid(rewards.clone().narrow(1, 0, 1) - rewards.narrow(1, 1, 1)).mean()
        };
        let gradients = loss.backward();
        let [x, weight] = [x, weight].map(|it| values(&it.grad(&gradients).unwrap()));
        [values(&loss), x, weight]
    };
    let expected = results(&Device::flex(), DType::F32, false);
    for &dtype in target.dtypes {
        for (ours, expected) in results(&target.device, dtype, true).iter().zip(&expected) {
            assert_close(ours, expected, tolerance(dtype), &format!("{dtype:?}"));
        }
    }
}
