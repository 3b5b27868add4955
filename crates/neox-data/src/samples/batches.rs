//! Samples, grouped as GPT-NeoX's loader groups them.

use std::ops::Range;

use super::Samples;
use crate::sample::MAX_BATCH_TOKENS;
use crate::{Error, Result, Sample};

/// Consecutive samples, `size` at a time. A remainder is dropped, and the batches then repeat.
///
/// A batch whose labels count no target is left out: it has no loss, and GPT-NeoX's is NaN.
pub struct MicroBatches {
    samples: Samples,
    size: u64,
    /// The batches that count a target; absent without labels.
    kept: Option<Vec<u64>>,
}

impl MicroBatches {
    /// Any `size` up to the number of samples that were wanted works. With labels, this reads
    /// every batch up to its first counted target.
    pub fn new(samples: Samples, size: usize) -> Result<Self> {
        if size == 0 || size as u64 > samples.available() {
            return Err(samples.too_few(format!("cannot make a batch of {size} samples")));
        }
        let sample_len = samples.order.seq_length + 1;
        if size.saturating_mul(sample_len) > MAX_BATCH_TOKENS {
            return Err(Error::Invalid(format!(
                "a batch of {size} samples of {sample_len} tokens is over the limit of \
                 {MAX_BATCH_TOKENS} tokens"
            )));
        }
        let mut batches = Self { samples, size: size as u64, kept: None };
        if batches.samples.has_labels() {
            batches.kept = Some(batches.with_targets()?);
        }
        Ok(batches)
    }

    /// The samples that the batches are drawn from.
    pub fn samples(&self) -> &Samples {
        &self.samples
    }

    /// The length of [`samples`](Self::samples).
    #[expect(clippy::len_without_is_empty, reason = "there is always a batch")]
    pub fn len(&self) -> u64 {
        self.samples.len()
    }

    /// How many batches there are before they repeat; at least 1.
    pub fn period(&self) -> u64 {
        self.kept.as_ref().map_or_else(|| self.drawn(), |kept| kept.len() as u64)
    }

    /// How many batches are left out for counting no target.
    pub fn left_out(&self) -> u64 {
        self.drawn() - self.period()
    }

    /// Batch `index`: its samples back to back.
    pub fn get(&self, index: u64) -> Result<Sample> {
        let mut batch = Sample::default();
        for sample in self.indices(index) {
            let Sample { tokens, counted } = self.samples.get(sample)?;
            batch.tokens.extend(tokens);
            batch.counted.extend(counted);
        }
        Ok(batch)
    }

    /// Which of the [`samples`](Self::samples) batch `index` holds.
    pub fn indices(&self, index: u64) -> Range<u64> {
        let index = index % self.period();
        self.span(self.kept.as_ref().map_or(index, |kept| kept[index as usize]))
    }

    fn drawn(&self) -> u64 {
        (self.samples.len() / self.size).max(1)
    }

    fn span(&self, batch: u64) -> Range<u64> {
        batch * self.size..(batch + 1) * self.size
    }

    fn with_targets(&self) -> Result<Vec<u64>> {
        let mut kept = Vec::new();
        for batch in 0..self.drawn() {
            for sample in self.span(batch) {
                if self.samples.get(sample)?.counted.contains(&true) {
                    kept.push(batch);
                    break;
                }
            }
        }
        if kept.is_empty() {
            return Err(Error::Invalid(format!(
                "the labels count no token in any of the {} samples drawn; raise seq_length, or \
                 set pack_impl to pack_until_overflow",
                self.drawn() * self.size
            )));
        }
        Ok(kept)
    }
}
