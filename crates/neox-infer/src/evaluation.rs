//! How well a model predicts a corpus.

use std::f64::consts::LN_2;
use std::mem::take;

use burn::tensor::Device;
use neox_data::{MicroBatch, Sample, Tokenizer};
use neox_model::{GptNeox, TokenBatch};

use crate::{Error, Result};

/// Short samples are batched up to this many tokens, which keeps the matrix products efficient.
pub(crate) const BATCH_TOKENS: usize = 2048;

/// Sums over the tokens that were predicted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Score {
    /// Their cross-entropy, in nats.
    pub nats: f64,
    /// How many there were.
    pub tokens: u64,
    /// The UTF-8 text that they stand for. The end of a document stands for none.
    pub bytes: u64,
}

impl Score {
    /// The mean cross-entropy of a token, in nats.
    pub fn loss(&self) -> f64 {
        self.nats / self.tokens as f64
    }

    /// The exponential of the loss.
    pub fn perplexity(&self) -> f64 {
        self.loss().exp()
    }

    /// The measure that compares models with different tokenizers; `None` if there was no text.
    pub fn bits_per_byte(&self) -> Option<f64> {
        (self.bytes > 0).then(|| self.nats / LN_2 / self.bytes as f64)
    }
}

/// Scores the counted targets of `samples`, with dropout off. Each has a row of a batch to itself,
/// so its result does not depend on the others.
///
/// # Panics
/// If a sample is longer than the model takes, or holds an id that `tokenizer` lacks.
pub fn evaluate(
    model: &GptNeox,
    tokenizer: &Tokenizer,
    samples: impl IntoIterator<Item = neox_data::Result<Sample>>,
    device: &Device,
) -> Result<Score> {
    let (byte_lengths, spaced) = (tokenizer.byte_lengths()?, tokenizer.adds_space_after());
    let (mut score, mut batch, mut longest) = (Score::default(), Vec::new(), 0);
    for sample in samples {
        let sample = sample?;
        let Sample { tokens, counted, .. } = &sample;
        if !counted.contains(&true) {
            continue;
        }
        for (pair, _) in tokens.windows(2).zip(counted).filter(|(_, counts)| **counts) {
            score.tokens += 1;
            let added_space = u32::from(Some(pair[0]) == spaced);
            score.bytes += u64::from(byte_lengths[pair[1] as usize].saturating_sub(added_space));
        }
        if (batch.len() + 1) * counted.len().max(longest) > BATCH_TOKENS {
            score.nats += nats(model, take(&mut batch), device)?;
            longest = 0;
        }
        longest = longest.max(counted.len());
        batch.push(sample);
    }
    score.nats += nats(model, batch, device)?;
    if score.tokens == 0 { Err(Error::NothingToScore) } else { Ok(score) }
}

/// The summed loss of `samples`.
fn nats(model: &GptNeox, samples: Vec<Sample>, device: &Device) -> Result<f64> {
    if samples.is_empty() {
        return Ok(0.0);
    }
    let MicroBatch { length, tokens, counted, positions } =
        MicroBatch::new(samples, model.config().max_positions);
    let batch = TokenBatch::masked(&tokens, &counted, length, device).packed(&positions);
    let mean: Vec<f32> = model.loss(&batch, None).try_into_vec_as()?;
    let nats = f64::from(mean[0]) * batch.counted() as f64;
    if nats.is_finite() { Ok(nats) } else { Err(Error::NotFinite) }
}
