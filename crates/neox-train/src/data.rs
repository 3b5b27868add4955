//! From a config's data keys to micro batches on a device.

use std::io;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use burn::data::dataloader::{DataLoader, DataLoaderIterator, Progress};
use burn::data::dataset::DatasetError;
use burn::tensor::Device;
use neox_config::{Batch, Config, Run};
use neox_data::{Corpus, SampleOrder, Samples, Tokenizer};
use neox_model::TokenBatch;

use crate::Error;
use crate::read_ahead::ReadAhead;

/// A step's micro batches are read ahead, but at least and at most this many.
const READ_AHEAD: RangeInclusive<usize> = 2..=1024;

/// Loads, or downloads, the tokenizer that a config or a flag names.
pub fn open_tokenizer(source: &neox_config::Tokenizer) -> Result<Tokenizer, neox_data::Error> {
    match source {
        neox_config::Tokenizer::Gpt2 { vocab, merges } => Tokenizer::from_gpt2_files(vocab, merges),
        neox_config::Tokenizer::Json(path) => Tokenizer::from_json_file(path),
        neox_config::Tokenizer::Hub(name) => Tokenizer::from_hub(name),
        neox_config::Tokenizer::Bytes => Ok(Tokenizer::bytes()),
    }
}

/// The token ids of training sample `index`: `seq_length + 1` of them.
pub fn training_sample(config: &Config, index: u64) -> Result<Vec<u32>, Error> {
    let data = RunData::open(config, &config.run()?)?;
    data.train.get(index).map_err(|error| Error::input("--index", error))
}

/// A run's tokenizer and samples.
pub(crate) struct RunData {
    pub tokenizer: Tokenizer,
    pub corpus: Arc<Corpus>,
    pub train: Arc<Samples>,
    /// Absent when evaluation is off, or the split leaves it nothing.
    pub valid: Option<Arc<Samples>>,
    pub test: Option<Arc<Samples>>,
    pub notes: Vec<String>,
}

impl RunData {
    pub fn open(config: &Config, run: &Run) -> Result<Self, Error> {
        let tokenizer = open_tokenizer(&run.data.tokenizer).map_err(|error| {
            let key = match &run.data.tokenizer {
                neox_config::Tokenizer::Gpt2 { vocab, merges }
                    if vocab.is_file() && !merges.is_file() =>
                {
                    "merge_file"
                }
                _ => "vocab_file",
            };
            Error::input(config.origin(key), error)
        })?;
        let in_data = |error| Error::input(config.origin("data_path"), error);
        let corpus =
            Arc::new(Corpus::open_or_tokenize(&run.data.path, &tokenizer, None).map_err(in_data)?);

        let ranges = neox_data::split(corpus.documents(), run.data.split);
        let wanted = run.samples_wanted();
        let samples = |part: usize| {
            let order = SampleOrder {
                wanted: wanted[part].max(run.batch.global() as u64),
                seq_length: run.batch.seq_length,
                seed: run.seed,
                vocab_size: run.model.padded_vocab(tokenizer.vocab_size()),
            };
            Samples::new(corpus.clone(), ranges[part].clone(), order).map(Arc::new).map_err(
                |error| {
                    let key = if part == 0 { "train_iters" } else { "eval_iters" };
                    match error {
                        neox_data::Error::TooManySamples(_) => {
                            Error::input(config.origin(key), error)
                        }
                        _ => in_data(error),
                    }
                },
            )
        };
        let leaves_none =
            |name| format!("leaves none of the {} documents for {name}", corpus.documents());
        if ranges[0].is_empty() {
            return Err(Error::input(config.origin("split"), leaves_none("training")));
        }
        let mut notes = Vec::new();
        let mut held_out = |part: usize, name| {
            let wanted = run.steps.eval_batches > 0 && run.data.split[part] > 0.0;
            if wanted && ranges[part].is_empty() {
                notes.push(format!(
                    "`split` {}, so there will be no {name} loss",
                    leaves_none(name)
                ));
            }
            (wanted && !ranges[part].is_empty()).then(|| samples(part)).transpose()
        };
        let (train, valid, test) = (samples(0)?, held_out(1, "validation")?, held_out(2, "test")?);
        Ok(Self { tokenizer, corpus, train, valid, test, notes })
    }
}

/// Consecutive micro batches, as a Burn data loader. The order is a function of the index alone,
/// so resuming is slicing.
#[derive(Clone)]
pub(crate) struct Batches {
    samples: Option<Arc<Samples>>,
    shape: Batch,
    range: Range<usize>,
    device: Device,
}

impl Batches {
    /// The micro batches of `steps` steps; none if there are no samples.
    pub fn new(samples: Option<Arc<Samples>>, shape: Batch, steps: u64, device: &Device) -> Self {
        let count = if samples.is_some() { steps as usize * shape.accumulation } else { 0 };
        Self { samples, shape, range: 0..count, device: device.clone() }
    }
}

impl DataLoader<TokenBatch> for Batches {
    fn iter<'a>(&'a self) -> Box<dyn DataLoaderIterator<TokenBatch> + 'a> {
        let Self { samples, shape, range, .. } = self.clone();
        let read = move |index| Some(samples.as_ref()?.batch(index as u64, shape.micro));
        let depth = shape.accumulation.clamp(*READ_AHEAD.start(), *READ_AHEAD.end());
        let tokens = ReadAhead::spawn(range.map_while(read), depth);
        Box::new(Cursor { batches: self, tokens, rest: self.range.clone() })
    }

    fn num_items(&self) -> usize {
        self.range.len()
    }

    fn to_device(&self, device: &Device) -> Arc<dyn DataLoader<TokenBatch>> {
        Arc::new(Self { device: device.clone(), ..self.clone() })
    }

    fn slice(&self, start: usize, end: usize) -> Arc<dyn DataLoader<TokenBatch>> {
        let [start, end] = [start, end].map(|offset| self.range.end.min(self.range.start + offset));
        Arc::new(Self { range: start..end, ..self.clone() })
    }
}

/// Only tokens are read ahead. A tensor that another thread made would be on another GPU stream.
struct Cursor<'a> {
    batches: &'a Batches,
    tokens: io::Result<ReadAhead<neox_data::Result<Vec<u32>>>>,
    rest: Range<usize>,
}

impl Iterator for Cursor<'_> {
    type Item = Result<TokenBatch, DatasetError>;

    fn next(&mut self) -> Option<Self::Item> {
        let Batches { shape, device, .. } = self.batches;
        self.rest.next()?;
        let tokens = match &mut self.tokens {
            Ok(tokens) => tokens.next()?.map_err(DatasetError::new),
            Err(error) => {
                let problem = format!("cannot start a thread to read samples: {error}");
                Err(DatasetError::new(io::Error::other(problem)))
            }
        };
        Some(tokens.map(|tokens| TokenBatch::new(&tokens, shape.seq_length, device)))
    }
}

impl DataLoaderIterator<TokenBatch> for Cursor<'_> {
    fn progress(&self) -> Progress {
        let items_total = self.batches.num_items();
        Progress {
            items_processed: items_total - self.rest.len(),
            items_total,
            unit: Some("micro batches".to_owned()),
        }
    }
}
