//! The output projection and its loss, a chunk of the logits at a time.

mod projection;

use std::ops::Range;

use burn::backend::Flex;
use burn::tensor::kind::Basic;
use burn::tensor::{DType, Int, IntDType, Tensor};

use crate::autodiff::{is_tracked, raw, with_partial_backward};
use crate::cross_entropy::{Softmax, cross_entropy, summarize};
use crate::elementwise::scale;
use crate::embedding::sums_by_id;
use crate::host::{empty, ranges};
use crate::soft_cap::{soft_cap, soft_cap_gradient};
use crate::{Arithmetic, Operand, Ranks, column_sums};
use projection::{Projection, Share};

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
    /// Those of so many tokens, whose gradients are kept. The backward pass then takes the weight's for so
    /// many classes at a time. The bits are those of [`Tokens`](Self::Tokens), in less memory if the
    /// tokens are few.
    TokensThenClasses(usize, usize),
    /// Those of so many classes. The backward pass works them out again, which is a fourth product,
    /// but never holds more than one chunk of the weight's gradient in FP32.
    Classes(usize),
}

/// How logits are made.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Logits {
    /// That of [`soft_cap`].
    pub cap: Option<f32>,
    /// Whether all three products are INT8, where a weight in floats is trained. The logits' gradient is
    /// then rounded at random: to the nearest, the small probabilities would all be lost.
    pub in_int8: bool,
}

impl From<Option<f32>> for Logits {
    fn from(cap: Option<f32>) -> Self {
        Self { cap, in_int8: false }
    }
}

/// The mean cross-entropy of the logits x · weightᵀ against `targets`, as FP32 of shape `[1]`.
///
/// `x` is `[tokens, hidden]` and `weight` is `[classes, hidden]`. Logits are FP32.
/// A target that names no class gives NaN.
///
/// Each of `ranks`, if there are any, has an equal shard of the classes in its `weight`, and all have
/// the same `x` and `targets`. They exchange three numbers for each token and chunk, and no logits.
/// Each gets the whole loss, and the part of the gradient of `x` that its own classes give.
pub fn linear_cross_entropy(
    x: Tensor<2>,
    weight: impl Into<Operand>,
    targets: Tensor<1, Int>,
    chunks: Chunks,
    logits: impl Into<Logits>,
    ranks: Option<&dyn Ranks>,
) -> Tensor<1> {
    let (tokens, weight) = (x.dims()[0], weight.into());
    let inputs = [x.clone().into_dispatch(), weight.input()];
    let head = Head::new(x, weight, targets, logits.into(), ranks);
    let has_gradients = head.for_x || head.for_weight;
    let (losses, gradients) = match chunks {
        Chunks::Tokens(chunk) => head.by_tokens(chunk, None, ranks),
        Chunks::TokensThenClasses(chunk, classes) => head.by_tokens(chunk, Some(classes), ranks),
        Chunks::Classes(chunk) => {
            let (softmax, gains) = (head.softmax(chunk, ranks), head.full_gains(tokens));
            (softmax.losses.clone(), head.by_classes(chunk, softmax, gains))
        }
    };
    if !has_gradients {
        return mean(losses);
    }
    with_partial_backward(mean(losses), inputs, move |grad| {
        gradients(grad / (GAIN * tokens as f32)).map(|gradient| gradient.map(raw))
    })
}

/// How a batch's tokens make up pairs of a chosen and a rejected answer.
#[derive(Clone, Debug)]
pub struct Pairs {
    /// For each token, its answer: 2i is the chosen one of pair i, and 2i + 1 the rejected one.
    pub answers: Tensor<1, Int>,
    /// For each answer, its FP32 log-probability under the reference model.
    pub reference: Tensor<1>,
    /// An answer's reward is this times what its log-probability has gained over the reference's.
    pub beta: f32,
}

