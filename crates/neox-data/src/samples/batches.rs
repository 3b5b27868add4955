//! Samples, grouped into the micro batches of steps.

use std::ops::Range;

use super::Samples;
use crate::sample::MAX_BATCH_TOKENS;
use crate::{Error, MicroBatch, Result, Sample};

/// Consecutive samples, `size` at a time and `accumulation` batches to a step.
///
/// A step of examples never reaches into the next epoch, so it holds no example twice, and an
/// epoch's last step may have short or empty batches. A stream drops its remainder and repeats, as
/// in GPT-NeoX.
pub struct MicroBatches {
    samples: Samples,
    size: u64,
    accumulation: u64,
}

impl MicroBatches {
    /// Any `size` works for examples, and for a stream any up to the samples that were wanted.
    pub fn new(samples: Samples, size: usize, accumulation: usize) -> Result<Self> {
        if size == 0 || accumulation == 0 || size as u64 > samples.available() {
            return Err(samples.too_few(format!("cannot make a batch of {size} samples")));
        }
        let sample_len = (samples.order.seq_length + 1) * samples.sequences_per_sample();
        if size.saturating_mul(sample_len) > MAX_BATCH_TOKENS {
            return Err(Error::Invalid(format!(
                "a batch of {size} samples of {sample_len} tokens is over the limit of \
                 {MAX_BATCH_TOKENS} tokens"
            )));
        }
        Ok(Self { samples, size: size as u64, accumulation: accumulation as u64 })
    }

    /// The samples that the batches are drawn from.
    pub fn samples(&self) -> &Samples {
        &self.samples
    }

    /// The batches in an epoch, or before a stream repeats; at least 1.
    pub fn period(&self) -> u64 {
        let count = self.samples.len();
        if self.samples.has_epochs() {
            count.div_ceil(self.size * self.accumulation) * self.accumulation
        } else {
            (count / self.size).max(1)
        }
    }

    /// The whole steps that `epochs` come to.
    pub fn steps_in(&self, epochs: u64) -> u64 {
        epochs.saturating_mul(self.period()) / self.accumulation
    }

    /// Batch `index`.
    pub fn get(&self, index: u64) -> Result<MicroBatch> {
        self.batch_of(self.indices(index).map(|sample| self.samples.sequences(sample)))
    }

    /// A batch of these `samples`, each as its [sequences](Samples::sequences). None give one of padding.
    pub fn batch_of(
        &self,
        samples: impl IntoIterator<Item = Result<Vec<Sample>>>,
    ) -> Result<MicroBatch> {
        let mut sequences = Vec::new();
        for sample in samples {
            sequences.extend(sample?);
        }
        sequences
            .resize_with(sequences.len().max(self.samples.sequences_per_sample()), Sample::default);
        Ok(MicroBatch::new(sequences, self.samples.order.seq_length))
    }

    /// Which of the [`samples`](Self::samples) batch `index` holds.
    pub fn indices(&self, index: u64) -> Range<u64> {
        let first = index % self.period() * self.size;
        if !self.samples.has_epochs() {
            return first..first + self.size;
        }
        let count = self.samples.len();
        let earlier = (index / self.period()).saturating_mul(count);
        let [start, end] =
            [first, first + self.size].map(|at| earlier.saturating_add(at.min(count)));
        start..end
    }
}
