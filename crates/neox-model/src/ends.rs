//! What comes before the blocks, and what comes after them.

use burn::module::Module;
use burn::tensor::{Int, Tensor};
use burn_lowbit::nn::{Embedding, LossHead, Norm, add};
use lowbit_kernels::{convert, embedding};

use crate::TokenBatch;
use crate::context::{Context, Site};

/// From token ids to the residual stream.
#[derive(Module, Debug)]
pub(crate) struct Embeddings {
    pub tokens: Embedding,
    /// Multiplies their rows.
    #[module(skip)]
    pub scale: Option<f64>,
    pub positions: Option<Embedding>,
    #[module(skip)]
    pub sinusoids: Option<Tensor<2>>,
    pub dropout: f64,
}

impl Embeddings {
    pub fn forward(&self, ids: &Tensor<2, Int>, context: Context) -> Tensor<2> {
        let tokens = ids.shape().num_elements();
        let rows = self.tokens.rows(ids.clone().reshape([tokens]));
        let mut x = self.scale.iter().fold(rows, |rows, &scale| rows * scale);
        let positions = || context.places.usual.positions(tokens, &ids.device());
        if let Some(table) = &self.positions {
            x = add(x, table.rows(positions()));
        }
        if let Some(table) = &self.sinusoids {
            let waves = convert(table.clone().select(0, positions()), x.dtype());
            x = add(x, waves);
        }
        context.dropout(x, self.dropout, 0, Site::Embeddings)
    }
}

/// From the residual stream to logits, or to the loss.
#[derive(Module, Debug)]
pub(crate) struct Head {
    pub norm: Norm,
    pub projection: LossHead,
}

impl Head {
    pub fn logits(&self, x: Tensor<2>) -> Tensor<2> {
        self.projection.logits(self.norm.forward(x))
    }

    pub fn score(&self, x: Tensor<2>, batch: &TokenBatch) -> Scored {
        let targets = batch.targets.clone().reshape([x.dims()[0]]);
        // Picking the rows first spares the head, the costliest layer, the tokens of prompts.
        let (x, targets) = match batch.counted_rows() {
            Some(rows) => (embedding(x, rows.clone()), targets.select(0, rows)),
            None => (x, targets),
        };
        let x = self.norm.forward(x);
        let (loss, rewards) = match batch.pairs.clone() {
            Some(pairs) => {
                let (loss, rewards) = self.projection.preference_loss(x, targets, *pairs);
                (loss, Some(rewards))
            }
            None => (self.projection.loss(x, targets), None),
        };
        match batch.counted() {
            0 => Scored { loss: loss * 0.0, rewards: None },
            _ => Scored { loss, rewards },
        }
    }
}

/// What a model makes of a batch.
#[derive(Clone, Debug)]
pub struct Scored {
    /// The mean over what the batch [counts](TokenBatch::counted), as FP32 of shape `[1]`.
    pub loss: Tensor<1>,
    /// If it has [pairs](TokenBatch::paired), each answer's reward: β times what its
    /// log-probability has gained over the reference's.
    pub rewards: Option<Tensor<1>>,
}
