//! Reading a text piece by piece, without going over it again.

use burn::module::Module;
use burn::tensor::Tensor;
use lowbit_kernels::KeyValueCache;

use crate::GptNeox;
use crate::attention::Attention;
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
        let caches = vec![Attention::empty_cache(self.config(), &self.parts); self.layers.len()];
        Decoder { model: self.valid(), caches, positions: 0 }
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
        let context = model.context(&sequences, None);

        let inputs = ids_tensor(tokens.iter().copied(), [1, tokens.len()], &model.device());
        let blocks = model.layers.iter().zip(&mut self.caches);
        let x = blocks.fold(model.embed(&inputs, context), |x, (block, cache)| {
            block.forward(x, context, Some(cache))
        });
        model.project(x.narrow(0, tokens.len() - 1, 1)).reshape([model.vocab()])
    }
}