/// The loss of direct preference optimisation, as FP32 of shape `[1]`: the mean over `pairs` of
/// −log σ(the chosen answer's reward − the rejected one's). Also returns each answer's reward, which
/// is not differentiable.
///
/// The rest is as in [`linear_cross_entropy`], with [`Chunks::Classes`] of `chunk`: a token's weight
/// in the gradient is not known until both answers of its pair have been summed.
pub fn linear_preference_loss(
    x: Tensor<2>,
    weight: impl Into<Operand>,
    targets: Tensor<1, Int>,
    Pairs { answers, reference, beta }: Pairs,
    chunk: usize,
    cap: Option<f32>,
    ranks: Option<&dyn Ranks>,
) -> (Tensor<1>, Tensor<1>) {
    let (answers, pairs) = (answers.inner().cast(IntDType::I32), reference.dims()[0] / 2);
    assert_eq!(answers.dims(), targets.dims(), "each token is of one answer");
    assert!(pairs > 0 && reference.dims() == [2 * pairs], "answers come in pairs");
    let weight = weight.into();
    let inputs = [x.clone().into_dispatch(), weight.input()];
    let head = Head::new(x, weight, targets, cap.into(), ranks);
    let softmax = head.softmax(chunk, ranks);
    let nats = sums_by_id(softmax.losses.clone(), answers.clone(), 2 * pairs);
    let rewards = (nats + reference.inner()) * -beta;
    // −log σ(a − b) is the cross-entropy of the logits [a, b] against class 0.
    let chosen = Tensor::zeros([pairs], (&rewards.device(), DType::I32));
    let (losses, gains) =
        cross_entropy(rewards.clone().reshape([pairs, 2]), chosen, GAIN, DType::F32);
    if !(head.for_x || head.for_weight) {
        return (mean(losses), rewards);
    }
    let gradients = head.by_classes(chunk, softmax, gains.reshape([-1]).select(0, answers));
    let loss = with_partial_backward(mean(losses), inputs, move |grad| {
        gradients(grad * (-beta / (GAIN * pairs as f32))).map(|gradient| gradient.map(raw))
    });
    (loss, rewards)
}

/// Not Burn's `mean`: on a GPU it tunes itself first, by probes that take 2 GiB.
fn mean(values: Tensor<1>) -> Tensor<1> {
    let [count] = values.dims();
    column_sums(values.reshape([count, 1]), DType::F32) / count as f32
}

/// The gradients of `x` and of the weight, given the factor for their sums.
type Gradients = Box<dyn FnOnce(Tensor<1>) -> [Option<Tensor<2>>; 2] + Send>;

struct Head {
    x: Tensor<2>,
    weight: Operand,
    targets: Tensor<1, Int>,
    cap: Option<f32>,
    arithmetic: Arithmetic,
    /// That of the weight's first row.
    first_class: usize,
    for_x: bool,
    for_weight: bool,
}

impl Head {
    fn new(
        x: Tensor<2>,
        weight: Operand,
        targets: Tensor<1, Int>,
        Logits { cap, in_int8 }: Logits,
        ranks: Option<&dyn Ranks>,
    ) -> Self {
        assert_eq!(targets.dims(), [x.dims()[0]], "each token has one target");
        assert!(x.dims()[0] > 0, "a mean needs at least one token");
        let in_int8 = in_int8 && weight.is_tracked() && weight.int8().is_none();
        Self {
            arithmetic: if in_int8 { Arithmetic::Int8 } else { Arithmetic::Float },
            for_x: is_tracked(&x),
            for_weight: weight.is_tracked(),
            first_class: ranks.map_or(0, |ranks| ranks.rank() * weight.dims()[0]),
            x: x.inner(),
            weight: weight.inner(),
            targets: targets.inner().cast(IntDType::I32),
            cap,
        }
    }

