//! Reading a text piece by piece, without going over it again.

use burn::module::Module;
use burn::tensor::Tensor;
use burn_lowbit::nn::KeyValueCache;

use crate::GptNeox;
use crate::context::Context;
use crate::tokens::ids_tensor;

/// A model with the keys and values of the tokens that it has read.
#[derive(Clone, Debug)]
pub struct Decoder {
    model: GptNeox,
    caches: Vec<KeyValueCache>,
    positions: usize,
}

impl GptNeox {
    /// A decoder that has read nothing. It shares the model's weights.
    pub fn decoder(&self) -> Decoder {
        let caches = self.layers.iter().map(|block| block.attention.empty_cache()).collect();
        Decoder { model: self.valid(), caches, positions: 0 }
    }

    /// The FP32 logits of the token that follows `tokens`, of which the model reads as many from
    /// the end as it can.
    ///
    /// # Panics
    /// If `tokens` is empty.
    pub fn next_token_logits(&self, tokens: &[u32]) -> Tensor<1> {
        assert!(!tokens.is_empty(), "logits follow a token");
        let read = &tokens[tokens.len().saturating_sub(self.config.max_positions)..];
        let (model, sequences) = (self.valid(), self.sequences(0, read.len()));
        let inputs = ids_tensor(read.iter().copied(), [1, read.len()], &model.device());
        model.last_logits(model.hidden_states(&inputs, Context::new(&sequences, None)))
    }

    fn last_logits(&self, x: Tensor<2>) -> Tensor<1> {
        let last = x.dims()[0] - 1;
        self.head().logits(x.narrow(0, last, 1)).reshape([self.vocab])
    }
}

impl Decoder {
    /// How many tokens it has read.
    pub fn positions(&self) -> usize {
        self.positions
    }

    /// Reads `tokens`, and returns the FP32 logits of the token that follows them.
    ///
    /// # Panics
    /// If `tokens` is empty, or goes past the model's `max_positions`.
    pub fn feed(&mut self, tokens: &[u32]) -> Tensor<1> {
        let (model, first_position) = (&self.model, self.positions);
        assert!(!tokens.is_empty(), "logits follow a token");
        self.positions += tokens.len();
        let sequences = model.sequences(first_position, tokens.len());
        let context = Context::new(&sequences, None);

        let inputs = ids_tensor(tokens.iter().copied(), [1, tokens.len()], &model.device());
        let blocks = model.layers.iter().zip(&mut self.caches);
        let x = blocks.fold(model.embeddings().forward(&inputs, context), |x, (block, cache)| {
            block.forward(x, context, Some(cache))
        });
        model.last_logits(x)
    }
}
