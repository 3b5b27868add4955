//! The whole network, and its forward pass.

use std::sync::Arc;

use burn::module::Module;
use burn::tensor::{DType, Device, Int, Tensor};
use burn_lowbit::nn::{Embedding, LossHead, Norm, Pieces, RandomKey, Sequences};
use burn_lowbit::pass::Executor;
use neox_config::Model;

use crate::TokenBatch;
use crate::block::Block;
use crate::context::Context;
use crate::ends::{Embeddings, Head, Scored};
use crate::positions::{Places, RotaryTables};

/// A language model. Its fields' names are its parameters' paths.
///
/// If it was built for a [`Parallel`](burn_lowbit::Parallel) that parks its weights or has a pipeline, only
/// the methods that take an [`Executor`] can run it.
#[derive(Module, Debug)]
pub struct GptNeox {
    pub(crate) embed_in: Embedding,
    pub(crate) embed_positions: Option<Embedding>,
    pub(crate) layers: Vec<Block>,
    pub(crate) final_layer_norm: Norm,
    /// Absent when the head is tied to `embed_in`.
    pub(crate) embed_out: Option<LossHead>,
    #[module(skip)]
    pub(crate) config: Model,
    #[module(skip)]
    pub(crate) rotary: RotaryTables,
    #[module(skip)]
    pub(crate) sinusoids: Option<Tensor<2>>,
    pub(crate) vocab: usize,
    pub(crate) int8_head: bool,
    #[module(skip)]
    pub(crate) frozen_errors: Arc<[(String, f64)]>,
}

impl GptNeox {
    /// The shape that it was built with.
    pub fn config(&self) -> &Model {
        &self.config
    }

    /// How many logits it gives, padding included.
    pub fn vocab(&self) -> usize {
        self.vocab
    }

    /// The mean cross-entropy of the batch's counted targets, or DPO's loss if it has pairs, as FP32 of
    /// shape `[1]`; 0 if nothing counts. `noise` draws the dropout masks; without it there is no dropout.
    ///
    /// # Panics
    /// If the sequences are longer than the model's `max_positions`.
    pub fn loss(&self, batch: &TokenBatch, noise: Option<RandomKey>) -> Tensor<1> {
        self.score(batch, noise).loss
    }

    /// That [`loss`](Self::loss), with the rewards of any pairs.
    pub fn score(&self, batch: &TokenBatch, noise: Option<RandomKey>) -> Scored {
        let sequences = self.sequences_of(batch);
        let context = Context::new(&sequences, batch.noise(noise));
        self.head().score(self.hidden_states(&batch.inputs, context), batch)
    }

    /// The FP32 log-probability of each sample's counted targets, for a `batch` with an even number of
    /// samples. These are the bits that its rewards would be made of, were it [paired](TokenBatch::paired).
    /// A rank that does not run the head gets zeros.
    pub fn log_probabilities(&self, executor: Executor, batch: TokenBatch) -> Tensor<1> {
        let ([samples, _], device) = (batch.inputs.dims(), batch.inputs.device());
        let scored = self.score_all(executor, &[batch.paired(&vec![0.0; samples], 1.0)]).pop();
        let rewards = scored.and_then(|it| it.rewards);
        rewards.unwrap_or_else(|| Tensor::zeros([samples], (&device, DType::F32)))
    }

    /// FP32 logits, `[samples, positions, vocab]`, with no dropout and outside autodiff. Unlike
    /// [`loss`](Self::loss), this holds them all at once.
    pub fn logits(&self, inputs: &Tensor<2, Int>) -> Tensor<3> {
        let ([samples, positions], model) = (inputs.dims(), self.valid());
        let hidden = model.hidden_states(inputs, Context::new(&self.sequences(0, positions), None));
        model.head().logits(hidden).reshape([samples, positions, self.vocab])
    }

    pub(crate) fn hidden_states(&self, inputs: &Tensor<2, Int>, context: Context) -> Tensor<2> {
        let embedded = self.embeddings().forward(inputs, context);
        self.layers.iter().fold(embedded, |x, block| block.forward(x, context, None))
    }

    /// This and [`head`](Self::head) share the model's weights.
    pub(crate) fn embeddings(&self) -> Embeddings {
        Embeddings {
            tokens: self.embed_in.clone(),
            scale: self.config.scaled_embeddings.then(|| (self.config.hidden as f64).sqrt()),
            positions: self.embed_positions.clone(),
            sinusoids: self.sinusoids.clone(),
            dropout: self.config.hidden_dropout,
        }
    }

    pub(crate) fn head(&self) -> Head {
        let projection = self.embed_out.clone().unwrap_or_else(|| LossHead::tied(&self.embed_in));
        Head {
            norm: self.final_layer_norm.clone(),
            projection: projection.with_cap(self.config.logit_cap).with_int8(self.int8_head),
        }
    }

    pub(crate) fn device(&self) -> Device {
        self.embed_in.weight.param().lazy_device()
    }

    /// Samples that are one sequence each, of `length` tokens from position `first` on.
    pub(crate) fn sequences(&self, first: usize, length: usize) -> Places {
        let end = first + length;
        self.rotary.places(&self.config, end, &self.device(), |it| Sequences::new(first..end, it))
    }

    pub(crate) fn sequences_in(&self, pieces: &Pieces) -> Places {
        let end = pieces.positions().iter().max().map_or(0, |&last| last as usize + 1);
        let device = &self.device();
        self.rotary.places(&self.config, end, device, |it| Sequences::continued(pieces, it, device))
    }

    pub(crate) fn sequences_of(&self, batch: &TokenBatch) -> Places {
        let (length, device) = (batch.inputs.dims()[1], batch.inputs.device());
        let Some(boundaries) = &batch.boundaries else { return self.sequences(0, length) };
        self.rotary
            .places(&self.config, length, &device, |it| Sequences::packed(boundaries, it, &device))
    }
}
