//! Muon's update, composed of other kernels: the fused update advances the momentum, matrix products
//! orthogonalise it, and the fused update applies the result. So it takes any format and backend.

use burn::tensor::{DType, Tensor};
use lowbit_spec::rules::{MuonConfig, RuleConfig, SgdConfig};
use lowbit_spec::{StateFormat, WeightFormat};

use super::{Layout, ParameterState, Step};
use crate::elementwise::scale;
use crate::{SquareSums, matmul, matmul_accumulate};

/// Jordan's quintic. In five steps it takes most singular values to between 0.7 and 1.2.
const QUINTIC: [f64; 3] = [3.4445, -4.7750, 2.0315];
/// A momentum with a smaller norm is not scaled up any further, so that one of zeros stays so.
const LEAST_NORM: f64 = 1e-7;

/// The rule that keeps the same moment, and follows it as it is.
pub(super) fn summing(muon: MuonConfig) -> RuleConfig {
    SgdConfig::new().with_momentum(muon.momentum).with_nesterov(muon.nesterov).into()
}

/// One of the two fused updates that a step is made of.
pub(super) struct Half {
    pub state: ParameterState,
    pub step: Step,
}

/// The first half holds the momentum, and adds its look-ahead to FP32 zeros. The second holds what
/// the weight's format keeps, decays the weight, and moves it along the gradient that it is given.
pub(super) fn halves(muon: MuonConfig, state: ParameterState, step: &Step) -> [Half; 2] {
    let plain = SgdConfig::new().with_momentum(0.0).with_weight_decay(muon.weight_decay);
    let descent = Step { rule: plain.into(), gradient_factor: 1.0, ..*step };
    // The rate turns SGD's running sum into Muon's running mean.
    let momentum = Step { rule: summing(muon), lr: muon.momentum - 1.0, ..*step };

    let whole = *state.layout();
    let of_momentum = Layout { dtype: DType::F32, weights: WeightFormat::Master, ..whole };
    let of_weight =
        Layout { moments: descent.rule.moments(), state: StateFormat::Float32, ..whole };
    let mut tensors = state.into_tensors();
    let remainder =
        ParameterState::from_tensors(of_weight, tensors.by_ref().take(of_weight.tensors().count()));
    [
        Half { state: ParameterState::from_tensors(of_momentum, tensors), step: momentum },
        Half { state: remainder, step: descent },
    ]
}

/// The update for a matrix whose FP32 `momentum` this is. Each matrix that is
/// [fused](Step::fused_rows) in it is orthogonalised alone, by products in `dtype`.
pub(super) fn direction(
    muon: MuonConfig,
    momentum: Tensor<2>,
    fused_rows: Option<[usize; 3]>,
    dtype: DType,
) -> Tensor<2> {
    let Some(runs) = fused_rows else { return orthogonalize(muon, momentum, dtype) };
    let ([rows, columns], period) = (momentum.dims(), runs.iter().sum::<usize>());
    let (turns, mut start) = (rows / period, 0);
    let momentum = momentum.reshape([turns, period, columns]);
    let parts = runs.into_iter().filter(|&run| run > 0).map(move |run| {
        let part = momentum.clone().narrow(1, start, run).reshape([turns * run, columns]);
        start += run;
        orthogonalize(muon, part, dtype).reshape([turns, run, columns])
    });
    Tensor::cat(parts.collect(), 1).reshape([rows, columns])
}

/// Newton-Schulz iterations, `X ← aX + (bA + cA²)X` with `A = XXᵀ`, and then the rule's scale.
fn orthogonalize(muon: MuonConfig, x: Tensor<2>, dtype: DType) -> Tensor<2> {
    let ([rows, columns], device) = (x.dims(), x.device());
    let constant = |value: f64| Tensor::<1>::full([1], value, (&device, DType::F32));
    let times = |x: Tensor<2>, factor: &Tensor<1>| scale(x, factor.clone(), dtype);
    let [a, b, c] = QUINTIC.map(constant);

    // The iteration diverges from a singular value well over 1, and none is over this norm.
    let mut squares = SquareSums::default();
    squares.push(x.clone());
    let norm = squares.finish().expect("it has a tensor").sqrt().clamp_min(LEAST_NORM);
    let mut x = times(x, &norm.recip());
    for _ in 0..muon.ns_steps {
        // Of a tall matrix, `XᵀX` is the smaller product, and it then multiplies from the right.
        let in_order = |square, x| if rows > columns { (x, square) } else { (square, x) };
        let (right, left) = in_order(x.clone().transpose(), x.clone());
        let gram = matmul(left, right, dtype);
        let polynomial = matmul_accumulate(times(gram.clone(), &b), times(gram.clone(), &c), gram);
        let (left, right) = in_order(polynomial, x.clone());
        x = matmul_accumulate(times(x, &a), left, right);
    }
    // An orthogonal matrix has a root mean square of one over the root of its longer side.
    times(x, &constant(muon.update_rms(columns) * (rows.max(columns) as f64).sqrt()))
}
