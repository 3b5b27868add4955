//! Runs that began before examples were kept whole and apart. They keep their length and their
//! schedule, and go on with today's maths and tokens.

use std::slice;

use neox_config::{DataSets, Tokenizer};
use serde::{Deserialize, Serialize};

use super::Checkpoint;
use crate::setup::Setup;
use crate::{Error, data};

/// What every later checkpoint of such a run records, so that its first command keeps resuming it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Migrated {
    /// Its `train_epochs`, and the steps that they came to when an epoch dropped its remainder.
    epochs_and_steps: Option<[u64; 2]>,
}

impl Migrated {
    /// `None` for a run that began under today's rules.
    pub fn of(checkpoint: &Checkpoint) -> Result<Option<Self>, Error> {
        let saved = checkpoint.description();
        if !saved.predates_examples() {
            return Ok(saved.migrated);
        }
        let config = checkpoint.config()?;
        let own_decay = ["lr_decay_iters", "lr_decay_fraction", "use_checkpoint_lr_scheduler"];
        let decays_to_the_end = own_decay.iter().all(|&key| config[key].is_null());
        let epochs = config["train_epochs"].as_f64().map(|epochs| epochs as u64);
        let steps = |epochs: u64| {
            let micro_batches = saved.training_samples / saved.batch.micro.max(1) as u64;
            match decays_to_the_end {
                true => saved.schedule.decay_steps,
                false => {
                    epochs.saturating_mul(micro_batches) / saved.batch.accumulation.max(1) as u64
                }
            }
        };
        Ok(Some(Self { epochs_and_steps: epochs.map(|epochs| [epochs, steps(epochs)]) }))
    }

    /// The steps that `epochs` come to in this run, if it has always gone by epochs.
    pub fn steps_in(self, epochs: u64) -> Option<u64> {
        let [then, steps] = self.epochs_and_steps?;
        steps.saturating_mul(epochs).checked_div(then)
    }
}

/// Whether the run's training files, by the rules that `checkpoint` was written under, give the
/// corpora of these `digests`.
pub(super) fn gave_tokens(
    Setup { config, run, .. }: &Setup,
    checkpoint: &Checkpoint,
    digests: &[&str],
) -> Result<bool, Error> {
    let (key, corpora): (_, Vec<_>) = match &run.data.sets {
        DataSets::Split { paths, .. } => ("data_path", vec![(&paths[..], None)]),
        DataSets::Lists { lists: [sets, ..], .. } => {
            let corpora =
                sets.iter().map(|set| (slice::from_ref(&set.path), set.labels.as_deref()));
            ("train_data_paths", corpora.collect())
        }
    };
    let (fields, tokenizer) = (data::fields(config, run)?, checkpoint.tokenizer()?);
    let tokenizer = if let Tokenizer::Json(path) = &tokenizer { Some(&**path) } else { None };
    for (&(paths, labels), digest) in corpora.iter().zip(digests) {
        let earlier = neox_data::earlier_fingerprints(paths, &fields, labels, tokenizer, None)
            .map_err(|error| Error::input(config.origin(key), error))?;
        if !earlier.iter().any(|earlier| earlier == digest) {
            return Ok(false);
        }
    }
    Ok(corpora.len() == digests.len())
}
