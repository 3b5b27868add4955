//! The training, validation and test parts of a run's data: their documents, then their order.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::slice;
use std::sync::Arc;

use indicatif::HumanCount;
use neox_config::{Config, DataSet, DataSets, Run};
use neox_data::{Corpus, Fields, MicroBatches, Misfits, Packing, SampleOrder, Samples, Tokenizer};

use crate::Error;

const TRAIN: usize = 0;
/// Each part's name in messages,
const NAMES: [&str; 3] = ["training", "validation", "test"];
/// and in keys.
const KEY_PREFIXES: [&str; 3] = ["train", "valid", "test"];

/// The documents of one part.
pub(super) struct Part {
    /// Its place among training, validation and test.
    index: usize,
    documents: Documents,
}

enum Documents {
    Range(Arc<Corpus>, Range<usize>),
    Blend(Vec<(Arc<Corpus>, f64)>),
}

impl Part {
    pub fn corpora(&self) -> impl Iterator<Item = &Arc<Corpus>> {
        let (one, blend) = match &self.documents {
            Documents::Range(corpus, _) => (Some(corpus), &[][..]),
            Documents::Blend(sources) => (None, &sources[..]),
        };
        one.into_iter().chain(blend.iter().map(|(corpus, _)| corpus))
    }

    pub fn fingerprint(&self) -> String {
        match &self.documents {
            Documents::Range(corpus, range) => format!("{}[{range:?}]", corpus.fingerprint()),
            Documents::Blend(sources) => {
                let term = |(corpus, weight): &(Arc<Corpus>, f64)| {
                    format!("{weight}*{}", corpus.fingerprint())
                };
                sources.iter().map(term).collect::<Vec<_>>().join("+")
            }
        }
    }

    pub fn summary(&self) -> String {
        let tokens = HumanCount(self.corpora().map(|corpus| corpus.tokens()).sum());
        let documents = HumanCount(self.corpora().map(|corpus| corpus.documents() as u64).sum());
        let mut summary = format!("{tokens} tokens in {documents} documents");
        if let sets @ 2.. = self.corpora().count() {
            summary += &format!(" of {sets} data sets");
        }
        if self.corpora().any(|corpus| corpus.has_labels()) {
            summary += ", with label masks";
        }
        summary
    }

    fn paths_key(&self) -> String {
        match self.documents {
            Documents::Range(..) => "data_path".to_owned(),
            Documents::Blend(_) => format!("{}_data_paths", KEY_PREFIXES[self.index]),
        }
    }
}

/// The paths of a corpus's tokens, and of its labels.
type Origin<'a> = (&'a [PathBuf], Option<&'a Path>);

/// Opens the parts that it is asked for, and each corpus once.
pub(super) struct Parts<'a> {
    config: &'a Config,
    run: &'a Run,
    tokenizer: &'a Tokenizer,
    fields: Fields,
    opened: HashMap<Origin<'a>, Arc<Corpus>>,
    /// What the user should know of the parts so far.
    pub notes: Vec<String>,
}

impl<'a> Parts<'a> {
    pub fn new(config: &'a Config, run: &'a Run, tokenizer: &'a Tokenizer) -> Result<Self, Error> {
        let fields = run.data.fields.as_deref().map_or(Ok(Fields::Usual), str::parse);
        let fields = fields.map_err(|error| Error::input(config.origin("data_fields"), error))?;
        Ok(Self { config, run, tokenizer, fields, opened: HashMap::new(), notes: Vec::new() })
    }

    pub fn training(&mut self) -> Result<Part, Error> {
        self.part(TRAIN)?.map_err(|lack| Error::input(self.config.origin("split"), lack))
    }

    /// The validation and the test part, where the run evaluates and has data for them.
    pub fn held_out(&mut self) -> Result<[Option<Part>; 2], Error> {
        let mut parts = [None, None];
        for (slot, index) in parts.iter_mut().zip(1..) {
            let is_asked_for = match &self.run.data.sets {
                DataSets::Split { shares, .. } => shares[index] > 0.0,
                DataSets::Lists { lists, .. } => !lists[index].is_empty(),
            };
            if self.run.steps.eval_batches == 0 || !is_asked_for {
                continue;
            }
            match self.part(index)? {
                Ok(part) => *slot = Some(part),
                Err(lack) => self
                    .notes
                    .push(format!("`split` {lack}, so there will be no {} loss", NAMES[index])),
            }
        }
        Ok(parts)
    }

    /// Unless the config says how to pack them, prompts stay in one sample with their completions.
    /// With upstream's label files, the default is upstream's.
    pub fn packing(&self, part: &Part) -> Packing {
        let keys =
            ["pack_impl".to_owned(), format!("{}_label_data_paths", KEY_PREFIXES[part.index])];
        let keeps_whole = !keys.iter().any(|key| self.config.is_set(key))
            && part.corpora().all(|corpus| corpus.has_labels());
        match self.run.data.packing {
            neox_config::Packing::Packed if keeps_whole => {
                Packing::Whole { fill: true, chop: true }
            }
            neox_config::Packing::Packed => Packing::Stream,
            neox_config::Packing::UntilOverflow { chop } => Packing::Whole { fill: true, chop },
            neox_config::Packing::Unpacked { chop } => Packing::Whole { fill: false, chop },
        }
    }

