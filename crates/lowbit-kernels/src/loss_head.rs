//! The output projection and its loss, a chunk of the logits at a time.

use std::ops::Range;

use burn::tensor::kind::Basic;
use burn::tensor::{DType, Int, IntDType, Tensor};

use crate::autodiff::{is_tracked, raw, with_partial_backward};
use crate::cross_entropy::{Softmax, cross_entropy, summarize};
use crate::elementwise::scale;
use crate::host::ranges;
use crate::soft_cap::{soft_cap, soft_cap_gradient};
use crate::{Ranks, column_sums, matmul, matmul_accumulate};

/// Unscaled, the logits' gradient would round to zero in FP16. But softmax − one-hot lies in [−1, 1],
/// so this gain cannot overflow, and it keeps probabilities down to 2e-12. The true factor, with the
/// loss scale, is applied to the FP32 sums at the end.
const GAIN: f32 = 32768.0;

/// Which logits exist at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chunks {
    /// Those of so many tokens. Their gradients are taken on the spot, and the weight's is summed
    /// whole in FP32.
    Tokens(usize),
    /// Those of so many classes. The backward pass works them out again, which is a fourth product,
    /// but never holds more than one chunk of the weight's gradient in FP32.
    Classes(usize),
}

/// The mean cross-entropy of the logits x · weightᵀ against `targets`, as FP32 of shape `[1]`.
///
/// `x` is `[tokens, hidden]` and `weight` is `[classes, hidden]`. Logits are FP32, and pass through
/// [`soft_cap`]. A target that names no class gives NaN.
///
/// Each of `ranks`, if there are any, has an equal shard of the classes in its `weight`, and all have
/// the same `x` and `targets`. They exchange three numbers for each token and chunk, and no logits.
/// Each gets the whole loss, and the part of the gradient of `x` that its own classes give.
pub fn linear_cross_entropy(
    x: Tensor<2>,
    weight: Tensor<2>,
    targets: Tensor<1, Int>,
    chunks: Chunks,
    cap: Option<f32>,
    ranks: Option<&dyn Ranks>,
) -> Tensor<1> {
    let (tokens, Chunks::Tokens(chunk) | Chunks::Classes(chunk)) = (x.dims()[0], chunks);
    assert_eq!(targets.dims(), [tokens], "each token has one target");
    assert!(tokens > 0 && chunk > 0, "a mean needs at least one token");
    let inputs = [x.clone().into_dispatch(), weight.clone().into_dispatch()];
    let head = Head {
        for_x: is_tracked(&x),
        for_weight: is_tracked(&weight),
        first_class: ranks.map_or(0, |ranks| ranks.rank() * weight.dims()[0]),
        x: x.inner(),
        weight: weight.inner(),
        targets: targets.inner().cast(IntDType::I32),
        cap,
    };
    let has_gradients = head.for_x || head.for_weight;
    let (losses, gradients) = match chunks {
        Chunks::Tokens(_) => head.by_tokens(chunk, ranks),
        Chunks::Classes(_) => head.by_classes(chunk, ranks),
    };
    // Not Burn's `mean`: on a GPU it tunes itself first, by probes that take 2 GiB.
    let loss = column_sums(losses.reshape([tokens, 1]), DType::F32) / tokens as f32;
    if !has_gradients {
        return loss;
    }
    with_partial_backward(loss, inputs, move |grad| {
        gradients(grad / (GAIN * tokens as f32)).map(|gradient| gradient.map(raw))
    })
}

/// The gradients of `x` and of the weight, given the factor for their sums.
type Gradients = Box<dyn FnOnce(Tensor<1>) -> [Option<Tensor<2>>; 2] + Send>;

struct Head {
    x: Tensor<2>,
    weight: Tensor<2>,
    targets: Tensor<1, Int>,
    cap: Option<f32>,
    /// That of the weight's first row.
    first_class: usize,
    for_x: bool,
    for_weight: bool,
}

