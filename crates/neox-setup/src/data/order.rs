//! From the documents of a run's parts to their micro batches.

use indicatif::HumanCount;
use neox_config::{Config, Run};
use neox_data::{MicroBatches, Misfits, Overlong, Packing, SampleOrder, Samples, Tokenizer};
use neox_store::Error;

use super::parts::{Documents, Part};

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
    /// The length of held-out samples, which may be more than that of training's.
    pub held_out_length: usize,
}

impl Orders<'_> {
    /// `None`, with a note, if cutting or leaving out examples as asked has left none to score.
    pub fn held_out(
        self,
        part: &Part,
        notes: &mut Vec<String>,
    ) -> Result<Option<MicroBatches>, Error> {
        match self.samples(part) {
            Err(error @ neox_data::Error::NoTargets { .. }) => {
                notes.push(format!("there will be no {} loss: {error}", part.split));
                Ok(None)
            }
            samples => self.grouped(part, samples, notes).map(Some),
        }
    }

    pub fn training(self, part: &Part, notes: &mut Vec<String>) -> Result<MicroBatches, Error> {
        let (samples, Run { batch, steps, .. }) = (self.samples(part), self.run);
        let is_short = |it: &&Samples| !it.has_epochs() && it.len() < batch.micro as u64;
        if let Some(epoch) =
            samples.as_ref().ok().filter(is_short).filter(|_| steps.epochs.is_some())
        {
            let problem = format!(
                "an epoch has {} samples of {} tokens, and a micro batch needs {}; \
                 lower seq_length or the batch size, or use train_iters",
                epoch.len(),
                batch.seq_length,
                batch.micro
            );
            return Err(Error::input(self.config.origin("train_epochs"), problem));
        }
        self.grouped(part, samples, notes)
    }

    /// Adds to `notes` which examples are not taken whole.
    fn grouped(
        self,
        part: &Part,
        samples: neox_data::Result<Samples>,
        notes: &mut Vec<String>,
    ) -> Result<MicroBatches, Error> {
        let batch = self.run.batch;
        let batches = samples
            .and_then(|samples| MicroBatches::new(samples, batch.micro, batch.accumulation))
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

    fn samples(self, part: &Part) -> neox_data::Result<Samples> {
        let Run { batch, data, model, seed, steps, .. } = self.run;
        let by_epochs = part.is_training() && steps.epochs.is_some();
        let (steps, seq_length) = match part.is_training() {
            true => (steps.train, batch.seq_length),
            false => (steps.eval_batches, self.held_out_length),
        };
        let order = SampleOrder {
            wanted: (!by_epochs).then(|| steps.saturating_mul(batch.global() as u64)),
            seq_length,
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
        match &part.documents {
            Documents::Range(corpus, range) => Samples::new(corpus.clone(), range.clone(), order),
            Documents::Blend(sources) => Samples::blend(sources, order),
        }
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
