//! From the documents of a run's parts to their micro batches.

use indicatif::HumanCount;
use neox_config::{Config, Run, Steps};
use neox_data::{
    Corpus, MicroBatches, Misfits, Overlong, Packing, SampleOrder, Samples, Tokenizer,
};
use neox_store::Error;

use super::parts::{Documents, Part};
use crate::Setup;

pub(super) fn packing(run: &Run) -> Packing {
    match run.data.packing {
        neox_config::Packing::Packed => Packing::Packed,
        neox_config::Packing::UntilOverflow => Packing::UntilOverflow,
        neox_config::Packing::Unpacked => Packing::Unpacked,
        neox_config::Packing::Auto => Packing::Auto,
    }
}

/// Orders the parts of one run.
#[derive(Clone, Copy)]
pub(super) struct Orders<'a> {
    config: &'a Config,
    run: &'a Run,
    tokenizer: &'a Tokenizer,
    /// The length of held-out samples, which may be more than that of training's.
    held_out_length: usize,
}

impl<'a> Orders<'a> {
    pub fn new(setup: &'a Setup, tokenizer: &'a Tokenizer, held_out_length: usize) -> Self {
        Self { config: &setup.config, run: &setup.run, tokenizer, held_out_length }
    }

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

    pub fn training(
        self,
        part: &Part,
        samples: neox_data::Result<Samples>,
        notes: &mut Vec<String>,
    ) -> Result<MicroBatches, Error> {
        let Run { batch, steps, .. } = self.run;
        let is_short = |it: &&Samples| !it.has_epochs() && it.len() < batch.micro as u64;
        if let Some(epoch) = samples
            .as_ref()
            .ok()
            .filter(is_short)
            .filter(|_| steps.epochs.is_some() && self.steps_for_epochs(part).is_none())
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

    /// With `pack_impl: auto`, the epochs of a stream are ordered as so many steps would be. Each then
    /// has a new order, no micro batch drops a remainder, and a small corpus fills its batch.
    /// A blend with weights has no epochs, and likewise takes as many samples as they would have.
    pub fn steps_for_epochs(self, training: &Part) -> Option<u64> {
        let Run { batch, steps, .. } = self.run;
        let (corpus, range) = match &training.documents {
            Documents::Range(corpus, range) => (corpus, range),
            Documents::Blend(sources) if sources.iter().all(|it| it.1 == sources[0].1) => {
                return None;
            }
            Documents::Blend(_) => {
                let samples = |corpus: &Corpus| match packing(self.run).makes_examples(corpus) {
                    true => corpus.documents() as u64,
                    false => corpus.tokens().div_ceil(batch.seq_length as u64),
                };
                let all = steps.epochs?.saturating_mul(training.corpora().map(samples).sum());
                return Some(all.div_ceil(batch.global() as u64));
            }
        };
        let is_stream = packing(self.run) == Packing::Auto && !corpus.has_labels();
        let tokens =
            steps.epochs.filter(|_| is_stream)?.saturating_mul(corpus.tokens_in(range.clone()));
        Some(tokens.div_ceil((batch.global() * batch.seq_length) as u64).max(1))
    }

    /// The steps of one evaluation, which has no example twice.
    pub fn steps_of(self, held_out: &Part, batches: &MicroBatches) -> u64 {
        let asked =
            self.wanted(held_out).map_or(u64::MAX, |it| it / self.run.batch.global() as u64);
        if batches.samples().has_epochs() { asked.min(batches.steps_in(1)) } else { asked }
    }

    /// The samples that the run takes of `part`, unless it goes by epochs.
    pub fn wanted(self, part: &Part) -> Option<u64> {
        let (steps, global) = (self.run.steps, self.run.batch.global() as u64);
        let makes_examples = |corpus| packing(self.run).makes_examples(corpus);
        let steps = match (part.is_training(), steps.epochs, steps.eval_batches) {
            (true, None, _) => steps.train,
            (true, Some(_), _) => self.steps_for_epochs(part)?,
            (false, _, Steps::ALL_BATCHES) if part.corpora().all(makes_examples) => return None,
            (false, _, Steps::ALL_BATCHES) => {
                let tokens =
                    part.ranges().into_iter().map(|(corpus, range)| corpus.tokens_in(range));
                tokens.sum::<u64>().div_ceil(global * self.held_out_length as u64).max(1)
            }
            (false, _, batches) => batches,
        };
        Some(steps.saturating_mul(global))
    }

    pub fn samples(self, part: &Part) -> neox_data::Result<Samples> {
        let Run { batch, data, model, seed, .. } = self.run;
        let order = SampleOrder {
            wanted: self.wanted(part),
            seq_length: if part.is_training() { batch.seq_length } else { self.held_out_length },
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
