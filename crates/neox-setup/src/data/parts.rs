//! The training, validation and test parts of a run's data, as documents.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::slice;
use std::sync::Arc;

use indicatif::{HumanBytes, HumanCount};
use neox_config::{Config, DataSet, DataSets, Run};
use neox_data::{Corpus, Fields, HoldOut, Inputs, PromptForm, Split, Tokenizer};
use neox_store::Error;

use super::form;
use crate::Setup;
use crate::setup::blame;

/// The documents of one part.
pub(crate) struct Part {
    pub split: Split,
    pub(super) documents: Documents,
    /// The key that names its files.
    key: String,
}

pub(super) enum Documents {
    Range(Arc<Corpus>, Range<usize>),
    Blend(Vec<(Arc<Corpus>, f64)>),
}

impl Part {
    pub fn is_training(&self) -> bool {
        self.split == Split::Train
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
            Documents::Range(corpus, range) => {
                let order = if corpus.is_reordered() { " shuffled" } else { "" };
                format!("{}[{range:?}{order}]", corpus.fingerprint())
            }
            Documents::Blend(sources) => {
                let term = |(corpus, weight): &(Arc<Corpus>, f64)| {
                    format!("{weight}*{}", corpus.fingerprint())
                };
                sources.iter().map(term).collect::<Vec<_>>().join("+")
            }
        }
    }

    /// A digest of the content of its files, and of nothing that is made of them.
    pub fn input_fingerprint(&self) -> String {
        self.corpora().map(Corpus::input_fingerprint).collect::<Vec<_>>().join("+")
    }

    pub fn summary(&self) -> String {
        let tokens = HumanCount(self.corpora().flat_map(Corpus::sides).map(Corpus::tokens).sum());
        let documents = self.corpora().map(Corpus::documents).sum::<usize>();
        let unit = if self.has_preferences() { "preference pair" } else { "document" };
        let mut summary = format!("{tokens} tokens in {}", neox_data::counted(documents, unit));
        if let sets @ 2.. = self.corpora().count() {
            summary += &format!(" of {sets} data sets");
        }
        if self.corpora().any(|corpus| corpus.has_labels()) {
            summary += ", with label masks";
        }
        summary
    }

    pub fn paths_key(&self) -> String {
        self.key.clone()
    }

    pub fn has_preferences(&self) -> bool {
        self.corpora().any(Corpus::has_preferences)
    }

    /// Refuses preferences in a run that is not DPO, and other data in one that is.
    pub fn check_objective(&self, config: &Config, run: &Run) -> Result<(), Error> {
        if self.corpora().all(|corpus| corpus.has_preferences() == run.dpo.is_some()) {
            return Ok(());
        }
        let asking = ["train_impl", "dataset_impl"].into_iter().find(|key| config.is_set(key));
        let cause = asking.map_or("its training data".to_owned(), |key| config.origin(key));
        let problem = match run.dpo {
            Some(_) => format!(
                "this run trains by DPO, because of {cause}, so all its data must be preferences: \
                 records with `chosen` and `rejected`, or the `pos_` and `neg_` lists of paths"
            ),
            None => format!(
                "these are preferences, but this run does not train by DPO, because of {cause}; \
                 use --set train_impl=dpo, or learn only the chosen answers with --fields prompt,chosen"
            ),
        };
        Err(Error::input(config.origin(&self.key), problem))
    }
}

fn key_prefix(split: Split) -> &'static str {
    ["train", "valid", "test"][split as usize]
}

/// Some of a corpus's documents.
type Share = (Arc<Corpus>, Range<usize>);

/// Opens the parts that it is asked for, and each corpus once.
pub(super) struct Parts<'a> {
    setup: &'a Setup,
    tokenizer: &'a Tokenizer,
    fields: Fields,
    /// Text of more bytes than this is refused, and not tokenised.
    most_text: u64,
    /// The files of `data_path`, or the corpus that a migrated run had of them.
    listed: Option<Inputs>,
    earlier: Option<Arc<Corpus>>,
    /// The entries of lists, by their tokens, their labels and the split that they serve.
    opened: HashMap<(&'a Path, Option<&'a Path>, Split), Arc<Corpus>>,
    /// What the user should know of the parts so far.
    pub notes: Vec<String>,
}

