//! How well a model agrees with pairs of a chosen and a rejected answer.

use std::mem::take;

use burn::tensor::Device;
use neox_data::{MicroBatch, Sample};
use neox_model::{Executor, GptNeox, TokenBatch};

use crate::evaluation::BATCH_TOKENS;
use crate::{Error, Result};

/// Sums over pairs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Agreement {
    /// How many there were.
    pub pairs: u64,
    /// Those whose chosen answer is the likelier.
    pub wins: u64,
    /// Those whose chosen answer has the lower loss for each token. A sum favours the shorter answer.
    pub wins_per_token: u64,
    /// The cross-entropy of the chosen answers and of the rejected ones, in nats.
    pub nats: [f64; 2],
    /// The tokens of each.
    pub tokens: [u64; 2],
}

/// Scores `pairs`, each a chosen answer and then its rejected one, but for those in which an answer has
/// no counted target.
///
/// # Panics
/// If an answer is longer than the model takes.
pub fn evaluate_preferences(
    model: &GptNeox,
    pairs: impl IntoIterator<Item = neox_data::Result<Vec<Sample>>>,
    device: &Device,
) -> Result<Agreement> {
    let (mut agreement, mut batch, mut longest) = (Agreement::default(), Vec::new(), 0);
    for pair in pairs {
        let pair = pair?;
        if !pair.iter().all(|answer| answer.counted.contains(&true)) {
            continue;
        }
        let length = pair.iter().map(|answer| answer.counted.len()).fold(0, usize::max);
        if (batch.len() + 2) * length.max(longest) > BATCH_TOKENS {
            agreement.add(model, take(&mut batch), device)?;
            longest = 0;
        }
        longest = longest.max(length);
        batch.extend(pair);
    }
    agreement.add(model, batch, device)?;
    if agreement.pairs == 0 { Err(Error::NothingToScore) } else { Ok(agreement) }
}

impl Agreement {
    fn add(&mut self, model: &GptNeox, answers: Vec<Sample>, device: &Device) -> Result<()> {
        if answers.is_empty() {
            return Ok(());
        }
        let MicroBatch { length, tokens, counted, .. } =
            MicroBatch::new(answers, model.config().max_positions);
        let batch = TokenBatch::masked(&tokens, &counted, length, device);
        let values: Vec<f64> =
            model.log_probabilities(Executor::default(), batch).try_into_vec_as()?;
        if !values.iter().all(|value| value.is_finite()) {
            return Err(Error::NotFinite);
        }
        for (pair, counted) in values.chunks(2).zip(counted.chunks(2 * length)) {
            let tokens = [0, 1]
                .map(|side| counted[side * length..][..length].iter().filter(|&&it| it).count());
            self.pairs += 1;
            self.wins += u64::from(pair[0] > pair[1]);
            self.wins_per_token +=
                u64::from(pair[0] / tokens[0] as f64 > pair[1] / tokens[1] as f64);
            for side in 0..2 {
                self.nats[side] -= pair[side];
                self.tokens[side] += tokens[side] as u64;
            }
        }
        Ok(())
    }
}
