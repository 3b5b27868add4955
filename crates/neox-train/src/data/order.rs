//! From the documents of a run's parts to their micro batches.

use indicatif::HumanCount;
use neox_config::{Config, Run};
use neox_data::{MicroBatches, Misfits, Overlong, Packing, SampleOrder, Samples, Tokenizer};

use super::parts::{Documents, Part};
use crate::Error;

pub(super) fn packing(run: &Run) -> Packing {
    match run.data.packing {
        neox_config::Packing::Packed => Packing::Packed,
        neox_config::Packing::UntilOverflow => Packing::UntilOverflow,
        neox_config::Packing::Unpacked => Packing::Unpacked,
    }
}

/// Orders the parts of one run.
#[derive(Clone, Copy)]
pub(super) struct Orders<'a> {
    pub config: &'a Config,
    pub run: &'a Run,
    pub tokenizer: &'a Tokenizer,
}

impl Orders<'_> {
    /// Adds to `notes` which examples are not taken whole.
    pub fn batches(self, part: &Part, notes: &mut Vec<String>) -> Result<MicroBatches, Error> {
        let batch = self.run.batch;
        let batches = MicroBatches::new(self.samples(part)?, batch.micro, batch.accumulation)
            .map_err(|error| self.blame(part, error))?;
        let Misfits { chopped, left_out } = batches.samples().misfits();
        let losses = [
            (chopped, "examples cut short to fit a sample"),
            (left_out, "examples left out as too long, or with no target within a sample"),
        ];
        for (count, what) in losses.into_iter().filter(|&(count, _)| count > 0) {
            notes.push(format!("{} {what}: {}", part.split, HumanCount(count as u64)));
        }
        Ok(batches)
    }

    fn samples(self, part: &Part) -> Result<Samples, Error> {
        let Run { batch, data, model, seed, steps, .. } = self.run;
        let by_epochs = part.is_training() && steps.epochs.is_some();
        let steps = if part.is_training() { steps.train } else { steps.eval_batches };
        let order = SampleOrder {
            wanted: (!by_epochs).then(|| steps.saturating_mul(batch.global() as u64)),
            seq_length: batch.seq_length,
            seed: *seed,
            vocab_size: model.padded_vocab(self.tokenizer.vocab_size()),
            packing: packing(self.run),
            overlong: match data.allow_chopped {
                None => Overlong::Refuse,
                Some(true) => Overlong::Cut,
                Some(false) => Overlong::LeaveOut,
            },
            mask_after: data.mask_after_eod.then(|| self.tokenizer.eod()),
        };
        let samples = match &part.documents {
            Documents::Range(corpus, range) => Samples::new(corpus.clone(), range.clone(), order),
            Documents::Blend(sources) => Samples::blend(sources, order),
        };
        let samples = samples.map_err(|error| self.blame(part, error))?;
        if by_epochs && !samples.has_epochs() && samples.len() < batch.micro as u64 {
            let problem = format!(
                "an epoch has {} samples of {} tokens, and a micro batch needs {}; \
                 lower seq_length or the batch size, or use train_iters",
                samples.len(),
                batch.seq_length,
                batch.micro
            );
            return Err(Error::input(self.config.origin("train_epochs"), problem));
        }
        Ok(samples)
    }

    fn blame(self, part: &Part, error: neox_data::Error) -> Error {
        let key = match error {
            neox_data::Error::TooManySamples(_) if part.is_training() => "train_iters".to_owned(),
            neox_data::Error::TooManySamples(_) => "eval_iters".to_owned(),
            _ => part.paths_key(),
        };
        Error::input(self.config.origin(&key), format!("{} data: {error}", part.split))
    }
}
