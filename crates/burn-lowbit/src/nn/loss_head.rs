//! The output projection together with its loss.

use burn::config::Config;
use burn::module::Module;
use burn::tensor::{DType, Device, Int, Tensor};
use lowbit_kernels::{
    Chunks, Logits, Pairs, is_gpu, linear_cross_entropy, linear_preference_loss, soft_cap,
};

use super::rows::{as_rows, over_rows};
use super::{Embedding, EmbeddingConfig, Weight};
use crate::parallel::TensorGroup;

/// The loss holds about this many logits at once: 512 tokens at GPT-2's vocabulary. Fewer would cost
/// speed, since every chunk passes over the head's whole gradient.
const LOGITS_PER_CHUNK: usize = 512 * 50_304;
/// With more classes, such a chunk has too few tokens for that, and the gradient in FP32 outweighs
/// the rest of a small model.
const MOST_CLASSES_BY_TOKENS: usize = 1 << 16;

/// The shape of a [`LossHead`].
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct LossHeadConfig {
    /// The width of its input.
    pub d_model: usize,
    /// The size of the vocabulary.
    pub n_classes: usize,
}

impl LossHeadConfig {
    /// A layer that is drawn as an [`Embedding`] is.
    pub fn init(&self, device: &Device) -> LossHead {
        LossHead::tied(&EmbeddingConfig::new(self.n_classes, self.d_model).init(device))
    }
}

/// A projection to logits and their cross-entropy, which never holds all the logits at once.
#[derive(Module, Debug)]
pub struct LossHead {
    /// `[n_classes, d_model]`.
    pub weight: Weight,
    /// The ranks that each have an equal run of the classes.
    #[module(skip)]
    pub group: TensorGroup,
    #[module(skip)]
    logits: Logits,
}

impl LossHead {
    /// From its weight, of which each rank of `group` has an equal run of rows.
    pub fn new(weight: Weight, group: &TensorGroup) -> Self {
        Self { weight, group: group.clone(), logits: Logits::default() }
    }

    /// The head whose weight is the table of `embedding`.
    pub fn tied(embedding: &Embedding) -> Self {
        Self::new(embedding.weight.clone(), &embedding.group)
    }

    /// With a `cap`, a logit becomes cap · tanh(logit / cap).
    #[must_use]
    pub fn with_cap(self, cap: Option<f64>) -> Self {
        Self { logits: Logits { cap: cap.map(|cap| cap as f32), ..self.logits }, ..self }
    }

    /// Whether [`loss`](Self::loss) takes its products in INT8 while it trains a weight in floats. That is for
    /// training from scratch: the outliers of a trained model would coarsen its logits.
    #[must_use]
    pub fn with_int8(self, in_int8: bool) -> Self {
        Self { logits: Logits { in_int8, ..self.logits }, ..self }
    }

    /// Which logits [`loss`](Self::loss) holds at once, for a batch of `tokens` and a weight of this shape,
    /// whose gradient has this type if it is `trained`.
    pub fn chunks(
        tokens: usize,
        [n_classes, d_model]: [usize; 2],
        on_gpu: bool,
        trained: Option<DType>,
    ) -> Chunks {
        let classes = Self::classes_per_chunk(tokens, d_model, on_gpu);
        if n_classes > MOST_CLASSES_BY_TOKENS {
            return Chunks::Classes(classes);
        }
        // A frozen head has no gradient to pass over.
        let chunk =
            LOGITS_PER_CHUNK.div_ceil(if trained.is_some() { n_classes } else { 4 * n_classes });
        // On a GPU the pass over the head's gradient costs as much as the products. An eighth of the
        // batch keeps the logits in proportion to the other activations.
        let chunk = if on_gpu { (tokens / 8).clamp(chunk, 4 * chunk) } else { chunk };
        // For each class, the smaller is kept: its logits' gradients, or its row's in FP32.
        let are_few = |dtype: DType| tokens * dtype.size() < d_model * size_of::<f32>();
        match n_classes > classes && trained.is_some_and(are_few) {
            true => Chunks::TokensThenClasses(chunk, classes),
            false => Chunks::Tokens(chunk),
        }
    }

    /// How many classes' logits are held at once, where chunks are runs of classes. In
    /// [`preference_loss`](Self::preference_loss) they always are.
    pub fn classes_per_chunk(tokens: usize, d_model: usize, on_gpu: bool) -> usize {
        // Every chunk passes over the input's gradient, and costs a GPU its launches.
        let logits = if on_gpu { LOGITS_PER_CHUNK } else { LOGITS_PER_CHUNK / 4 };
        (logits / tokens.max(d_model)).max(1).next_multiple_of(1024)
    }

    /// The mean cross-entropy of `[.., d_model]` against `targets`, as FP32 of shape `[1]`. A target
    /// that names no class gives NaN.
    ///
    /// # Panics
    /// Unless each row of `input` has one target.
    pub fn loss<const D: usize, const E: usize>(
        &self,
        input: Tensor<D>,
        targets: Tensor<E, Int>,
    ) -> Tensor<1> {
        let (x, weight, targets) = (as_rows(input), self.weight.operand(), targets.reshape([-1]));
        // INT8's scales go by chunks, which must then not depend on the ranks.
        let sharers = if self.logits.in_int8 { self.group.size() } else { 1 };
        let ([classes, d_model], trained) = (weight.dims(), weight.is_tracked().then(|| x.dtype()));
        let chunks =
            Self::chunks(x.dims()[0], [classes * sharers, d_model], is_gpu(&x.device()), trained);
        linear_cross_entropy(x, weight, targets, chunks, self.logits, self.group.0.as_deref())
    }

    /// The loss of direct preference optimisation (DPO), as FP32 of shape `[1]`, and the reward of each
    /// answer, which is not differentiable. `input` is `[tokens, d_model]`, and has only the answers' tokens.
    ///
    /// # Panics
    /// Unless each row of `input` has one target and one answer, and the answers are even in number.
    pub fn preference_loss(
        &self,
        input: Tensor<2>,
        targets: Tensor<1, Int>,
        pairs: Pairs,
    ) -> (Tensor<1>, Tensor<1>) {
        let ([tokens, d_model], ranks) = (input.dims(), self.group.0.as_deref());
        let chunk = Self::classes_per_chunk(tokens, d_model, is_gpu(&input.device()));
        linear_preference_loss(
            input,
            self.weight.operand(),
            targets,
            pairs,
            chunk,
            self.logits.cap,
            ranks,
        )
    }

    /// Maps `[.., d_model]` to FP32 `[.., n_classes]`. Not differentiable.
    pub fn logits<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let weight = self.weight.operand();
        over_rows(input, |x| {
            self.group.join_columns(soft_cap(weight.project(x, DType::F32), self.logits.cap))
        })
    }
}
