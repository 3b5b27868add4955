//! Continuing a text with the model.

use burn::tensor::TensorReadError;
use lowbit_kernels::RandomKey;

use crate::GptNeox;

/// How the next token is drawn.
#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// Divides the logits; at 0 the likeliest token always wins.
    pub temperature: f32,
    /// Ids from here on, such as the vocabulary's padding, are never drawn.
    pub id_limit: usize,
    /// The random stream.
    pub key: RandomKey,
}

impl GptNeox {
    /// Appends `count` tokens to `tokens`, which must not be empty. Each one takes a whole
    /// forward pass.
    pub fn sample(
        &self,
        tokens: &mut Vec<u32>,
        count: usize,
        sampling: Sampling,
    ) -> Result<(), TensorReadError> {
        for _ in 0..count {
            let logits: Vec<f32> = self.next_token_logits(tokens).try_into_vec_as()?;
            let key = sampling.key.child(tokens.len() as u64);
            // The largest logit after adding Gumbel noise is a draw from the softmax.
            let gumbel =
                |id: u32| -(-crate::init::unit_interval(key.bits(id.into()) as u32).ln()).ln();
            let scores = logits
                .iter()
                .zip(0..)
                .map(|(logit, id)| (logit + sampling.temperature * gumbel(id), id));
            tokens.extend(
                scores.take(sampling.id_limit).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, id)| id),
            );
        }
        Ok(())
    }
}