impl Head {
    fn by_tokens(self, chunk: usize, ranks: Option<&dyn Ranks>) -> (Tensor<1>, Gradients) {
        let (dtype, for_x) = (self.x.dtype(), self.for_x);
        let (mut losses, mut grad_x, mut grad_weight) = (Vec::new(), Vec::new(), None);
        for tokens in ranges(self.x.dims()[0], chunk) {
            let (x, targets) = (rows(&self.x, &tokens), rows(&self.targets, &tokens));
            let logits = self.logits(&x, &self.weight);
            let (loss, grad) = match ranks {
                None => cross_entropy(logits.clone(), targets, GAIN, dtype),
                Some(ranks) => {
                    let own = summarize(logits.clone(), targets.clone(), self.first_class);
                    let softmax = Softmax::new(ranks.gather(own), targets);
                    let grad = softmax.gradient(logits.clone(), self.first_class, GAIN, dtype);
                    (softmax.losses, grad)
                }
            };
            let grad = soft_cap_gradient(grad, logits, self.cap);
            losses.push(loss);
            if for_x {
                grad_x.push(matmul(grad.clone(), self.weight.clone(), DType::F32));
            }
            if self.for_weight {
                grad_weight = Some(add_product(grad_weight, grad.transpose(), x));
            }
        }
        let gradients = move |factor: Tensor<1>| {
            [for_x.then(|| Tensor::cat(grad_x, 0)), grad_weight]
                .map(|sums| Some(scale(sums?, factor.clone(), dtype)))
        };
        (Tensor::cat(losses, 0), Box::new(gradients))
    }

    fn by_classes(self, chunk: usize, ranks: Option<&dyn Ranks>) -> (Tensor<1>, Gradients) {
        let ([classes, _], dtype) = (self.weight.dims(), self.x.dtype());
        let summary = |run: Range<usize>| {
            let logits = self.logits(&self.x, &rows(&self.weight, &run));
            summarize(logits, self.targets.clone(), self.first_class + run.start)
        };
        let own = Tensor::cat(ranges(classes, chunk).map(summary).collect(), 0);
        let all = ranks.iter().fold(own, |own, ranks| ranks.gather(own));
        let softmax = Softmax::new(all, self.targets.clone());
        let losses = softmax.losses.clone();
        let gradients = move |factor: Tensor<1>| {
            // Only as room to fill: Flex would copy its own zeros.
            let room = || scale(self.weight.clone(), factor.clone(), dtype);
            let (mut grad_x, mut grad_weight) = (None, self.for_weight.then(room));
            for run in ranges(classes, chunk) {
                let weight = rows(&self.weight, &run);
                let logits = self.logits(&self.x, &weight);
                let grad =
                    softmax.gradient(logits.clone(), self.first_class + run.start, GAIN, dtype);
                let grad = soft_cap_gradient(grad, logits, self.cap);
                if self.for_x {
                    grad_x = Some(add_product(grad_x, grad.clone(), weight));
                }
                grad_weight = grad_weight.map(|whole| {
                    let sums = matmul(grad.transpose(), self.x.clone(), DType::F32);
                    whole.slice_assign([run], scale(sums, factor.clone(), dtype))
                });
            }
            [grad_x.map(|sums| scale(sums, factor.clone(), dtype)), grad_weight]
        };
        (losses, Box::new(gradients))
    }

    fn logits(&self, x: &Tensor<2>, weight: &Tensor<2>) -> Tensor<2> {
        soft_cap(matmul(x.clone(), weight.clone().transpose(), DType::F32), self.cap)
    }
}

fn rows<const D: usize, K: Basic>(tensor: &Tensor<D, K>, run: &Range<usize>) -> Tensor<D, K> {
    tensor.clone().narrow(0, run.start, run.len())
}

fn add_product(sums: Option<Tensor<2>>, lhs: Tensor<2>, rhs: Tensor<2>) -> Tensor<2> {
    match sums {
        Some(sums) => matmul_accumulate(sums, lhs, rhs),
        None => matmul(lhs, rhs, DType::F32),
    }
}