impl<'a> Parts<'a> {
    pub fn new(setup: &'a Setup, tokenizer: &'a Tokenizer, most_text: u64) -> Result<Self, Error> {
        let fields = form::fields(setup, tokenizer)?;
        let (listed, earlier, opened, notes) = Default::default();
        Ok(Self { setup, tokenizer, fields, most_text, listed, earlier, opened, notes })
    }

    pub fn training(&mut self) -> Result<Part, Error> {
        let part = self.part(Split::Train)?.map_err(blame(&self.setup.config, "split"))?;
        Ok(part.expect("a config has training data"))
    }

    /// The form that `training` has given the run. Held-out data takes it from here on.
    pub fn settle_form(&mut self, training: &Part) -> Result<Option<PromptForm>, Error> {
        let found = training.corpora().filter_map(Corpus::prompt_form);
        let recorded = form::recorded(self.setup, &self.fields.form, found, self.tokenizer)?;
        let template = recorded.as_ref().and_then(|form| form.prompt_template.as_ref());
        if let Some(template) = template.filter(|_| self.setup.run.data.prompt_template.is_none()) {
            self.notes.push(format!("prompts are built as the model's were, as {template:?}"));
        }
        self.fields.form = recorded.clone().unwrap_or(self.fields.form.clone());
        Ok(recorded)
    }

    /// The validation and the test part, where the run evaluates and has data for them.
    pub fn held_out(&mut self) -> Result<[Option<Part>; 2], Error> {
        let mut parts = [None, None];
        if self.setup.run.steps.eval_batches == 0 {
            return Ok(parts);
        }
        for (slot, split) in parts.iter_mut().zip([Split::Validation, Split::Test]) {
            match self.part(split)? {
                Ok(part) => *slot = part,
                Err(lack) => {
                    self.notes.push(format!("`split` {lack}, so there will be no {split} loss"));
                }
            }
        }
        Ok(parts)
    }

    /// `None` if the config asks for no such part. The inner error says that its share is empty.
    fn part(&mut self, split: Split) -> Result<Result<Option<Part>, String>, Error> {
        let Run { data, .. } = &self.setup.run;
        let documents = match &data.sets {
            _ if split == Split::Validation && !data.valid_paths.is_empty() => {
                let key = "valid_data_paths";
                let corpus = self.list(&data.valid_paths, key)?.load(split, self.tokenizer, None);
                Documents::Blend(vec![(
                    Arc::new(corpus.map_err(blame(&self.setup.config, key))?),
                    1.0,
                )])
            }
            DataSets::Split { paths, shares } => {
                let share = match self.share(paths, *shares, split) {
                    Err(refusal) if split == Split::Train => {
                        self.earlier = Some(self.as_before(paths, None, split, refusal)?);
                        self.share(paths, *shares, split)
                    }
                    share => share,
                };
                let Some((corpus, range)) = share? else { return Ok(Ok(None)) };
                if range.is_empty() {
                    let all = corpus.documents();
                    return Ok(Err(format!("leaves none of the {all} documents for {split}")));
                }
                Documents::Range(corpus, range)
            }
            DataSets::Lists { lists, alpha } => match &lists[split as usize][..] {
                [] => return Ok(Ok(None)),
                sets => Documents::Blend(self.blend(sets, *alpha, split)?),
            },
        };
        let key = match (&documents, &self.setup.run.data.sets) {
            (Documents::Blend(_), DataSets::Lists { lists, .. }) => {
                let side = if lists[split as usize][0].rejected.is_some() { "pos_" } else { "" };
                format!("{side}{}_data_paths", key_prefix(split))
            }
            (Documents::Blend(_), _) => "valid_data_paths".to_owned(),
            (Documents::Range(..), _) => "data_path".to_owned(),
        };
        Ok(Ok(Some(Part { split, documents, key })))
    }

    /// The documents of `data_path` that `split` has, if it is meant to have any.
    fn share(
        &mut self,
        paths: &[PathBuf],
        shares: [f64; 3],
        split: Split,
    ) -> Result<Option<Share>, Error> {
        if let Some(corpus) = &self.earlier {
            let range = neox_data::split(corpus.documents(), shares)[split as usize].clone();
            return Ok((shares[split as usize] > 0.0).then(|| (corpus.clone(), range)));
        }
        let inputs = self.listed.take().map_or_else(|| self.list(paths, "data_path"), Ok)?;
        let Run { data, .. } = &self.setup.run;
        let hold_out = HoldOut { shuffled: data.shuffles_split, limit: data.split_limit };
        let inputs = self.listed.insert(inputs.holding_out(hold_out).without(&data.valid_paths));
        let share =
            inputs.has(split, shares).then(|| inputs.part(split, shares, self.tokenizer, None));
        share.transpose().map_err(blame(&self.setup.config, "data_path"))
    }

