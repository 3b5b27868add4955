//! Runs that began before examples were kept whole and apart. They keep their length and their
//! schedule, and go on with today's maths and tokens.

use std::path::{Path, PathBuf};
use std::slice;

use neox_config::{DataSets, Tokenizer};
use neox_data::{Corpus, Fields, Split};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Checkpoint, Description};
use crate::setup::Setup;
use crate::{Error, data};

/// What every later checkpoint of such a run records, so that its first command keeps resuming it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Migrated {
    /// Its `train_epochs`, and the steps that they came to when an epoch dropped its remainder.
    epochs_and_steps: Option<[u64; 2]>,
    /// Its `allow_chopped`, if that had no effect with its packing. It then asked for nothing.
    pub idle_allow_chopped: Option<bool>,
}

impl Migrated {
    /// `None` for a run that began under today's rules.
    pub fn of(checkpoint: &Checkpoint) -> Result<Option<Self>, Error> {
        let saved = checkpoint.description();
        if !saved.predates_examples() {
            return Ok(saved.migrated);
        }
        let config = checkpoint.config()?;
        let epochs_and_steps = whole(&config["train_epochs"]).zip(last_step(saved, &config));
        let is_packed =
            config["pack_impl"].as_str().is_none_or(|it| it.eq_ignore_ascii_case("packed"));
        Ok(Some(Self {
            epochs_and_steps: epochs_and_steps.map(Into::into),
            idle_allow_chopped: config["allow_chopped"].as_bool().filter(|_| is_packed),
        }))
    }

    /// The steps that `epochs` come to in this run, if it has always gone by epochs.
    pub fn steps_in(self, epochs: u64) -> Option<u64> {
        let [then, steps] = self.epochs_and_steps?;
        steps.saturating_mul(epochs).checked_div(then)
    }
}

/// The length of a run whose checkpoint has none on record, by the `config` that it was saved with.
pub(super) fn last_step(saved: &Description, config: &Value) -> Option<u64> {
    let Some(epochs) = whole(&config["train_epochs"]) else { return whole(&config["train_iters"]) };
    let own_decay = ["lr_decay_iters", "lr_decay_fraction", "use_checkpoint_lr_scheduler"];
    if own_decay.iter().all(|&key| config[key].is_null()) {
        return Some(saved.schedule.decay_steps);
    }
    let micro_batches = saved.training_samples.checked_div(saved.batch.micro as u64)?;
    epochs.saturating_mul(micro_batches).checked_div(saved.batch.accumulation as u64)
}

/// A config may have a whole number as `1e3`.
pub(super) fn whole(value: &Value) -> Option<u64> {
    value.as_f64().map(|number| number as u64)
}

impl Checkpoint {
    /// What its run made of files that today's rules refuse, so that it can go on with them. That
    /// is nothing if they have changed. A checkpoint has no record of test data.
    pub fn earlier_corpus(
        &self,
        (paths, fields, labels): (&[PathBuf], &Fields, Option<&Path>),
        split: Split,
    ) -> Option<Corpus> {
        let is_recorded = |corpus: &Corpus| self.description().has_corpus(&corpus.fingerprint());
        let mut earlier = self.earlier_corpora(paths, fields, labels).ok()?.into_iter();
        earlier.find(|corpus| split == Split::Test || is_recorded(corpus))
    }

    fn earlier_corpora(
        &self,
        paths: &[PathBuf],
        fields: &Fields,
        labels: Option<&Path>,
    ) -> Result<Vec<Corpus>, String> {
        let tokenizer = self.tokenizer().map_err(|error| error.to_string())?;
        let tokenizer = if let Tokenizer::Json(path) = &tokenizer { Some(&**path) } else { None };
        neox_data::earlier_corpora(paths, fields, labels, tokenizer, None)
            .map_err(|error| error.to_string())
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
    for (&(paths, labels), digest) in corpora.iter().zip(digests) {
        let earlier = checkpoint.earlier_corpora(paths, &data::fields(config, run)?, labels);
        let earlier = earlier.map_err(|error| Error::input(config.origin(key), error))?;
        if !earlier.iter().any(|corpus| corpus.fingerprint() == *digest) {
            return Ok(false);
        }
    }
    Ok(corpora.len() == digests.len())
}