    /// With `classes`, the weight's gradient waits for the backward pass.
    fn by_tokens(
        self,
        chunk: usize,
        classes: Option<usize>,
        ranks: Option<&dyn Ranks>,
    ) -> (Tensor<1>, Gradients) {
        let (dtype, for_x) = (self.x.dtype(), self.for_x);
        let (mut losses, mut grad_x, mut grad_weight) = (Vec::new(), Vec::new(), None);
        let (arithmetic, mut kept) = (self.arithmetic, Vec::new());
        let projection = Projection::new(self.weight.clone(), arithmetic);
        for tokens in ranges(self.x.dims()[0], chunk) {
            let (x, targets) = (rows(&self.x, &tokens), rows(&self.targets, &tokens));
            let logits = self.logits(&x, &projection);
            let (loss, grad) = match ranks {
                None => cross_entropy(logits.clone(), targets, GAIN, dtype),
                Some(ranks) => {
                    let own = summarize(logits.clone(), targets.clone(), self.first_class);
                    let softmax = Softmax::new(ranks.gather(own), targets);
                    let gains = self.full_gains(tokens.len());
                    let grad = softmax.gradient(logits.clone(), self.first_class, &gains, dtype);
                    (softmax.losses, grad)
                }
            };
            let grad = soft_cap_gradient(grad, logits, self.cap);
            losses.push(loss);
            if for_x {
                grad_x.push(projection.add_pulled_back(None, grad.clone(), ranks));
            }
            match classes {
                _ if !self.for_weight => {}
                Some(_) => kept.push(Share::new(grad, x, arithmetic)),
                None => grad_weight = Some(Share::new(grad, x, arithmetic).added_to(grad_weight)),
            }
        }
        let (shape, classes) = (self.weight.dims(), classes.filter(|_| self.for_weight));
        let gradients = move |factor: Tensor<1>| {
            let round = |sums| scale(sums, factor.clone(), dtype);
            let add_run = |whole: Tensor<2>, run: Range<usize>| {
                let sums =
                    kept.iter().fold(None, |sums, share| Some(share.of(&run).added_to(sums)));
                whole.slice_assign([run], round(sums.expect("there is a token")))
            };
            let grad_x = for_x.then(|| round(Tensor::cat(grad_x, 0)));
            let by_runs = |len| ranges(shape[0], len).fold(room(shape, &factor, dtype), add_run);
            [grad_x, grad_weight.map(round).or_else(|| classes.map(by_runs))]
        };
        (Tensor::cat(losses, 0), Box::new(gradients))
    }

    /// From the logits of `chunk` classes at a time.
    fn softmax(&self, chunk: usize, ranks: Option<&dyn Ranks>) -> Softmax {
        let [classes, _] = self.weight.dims();
        let summary = |run: Range<usize>| {
            let logits = self.logits(&self.x, &self.projection(&run));
            summarize(logits, self.targets.clone(), self.first_class + run.start)
        };
        let own = Tensor::cat(ranges(classes, chunk).map(summary).collect(), 0);
        let all = ranks.iter().fold(own, |own, ranks| ranks.gather(own));
        Softmax::new(all, self.targets.clone())
    }

    /// Each token's loss counts by its gain, which is at most [`GAIN`] in size.
    fn by_classes(self, chunk: usize, softmax: Softmax, gains: Tensor<1>) -> Gradients {
        let ([classes, _], dtype) = (self.weight.dims(), self.x.dtype());
        Box::new(move |factor: Tensor<1>| {
            let mut grad_weight = self.for_weight.then(|| room(self.weight.dims(), &self.x, dtype));
            let mut grad_x = None;
            for run in ranges(classes, chunk) {
                let weight = self.projection(&run);
                let logits = self.logits(&self.x, &weight);
                let grad =
                    softmax.gradient(logits.clone(), self.first_class + run.start, &gains, dtype);
                let grad = soft_cap_gradient(grad, logits, self.cap);
                if self.for_x {
                    grad_x = Some(weight.add_pulled_back(grad_x, grad.clone(), None));
                }
                grad_weight = grad_weight.map(|whole| {
                    let sums = Share::new(grad, self.x.clone(), self.arithmetic).added_to(None);
                    whole.slice_assign([run], scale(sums, factor.clone(), dtype))
                });
            }
            [grad_x.map(|sums| scale(sums, factor.clone(), dtype)), grad_weight]
        })
    }

    fn full_gains(&self, tokens: usize) -> Tensor<1> {
        Tensor::full([tokens], GAIN, (&self.x.device(), DType::F32))
    }

    fn projection(&self, classes: &Range<usize>) -> Projection {
        Projection::new(self.weight.rows(classes), self.arithmetic)
    }

    fn logits(&self, x: &Tensor<2>, projection: &Projection) -> Tensor<2> {
        soft_cap(projection.project(x.clone()), self.cap)
    }
}

fn rows<const D: usize, K: Basic>(tensor: &Tensor<D, K>, run: &Range<usize>) -> Tensor<D, K> {
    tensor.clone().narrow(0, run.start, run.len())
}

/// A matrix to fill, on the device of `neighbour`. Flex's own would be a copy of zeros.
fn room<const D: usize>(shape: [usize; 2], neighbour: &Tensor<D>, dtype: DType) -> Tensor<2> {
    match neighbour.clone().try_into_primitive::<Flex>() {
        Ok(_) => Tensor::from_primitive::<Flex>(empty(shape.into(), dtype)),
        Err(_) => Tensor::empty(shape, (&neighbour.device(), dtype)),
    }
}