    pub fn samples(&self, part: &Part) -> Result<Samples, Error> {
        let Run { batch, data, model, seed, .. } = self.run;
        let build = |wanted| {
            let order = SampleOrder {
                wanted,
                seq_length: batch.seq_length,
                seed: *seed,
                vocab_size: model.padded_vocab(self.tokenizer.vocab_size()),
                packing: self.packing(part),
                mask_after: data.mask_after_eod.then(|| self.tokenizer.eod()),
            };
            match &part.documents {
                Documents::Range(corpus, range) => {
                    Samples::new(corpus.clone(), range.clone(), order)
                }
                Documents::Blend(sources) => Samples::blend(sources, order),
            }
            .map_err(|error| self.blame(part, error))
        };
        // An epoch of several corpora has no room for weights, which held-out ones may have.
        if self.run.steps.epochs.is_some() && (part.index == TRAIN || part.corpora().count() == 1) {
            let epoch = build(None)?;
            if epoch.len() >= batch.micro as u64 {
                return Ok(epoch);
            }
            if part.index == TRAIN {
                let problem = format!(
                    "an epoch has {} samples of {} tokens, and a micro batch needs {}; \
                     lower seq_length or the batch size, or use train_iters",
                    epoch.len(),
                    batch.seq_length,
                    batch.micro
                );
                return Err(Error::input(self.config.origin("train_epochs"), problem));
            }
        }
        build(Some(self.run.samples_wanted()[part.index].max(batch.global() as u64)))
    }

    pub fn batches(&mut self, part: &Part) -> Result<MicroBatches, Error> {
        let batches = MicroBatches::new(self.samples(part)?, self.run.batch.micro)
            .map_err(|error| self.blame(part, error))?;
        let Misfits { chopped, left_out } = batches.samples().misfits();
        let losses = [
            (chopped as u64, "documents cut short to fit a sample"),
            (left_out as u64, "documents left out as too long, or with no target within a sample"),
            (batches.left_out(), "micro batches left out for holding only masked tokens"),
        ];
        for (count, what) in losses.into_iter().filter(|&(count, _)| count > 0) {
            self.notes.push(format!("{} {what}: {}", NAMES[part.index], HumanCount(count)));
        }
        Ok(batches)
    }

    /// The inner error says that the split gives the part nothing.
    fn part(&mut self, index: usize) -> Result<Result<Part, String>, Error> {
        let documents = match &self.run.data.sets {
            DataSets::Split { paths, shares } => {
                let corpus = self.corpus(paths, None, ["data_path"; 2])?;
                let all = corpus.documents();
                let range = neox_data::split(all, *shares)[index].clone();
                if range.is_empty() {
                    return Ok(Err(format!(
                        "leaves none of the {all} documents for {}",
                        NAMES[index]
                    )));
                }
                Documents::Range(corpus, range)
            }
            DataSets::Lists { lists, alpha } => {
                Documents::Blend(self.blend(&lists[index], *alpha, KEY_PREFIXES[index])?)
            }
        };
        Ok(Ok(Part { index, documents }))
    }

    fn blend(
        &mut self,
        sets: &'a [DataSet],
        alpha: Option<f64>,
        key_prefix: &str,
    ) -> Result<Vec<(Arc<Corpus>, f64)>, Error> {
        let keys = ["data_paths", "label_data_paths"].map(|key| format!("{key_prefix}_{key}"));
        let open = |set: &'a DataSet| {
            self.corpus(slice::from_ref(&set.path), set.labels.as_deref(), [&keys[0], &keys[1]])
        };
        let corpora: Vec<_> = sets.iter().map(open).collect::<Result<_, _>>()?;
        let documents: Vec<_> = corpora.iter().map(|corpus| corpus.documents()).collect();
        let weights = match alpha {
            Some(alpha) => neox_data::weights_by_documents(&documents, alpha),
            None => sets.iter().map(|set| set.weight).collect(),
        };
        Ok(corpora.into_iter().zip(weights).collect())
    }

    fn corpus(
        &mut self,
        paths: &'a [PathBuf],
        labels: Option<&'a Path>,
        [paths_key, labels_key]: [&str; 2],
    ) -> Result<Arc<Corpus>, Error> {
        if let Some(corpus) = self.opened.get(&(paths, labels)) {
            return Ok(corpus.clone());
        }
        let mut corpus = Corpus::load(paths, &self.fields, self.tokenizer, None)
            .map_err(|error| Error::input(self.config.origin(paths_key), error))?;
        if let Some(labels) = labels {
            corpus = corpus
                .with_labels(labels)
                .map_err(|error| Error::input(self.config.origin(labels_key), error))?;
        }
        let corpus = Arc::new(corpus);
        self.opened.insert((paths, labels), corpus.clone());
        Ok(corpus)
    }

    fn blame(&self, part: &Part, error: neox_data::Error) -> Error {
        let key = match error {
            neox_data::Error::TooManySamples(_) if part.index == TRAIN => "train_iters".to_owned(),
            neox_data::Error::TooManySamples(_) => "eval_iters".to_owned(),
            _ => part.paths_key(),
        };
        Error::input(self.config.origin(&key), format!("{} data: {error}", NAMES[part.index]))
    }
}
