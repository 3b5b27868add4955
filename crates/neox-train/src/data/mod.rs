//! From a config's data keys to micro batches on a device.

mod loader;
mod parts;

use std::sync::Arc;

use neox_config::{Config, Run};
use neox_data::{MicroBatches, Tokenizer};

use crate::Error;
pub(crate) use loader::Batches;
use parts::{Part, Parts};

/// Loads, or downloads, the tokenizer that a config or a flag names.
pub fn open_tokenizer(source: &neox_config::Tokenizer) -> Result<Tokenizer, neox_data::Error> {
    match source {
        neox_config::Tokenizer::Gpt2 { vocab, merges } => Tokenizer::from_gpt2_files(vocab, merges),
        neox_config::Tokenizer::Json(path) => Tokenizer::from_json_file(path),
        neox_config::Tokenizer::Hub(name) => Tokenizer::from_hub(name),
        neox_config::Tokenizer::Bytes => Ok(Tokenizer::bytes()),
    }
}

/// The token ids of training sample `index`. No held-out data is opened.
pub(crate) fn training_sample(config: &Config, run: &Run, index: u64) -> Result<Vec<u32>, Error> {
    let tokenizer = tokenizer_of(config, run)?;
    let mut parts = Parts::new(config, run, &tokenizer)?;
    let train = parts.training()?;
    let sample = parts.samples(&train)?.get(index).map_err(|error| match error {
        neox_data::Error::Invalid(_) => Error::input("--index", error),
        _ => Error::Sample(error.to_string()),
    })?;
    Ok(sample.tokens)
}

/// The training samples that one epoch's micro batches hold, for a run with `train_epochs`.
pub(crate) fn samples_per_epoch(config: &Config, run: &Run) -> Result<u64, Error> {
    let tokenizer = tokenizer_of(config, run)?;
    let mut parts = Parts::new(config, run, &tokenizer)?;
    let train = parts.training()?;
    Ok(parts.batches(&train)?.period() * run.batch.micro as u64)
}

/// A run's tokenizer and samples.
pub(crate) struct RunData {
    pub tokenizer: Tokenizer,
    pub train: Arc<MicroBatches>,
    /// Absent when evaluation is off, or has no data.
    pub valid: Option<Arc<MicroBatches>>,
    pub test: Option<Arc<MicroBatches>>,
    pub notes: Vec<String>,
    /// All that fixes the training samples but the seed, the batch and their number.
    pub fingerprint: String,
    pub valid_fingerprint: String,
    summary: String,
}

impl RunData {
    pub fn open(config: &Config, run: &Run, tokenizer: Tokenizer) -> Result<Self, Error> {
        let mut parts = Parts::new(config, run, &tokenizer)?;
        let training = parts.training()?;
        let [valid, test] = parts.held_out()?;
        let valid_fingerprint = valid.as_ref().map(Part::fingerprint).unwrap_or_default();
        let mut batches = |part: &Part| parts.batches(part).map(Arc::new);
        let train = batches(&training)?;
        let valid = valid.as_ref().map(&mut batches).transpose()?;
        let test = test.as_ref().map(&mut batches).transpose()?;

        let fingerprint = format!(
            "{} {:?} mask_after_eod={}",
            training.fingerprint(),
            parts.packing(&training),
            run.data.mask_after_eod
        );
        let (summary, notes) = (training.summary(), parts.notes);
        Ok(Self { tokenizer, train, valid, test, notes, fingerprint, valid_fingerprint, summary })
    }

    /// Both fingerprints, and that of what the tokens stand for.
    pub fn whole_fingerprint(&self) -> String {
        let Self { fingerprint, valid_fingerprint, tokenizer, .. } = self;
        format!("{fingerprint} {valid_fingerprint} {}", tokenizer.fingerprint())
    }

    /// How much data there is, in words.
    pub fn summary(&self) -> String {
        self.summary.clone()
    }
}

pub(crate) fn tokenizer_of(config: &Config, run: &Run) -> Result<Tokenizer, Error> {
    open_tokenizer(&run.data.tokenizer).map_err(|error| {
        let key = match &run.data.tokenizer {
            neox_config::Tokenizer::Gpt2 { vocab, merges }
                if vocab.is_file() && !merges.is_file() =>
            {
                "merge_file"
            }
            _ => "vocab_file",
        };
        Error::input(config.origin(key), error)
    })
}
