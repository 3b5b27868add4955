//! How well a model predicts a corpus.

use std::f64::consts::LN_2;

use burn::tensor::Device;
use neox_data::{Sample, Tokenizer};
use neox_model::{GptNeox, TokenBatch};

use crate::{Error, Result};

/// Short windows are batched up to this many tokens, which keeps the matrix products efficient.
const BATCH_TOKENS: usize = 2048;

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

/// Scores the counted targets of `windows`, which may differ in length, with dropout off.
///
/// # Panics
/// If a window is longer than the model takes, or holds an id that `tokenizer` lacks.
pub fn evaluate(
    model: &GptNeox,
    tokenizer: &Tokenizer,
    windows: impl IntoIterator<Item = neox_data::Result<Sample>>,
    device: &Device,
) -> Result<Score> {
    let byte_lengths = tokenizer.byte_lengths()?;
    let (mut score, mut batch) = (Score::default(), Batch::default());
    for window in windows {
        let Sample { tokens, counted } = window?;
        if !counted.contains(&true) {
            continue;
        }
        for (&id, _) in tokens[1..].iter().zip(&counted).filter(|(_, counts)| **counts) {
            score.tokens += 1;
            score.bytes += u64::from(byte_lengths[id as usize]);
        }
        if counted.len() != batch.length {
            score.nats += batch.take_nats(model, device)?;
            batch.length = counted.len();
        }
        batch.tokens.extend(tokens);
        batch.counted.extend(counted);
        if batch.counted.len() + batch.length > BATCH_TOKENS {
            score.nats += batch.take_nats(model, device)?;
        }
    }
    score.nats += batch.take_nats(model, device)?;
    if score.tokens == 0 { Err(Error::NothingToScore) } else { Ok(score) }
}

/// Windows of one length, back to back.
#[derive(Default)]
struct Batch {
    length: usize,
    tokens: Vec<u32>,
    counted: Vec<bool>,
}

impl Batch {
    /// The summed loss of its windows, which leave it.
    fn take_nats(&mut self, model: &GptNeox, device: &Device) -> Result<f64> {
        if self.tokens.is_empty() {
            return Ok(0.0);
        }
        let batch = TokenBatch::masked(&self.tokens, &self.counted, self.length, device);
        self.tokens.clear();
        self.counted.clear();
        let mean: Vec<f32> = model.loss(&batch, None).try_into_vec_as()?;
        let nats = f64::from(mean[0]) * batch.counted() as f64;
        if nats.is_finite() { Ok(nats) } else { Err(Error::NotFinite) }
    }
}
