//! What a model is given: tokens, and which of them its loss counts.

use sha2::{Digest, Sha256};

use crate::{Error, Result};

/// Most token ids in one batch.
pub(crate) const MAX_BATCH_TOKENS: usize = 1 << 28;

/// A batch's samples are padded to a multiple of this, which keeps a GPU's rows aligned.
const LENGTH_STEP: usize = 8;

/// One example, several back to back, or a window of a stream. All but the last token are inputs,
/// and all but the first are targets.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sample {
    /// The token ids.
    pub tokens: Vec<u32>,
    /// For each target, whether the loss counts it.
    pub counted: Vec<bool>,
    /// For each token, its position in its example. It sees only the tokens of that example.
    pub positions: Vec<u32>,
}

impl Sample {
    /// Adds an example, whose first token is not predicted from the one before it.
    pub(crate) fn push(&mut self, Stretch { ids, counted }: Stretch) {
        if !self.tokens.is_empty() && !ids.is_empty() {
            self.counted.push(false);
        }
        self.counted.extend(counted.into_iter().skip(1));
        self.positions.extend(0..ids.len() as u32);
        self.tokens.extend(ids);
    }

    /// Pads it to `seq_length` targets with token 0, as GPT-NeoX does. No real token sees those.
    pub fn pad(&mut self, seq_length: usize) {
        let next = self.positions.last().map_or(0, |last| last + 1);
        self.positions.extend((next..).take(seq_length + 1 - self.tokens.len()));
        self.tokens.resize(seq_length + 1, 0);
        self.counted.resize(seq_length, false);
    }
}

/// Samples that are padded to one length, back to back in each list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MicroBatch {
    /// The inputs in a sample.
    pub length: usize,
    /// `length + 1` ids for each sample.
    pub tokens: Vec<u32>,
    /// For each target, whether the loss counts it.
    pub counted: Vec<bool>,
    /// For each input, its position in its example.
    pub positions: Vec<u32>,
}

impl MicroBatch {
    /// The length of a batch whose longest sample has so many inputs.
    pub fn padded(longest: usize, seq_length: usize) -> usize {
        longest.next_multiple_of(LENGTH_STEP).min(seq_length).max(longest)
    }

    /// Pads no further than the longest of `samples` needs, which is at most `seq_length` inputs.
    /// No samples give one of padding, since every rank must take as many passes.
    pub fn new(mut samples: Vec<Sample>, seq_length: usize) -> Self {
        let longest = samples.iter().map(|sample| sample.counted.len()).fold(1, usize::max);
        let length = Self::padded(longest, seq_length);
        let mut batch = Self { length, ..Self::default() };
        samples.resize_with(samples.len().max(1), Sample::default);
        for mut sample in samples {
            sample.pad(length);
            batch.tokens.extend(sample.tokens);
            batch.counted.extend(sample.counted);
            batch.positions.extend(&sample.positions[..length]);
        }
        batch
    }

    /// For each sample of one example, a digest of all that the log-probability of its counted targets
    /// depends on, and so not of its padding. `None` if no target counts.
    pub fn digests(&self) -> impl Iterator<Item = Option<u64>> {
        let samples = self.tokens.chunks(self.length + 1).zip(self.counted.chunks(self.length));
        samples.map(|(tokens, counted)| {
            let last = counted.iter().rposition(|&counts| counts)?;
            let mut digest = Sha256::new();
            for (id, &counts) in tokens.iter().zip([false].iter().chain(&counted[..=last])) {
                digest.update(id.to_le_bytes());
                digest.update([u8::from(counts)]);
            }
            digest.finalize().first_chunk().copied().map(u64::from_le_bytes)
        })
    }
}

/// Tokens as a corpus holds them, each with whether it is trained on.
#[derive(Default)]
pub(crate) struct Stretch {
    pub ids: Vec<u32>,
    pub counted: Vec<bool>,
}

impl From<Stretch> for Sample {
    fn from(stretch: Stretch) -> Self {
        let mut sample = Self::default();
        sample.push(stretch);
        sample
    }
}

pub(crate) fn check_seq_length(seq_length: usize) -> Result<()> {
    if (1..MAX_BATCH_TOKENS).contains(&seq_length) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "seq_length is {seq_length}, but must be at least 1 and below {MAX_BATCH_TOKENS}"
    )))
}
