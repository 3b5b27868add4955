//! The training, validation and test parts of a run's data, as documents.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::slice;
use std::sync::Arc;

use indicatif::HumanCount;
use neox_config::{Config, DataSet, DataSets, Run};
use neox_data::{Corpus, Fields, Tokenizer};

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
    pub documents: Documents,
}

pub(super) enum Documents {
    Range(Arc<Corpus>, Range<usize>),
    Blend(Vec<(Arc<Corpus>, f64)>),
}

impl Part {
    pub fn name(&self) -> &'static str {
        NAMES[self.index]
    }

    pub fn is_training(&self) -> bool {
        self.index == TRAIN
    }

    /// Each corpus, with the documents that the part takes of it.
    pub fn ranges(&self) -> Vec<(&Corpus, Range<usize>)> {
        match &self.documents {
            Documents::Range(corpus, range) => vec![(corpus, range.clone())],
            Documents::Blend(sources) => {
                sources.iter().map(|(corpus, _)| (&**corpus, 0..corpus.documents())).collect()
            }
        }
    }

    pub fn corpora(&self) -> impl Iterator<Item = &Corpus> {
        self.ranges().into_iter().map(|(corpus, _)| corpus)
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

    pub fn paths_key(&self) -> String {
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
}