    /// A migrated run goes on with files that a new run would be refused. This is the corpus that it
    /// has had all along, or else the `refusal` of its files.
    fn as_before(
        &mut self,
        paths: &[PathBuf],
        labels: Option<&Path>,
        split: Split,
        refusal: Error,
    ) -> Result<Arc<Corpus>, Error> {
        let migrating = self.setup.migrated.and(self.setup.resume.as_ref());
        let checkpoint = migrating.filter(|_| self.most_text == u64::MAX);
        let earlier =
            checkpoint.and_then(|it| it.earlier_corpus((paths, &self.fields, labels), split));
        let Some(corpus) = earlier else { return Err(refusal) };
        self.notes.push(format!(
            "warning: this run reads its {split} data as its release did; a new one would be \
             refused: {refusal}"
        ));
        Ok(Arc::new(corpus))
    }

    fn blend(
        &mut self,
        sets: &'a [DataSet],
        alpha: Option<f64>,
        split: Split,
    ) -> Result<Vec<(Arc<Corpus>, f64)>, Error> {
        let corpora = sets.iter().map(|set| self.corpus(set, split));
        let corpora: Vec<_> = corpora.collect::<Result<_, _>>()?;
        let documents: Vec<_> = corpora.iter().map(|corpus| corpus.documents()).collect();
        let weights = match alpha {
            Some(alpha) => neox_data::weights_by_documents(&documents, alpha),
            None => sets.iter().map(|set| set.weight).collect(),
        };
        Ok(corpora.into_iter().zip(weights).collect())
    }

    fn corpus(&mut self, set: &'a DataSet, split: Split) -> Result<Arc<Corpus>, Error> {
        let (path, labels) = (&set.path, set.labels.as_deref());
        if let Some((rejected, its_labels)) = &set.rejected {
            let chosen = self.load("pos_", path, labels, split)?;
            let rejected = self.load("neg_", rejected, its_labels.as_deref(), split)?;
            let key = format!("neg_{}_data_paths", key_prefix(split));
            return chosen
                .with_rejected(rejected)
                .map(Arc::new)
                .map_err(blame(&self.setup.config, &key));
        }
        // Only a folder has splits of its own.
        let origin = (&**path, labels, if path.is_dir() { split } else { Split::Train });
        if let Some(corpus) = self.opened.get(&origin) {
            return Ok(corpus.clone());
        }
        let corpus = match self.load("", path, labels, split) {
            Ok(corpus) => Arc::new(corpus),
            Err(refusal) => self.as_before(slice::from_ref(path), labels, split, refusal)?,
        };
        Ok(self.opened.entry(origin).or_insert(corpus).clone())
    }

    /// `side` begins the names of its keys.
    fn load(
        &self,
        side: &str,
        path: &Path,
        labels: Option<&Path>,
        split: Split,
    ) -> Result<Corpus, Error> {
        let [paths_key, labels_key] = ["data_paths", "label_data_paths"]
            .map(|key| format!("{side}{}_{key}", key_prefix(split)));
        let inputs = self.list(&[path.to_owned()], &paths_key)?.own_labels(labels.is_none());
        let corpus = inputs
            .load(split, self.tokenizer, None)
            .map_err(blame(&self.setup.config, &paths_key))?;
        let Some(labels) = labels else { return Ok(corpus) };
        corpus.with_labels(labels).map_err(blame(&self.setup.config, &labels_key))
    }

    fn list(&self, paths: &[PathBuf], key: &str) -> Result<Inputs, Error> {
        let origin = self.setup.config.origin(key);
        let inputs =
            Inputs::list(paths, &self.fields).map_err(|error| Error::input(&origin, error))?;
        let log_dir = self.setup.run.log_dir.as_ref();
        if let Some(file) = log_dir.and_then(|run| inputs.hidden_by_run(run)) {
            let problem = format!(
                "{} lies in the run's folder, and would be no data once that holds a run; give \
                 another --out",
                file.display()
            );
            return Err(Error::input(origin, problem));
        }
        match HumanBytes(inputs.text_bytes()) {
            bytes if bytes.0 <= self.most_text => Ok(inputs),
            bytes => Err(Error::input(origin, format!("its {bytes} are long to tokenise"))),
        }
    }
}
