//! Tensors of more than 2³¹ elements, where a 32-bit index would go wrong.

use std::sync::Mutex;

use burn::module::Param;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_lowbit::*;

use crate::support::*;

/// The tests take turns, for the sake of memory.
static TURN: Mutex<()> = Mutex::new(());

#[test]
#[ignore = "needs 12 GB of memory"]
fn a_huge_parameter_is_right_at_head_and_tail() {
    const LEN: usize = (1 << 31) + 4097;
    let (_turn, device) = (TURN.lock(), Device::flex());
    let ends = [0..3, LEN - 3..LEN];
    let zeros = || Tensor::<1>::zeros([LEN], (&device, DType::BF16));
    let weight = Param::from_tensor(zeros().autodiff());
    let (mut weight, mut optimizer) = LowbitConfig::new(AdamConfig::new())
        .with_precision(Precision::Bf16)
        .with_weights(WeightFormat::Stochastic)
        .with_state(StateFormat::LogSpan4)
        .init(weight)
        .unwrap();

    // The second step has no gradient, so it moves by what the first has stored.
    for size in [1.0, 0.0] {
        let grad = ends.iter().zip([2.0, -2.0]).fold(zeros(), |grad, (end, sign)| {
            let values = tensor(&[sign * size, 0.0, sign * size], [3], DType::BF16, &device);
            grad.slice_assign([end.clone()], values)
        });
        let mut sums = optimizer.begin_step(1);
        sums.add(&weight, grad);
        let report;
        (weight, report) = optimizer.step(0.5, weight, sums).unwrap();
        let gradient_norm = 4.0 * f64::from(size);
        assert_eq!(report.outcome, StepOutcome::Applied { gradient_norm, copied: 0 });
    }
    let second = (0.09 / 0.19) / (0.000_999f32 / 0.001_999).sqrt();
    for (end, sign) in ends.into_iter().zip([-0.5, 0.5]) {
        let (actual, moved) = (values(&weight.val().inner().slice([end])), sign * (1.0 + second));
        assert_close(&actual, &[moved, 0.0, moved], tolerance(DType::BF16), "weights");
    }
}

/// The micro batch and the vocabulary of GPT-NeoX's pythia/70M.yml.
#[test]
#[ignore = "takes 3.3 billion logits"]
fn a_huge_loss_head_is_right_at_head_and_tail() {
    const TOKENS: usize = 32 * 2048;
    let (_turn, device) = (TURN.lock(), Device::flex().autodiff());
    let (x, table) = (noise(TOKENS * 2, 1), random([50_304, 2], 2, DType::F32, &device));
    let gradient = |rows: std::ops::Range<usize>| {
        let len = rows.len();
        let x =
            tensor(&x[2 * rows.start..2 * rows.end], [len, 2], DType::F32, &device).require_grad();
        let targets = TensorData::new(rows.map(|row| row as i32 % 50_304).collect(), [len]);
        let targets = Tensor::<1, Int>::from_data(targets, &device);
        let chunks = lowbit_kernels::Chunks::Tokens(512);
        let loss = lowbit_kernels::linear_cross_entropy(
            x.clone(),
            table.clone(),
            targets,
            chunks,
            None,
            None,
        );
        values(&x.grad(&(loss * len as f32).backward()).unwrap())
    };
    let all = gradient(0..TOKENS);
    assert_close(&all[..8], &gradient(0..4), 1e-6, "head");
    assert_close(&all[2 * TOKENS - 8..], &gradient(TOKENS - 4..TOKENS), 1e-6, "tail");
}
