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

    pub fn loss(&self, x: Tensor<2>, batch: &TokenBatch) -> Tensor<1> {
        let mean_loss = |x, targets| self.projection.loss(self.norm.forward(x), targets);
        let targets = batch.targets.clone().reshape([x.dims()[0]]);
        let Some(rows) = batch.counted_rows() else {
            return mean_loss(x, targets);
        };
        // Picking the rows first spares the head, the costliest layer, the tokens of prompts.
        let loss = mean_loss(embedding(x, rows.clone()), targets.select(0, rows));
        if batch.counted() == 0 { loss * 0.0 } else { loss }
    }
}
