//! The output projection and its loss, a chunk of tokens at a time.

use burn::tensor::{DType, Int, Tensor};

use crate::autodiff::{is_tracked, raw, with_partial_backward};
use crate::cross_entropy::cross_entropy;
use crate::elementwise::scale;
use crate::{Ranks, column_sums, matmul, matmul_accumulate};

/// The logits' gradient is formed before the loss scale is known, and unscaled it would round to
/// zero in FP16. But softmax − one-hot lies in [−1, 1], so this gain cannot overflow, and it
/// keeps probabilities down to 2e-12. The true factor is applied to the FP32 sums at the end.
const GAIN: f32 = 32768.0;

/// The mean cross-entropy of the logits x · weightᵀ against `targets`, as FP32 of shape `[1]`.
///
/// `x` is `[tokens, hidden]` and `weight` is `[classes, hidden]`. Logits are FP32 and exist for
/// `chunk` tokens at a time. When an input is tracked, each chunk's gradients are taken on the
/// spot, so the backward pass recomputes nothing. A target that names no class gives NaN.
pub fn linear_cross_entropy(
    x: Tensor<2>,
    weight: Tensor<2>,
    targets: Tensor<1, Int>,
    chunk: usize,
) -> Tensor<1> {
    split_cross_entropy(x, weight, targets, chunk, None)
}

/// The same where each of `ranks`, if there are any, has an equal shard of the classes in its
/// `weight`, and all have the same `x` and `targets`. They exchange three numbers for each token,
/// and no logits.
///
/// Each gets the whole loss, and the part of the gradient of `x` that its own classes give.
pub fn split_cross_entropy(
    x: Tensor<2>,
    weight: Tensor<2>,
    targets: Tensor<1, Int>,
    chunk: usize,
    ranks: Option<&dyn Ranks>,
) -> Tensor<1> {
    let (tokens, dtype) = (x.dims()[0], x.dtype());
    assert_eq!(targets.dims(), [tokens], "each token has one target");
    assert!(tokens > 0 && chunk > 0, "a mean needs at least one token");
    let (for_x, for_weight) = (is_tracked(&x), is_tracked(&weight));
    let inputs = [x.clone().into_dispatch(), weight.clone().into_dispatch()];
    let (x, weight, targets) = (x.inner(), weight.inner(), targets.inner());

    let (mut losses, mut grad_x, mut grad_weight) = (Vec::new(), Vec::new(), None);
    for first in (0..tokens).step_by(chunk) {
        let count = chunk.min(tokens - first);
        let rows = x.clone().narrow(0, first, count);
        let logits = matmul(rows.clone(), weight.clone().transpose(), DType::F32);
        let targets = targets.clone().narrow(0, first, count);
        let (loss, grad) = cross_entropy(logits, targets, GAIN, dtype, ranks);
        losses.push(loss);
        if for_x {
            grad_x.push(matmul(grad.clone(), weight.clone(), DType::F32));
        }
        if for_weight {
            grad_weight = Some(match grad_weight {
                None => matmul(grad.transpose(), rows, DType::F32),
                Some(total) => matmul_accumulate(total, grad.transpose(), rows),
            });
        }
    }

    // Not Burn's `mean`: on a GPU it tunes itself first, by probes that take 2 GiB.
    let loss = column_sums(Tensor::cat(losses, 0).reshape([tokens, 1]), DType::F32) / tokens as f32;
    if !for_x && !for_weight {
        return loss;
    }
    with_partial_backward(loss, inputs, move |grad| {
        let factor = grad / (GAIN * tokens as f32);
        [for_x.then(|| Tensor::cat(grad_x, 0)), grad_weight]
            .map(|sums| Some(raw(scale(sums?, factor.clone(), dtype))))
    })
}
