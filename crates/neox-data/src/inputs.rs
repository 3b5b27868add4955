//! From the paths that a user gives as data to the corpus of each split.

use std::cell::OnceCell;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use indicatif::ProgressBar;

use crate::files::with_suffix;
use crate::indexed::Pair;
use crate::progress::note;
use crate::provenance::Provenance;
use crate::text::{self, Listing, Record, Source, is_pipe};
use crate::{
    Corpus, Error, Fields, HoldOut, PromptForm, Prompter, Question, Result, Side, Split, Style,
    Tokenizer, cache,
};

/// A `.bin`/`.idx` pair, or files and folders of text.
///
/// The files of a folder may be named for splits, as in `train.jsonl` and `test/`. No split is then
/// read as another. A file that is named directly is always read. A [pipe](is_pipe) is read once
/// by a process, and stands for the same bytes from then on.
#[derive(Debug)]
pub struct Inputs {
    kind: Kind,
    own_labels: bool,
    hold_out: HoldOut,
    /// The corpus that shares divide.
    divided: OnceCell<Arc<Corpus>>,
}

#[derive(Debug)]
enum Kind {
    /// With the form that its prompts should have.
    Pair(PathBuf, PromptForm),
    Text(Listing),
}

impl Inputs {
    /// Finds the files. A line on stderr names those of a folder that are no data.
    pub fn list(paths: &[PathBuf], fields: &Fields) -> Result<Self> {
        let kind = match paths {
            [prefix] if Pair::is_meant_by(prefix) => {
                Kind::Pair(prefix.clone(), fields.form.clone())
            }
            _ => {
                paths.iter().try_for_each(|path| check_text(path))?;
                Kind::Text(Listing::new(paths, fields)?)
            }
        };
        Ok(Self { kind, own_labels: true, hold_out: HoldOut::default(), divided: OnceCell::new() })
    }

    /// The size of the files that would be tokenised.
    pub fn text_bytes(&self) -> u64 {
        match &self.kind {
            Kind::Pair(..) => 0,
            Kind::Text(listing) => listing.bytes(),
        }
    }

    /// A file that would no longer be read if `folder` held a run, since inner runs are no data.
    pub fn hidden_by_run(&self, folder: &Path) -> Option<&Path> {
        let Kind::Text(listing) = &self.kind else { return None };
        listing.file_within(&folder.canonicalize().ok()?)
    }

    /// Whether a pair comes with the labels that were written with it, as it does unless others
    /// are to take their place.
    pub fn own_labels(self, own_labels: bool) -> Self {
        Self { own_labels, ..self }
    }

    /// Without the files that their folders have among `others`, or in folders among those.
    pub fn without(mut self, others: &[PathBuf]) -> Self {
        if let Kind::Text(listing) = &mut self.kind {
            listing.leave_out(others);
        }
        self
    }

    /// How shares divide them. All calls of [`part`](Self::part) must then give the same shares.
    pub fn holding_out(self, hold_out: HoldOut) -> Self {
        Self { hold_out, ..self }
    }

    /// All that the inputs have to serve as `split`. Training never gets a held-out split. For
    /// one of those, a folder that lacks it gives the other, or else all its files.
    ///
    /// Text is tokenised as by [`Preprocess`](crate::Preprocess), with an end-of-document token
    /// after each document. The tokens are kept under `cache_dir`, by the files' content, the
    /// fields and the tokenizer. `None` stands for [`cache_folder`](crate::cache_folder). Preference
    /// records give a corpus with [both sides](Corpus::sides).
    pub fn load(
        &self,
        split: Split,
        tokenizer: &Tokenizer,
        cache_dir: Option<&Path>,
    ) -> Result<Corpus> {
        let listing = match &self.kind {
            Kind::Pair(prefix, form) => return self.open_pair(prefix, form, tokenizer),
            Kind::Text(listing) => listing,
        };
        let sources = |listing: &Listing| match split {
            Split::Train => listing.sources(split),
            _ => listing.held_out(split),
        };
        tokenized(listing, sources, tokenizer, cache_dir)
    }

    /// Whether the records are preferences, with a chosen and a rejected answer.
    pub fn has_preferences(&self) -> bool {
        matches!(&self.kind, Kind::Text(listing) if listing.has_preferences())
    }

    /// What the `most` first records of the test split ask, in the form of the inputs' fields. Blank
    /// ones are left out. Unless answers are optional, so are those without one, and a conversation
    /// asks for its last. `None` if the inputs have no records, being plain text or a `.bin`/`.idx` pair.
    pub fn questions(&self, tokenizer: &Tokenizer, most: usize) -> Result<Option<Vec<Question>>> {
        let Kind::Text(listing) = &self.kind else { return Ok(None) };
        let sources = listing.held_out(Split::Test)?;
        if sources.iter().all(|source| source.first_names.is_empty()) {
            return Ok(None);
        }
        let (prompter, progress) =
            (Prompter::new(tokenizer, &listing.fields().form), ProgressBar::hidden());
        let ask = |record: Result<Record>| {
            let record = record?;
            let example = record.example()?;
            let example = match listing.fields().answers_are_optional {
                true => Some(example).filter(|example| !example.is_blank()),
                false => example.answered(),
            };
            let question = example.map(|example| prompter.question(example));
            question.transpose().map_err(|error| record.error(error))
        };
        let records = text::records(&sources, &progress)?;
        records
            .filter_map(|record| ask(record).transpose())
            .take(most)
            .collect::<Result<_>>()
            .map(Some)
    }

    /// Whether [`part`](Self::part) is meant to give `split` any documents.
    pub fn has(&self, split: Split, shares: [f64; 3]) -> bool {
        self.naming(split).is_some() || self.shares_left(shares)[split as usize] > 0.0
    }

    /// The documents of `split`, when these inputs are all of a run's data: the files that are
    /// named for it, or else its share by [`split`](crate::split). The range may be empty.
    pub fn part(
        &self,
        split: Split,
        shares: [f64; 3],
        tokenizer: &Tokenizer,
        cache_dir: Option<&Path>,
    ) -> Result<(Arc<Corpus>, Range<usize>)> {
        if let Some(listing) = self.naming(split) {
            let corpus = tokenized(listing, |it| it.sources(split), tokenizer, cache_dir)?;
            let all = 0..corpus.documents();
            return Ok((Arc::new(corpus), all));
        }
        let corpus = match self.divided.get() {
            Some(corpus) => corpus,
            None => {
                let mut corpus = self.load(Split::Train, tokenizer, cache_dir)?;
                if let Some(order) =
                    self.hold_out.order(corpus.documents(), self.shares_left(shares))
                {
                    corpus = corpus.reordered(order);
                }
                self.divided.get_or_init(|| Arc::new(corpus))
            }
        };
        let ranges = self.hold_out.ranges(corpus.documents(), self.shares_left(shares));
        Ok((corpus.clone(), ranges[split as usize].clone()))
    }

    /// The files, if any is named for `split` and that is held out.
    fn naming(&self, split: Split) -> Option<&Listing> {
        match &self.kind {
            Kind::Text(listing) if split != Split::Train && listing.has(split) => Some(listing),
            _ => None,
        }
    }

    /// Named splits replace shares, but that validation keeps its own if only test is named.
    fn shares_left(&self, shares @ [train, validation, _]: [f64; 3]) -> [f64; 3] {
        match (self.naming(Split::Validation), self.naming(Split::Test)) {
            (None, None) => shares,
            (None, Some(_)) => [train, validation, 0.0],
            (Some(_), _) => [1.0, 0.0, 0.0],
        }
    }

    fn open_pair(&self, prefix: &Path, form: &PromptForm, tokenizer: &Tokenizer) -> Result<Corpus> {
        let mut corpus = Corpus::open_tokens(prefix)?;
        if let Some(provenance) = Provenance::of(&corpus)? {
            provenance.check(corpus.prefix(), tokenizer)?;
            if provenance.form.as_ref().is_some_and(|found| !form.suits(found)) {
                let cause = "this pair has its prompts in another form than the model's; preprocess \
                             the records again with the model's --chat-template and \
                             --prompt-template, or give those of the pair here";
                return Err(Error::file(prefix, cause));
            }
            corpus = corpus.in_form(provenance.form);
        }
        // A chat template ends its turns itself.
        let has_turns = corpus.prompt_form().is_some_and(|form| form.style == Some(Style::Chat));
        if corpus.documents() > 0 && !has_turns && !corpus.ends_any_with(tokenizer.eod())? {
            note(format_args!(
                "{}: its documents have no end-of-document token (id {}), so a model does not \
                 learn where a text ends; `preprocess --append-eod` adds it",
                corpus.prefix().display(),
                tokenizer.eod()
            ));
        }
        if self.own_labels { corpus.with_own_labels() } else { Ok(corpus) }
    }
}

impl Corpus {
    /// The training data of a pair, or of files and folders: see [`Inputs::load`].
    pub fn load(
        paths: &[PathBuf],
        fields: &Fields,
        tokenizer: &Tokenizer,
        cache_dir: Option<&Path>,
    ) -> Result<Self> {
        Inputs::list(paths, fields)?.load(Split::Train, tokenizer, cache_dir)
    }
}

/// Preferences are read once for each side, unless the fields ask for one.
fn tokenized(
    listing: &Listing,
    sources: impl Fn(&Listing) -> Result<Vec<Source>>,
    tokenizer: &Tokenizer,
    cache_dir: Option<&Path>,
) -> Result<Corpus> {
    let read =
        |listing: &Listing| cache::tokenized(listing, &sources(listing)?, tokenizer, cache_dir);
    if listing.fields().side.is_some() || !listing.has_preferences() {
        return read(listing);
    }
    let side =
        |side| read(&listing.with_fields(Fields { side: Some(side), ..listing.fields().clone() }));
    side(Side::Chosen)?.with_rejected(side(Side::Rejected)?)
}

/// Refuses a pair among other inputs, and a path with nothing there.
fn check_text(path: &Path) -> Result<()> {
    if Pair::is_meant_by(path) {
        let cause =
            "a .bin/.idx pair cannot be joined to other data; blend it with `train_data_paths`";
        return Err(Error::file(path, cause));
    }
    if is_pipe(path) || path.try_exists().map_err(Error::reading(path))? {
        return Ok(());
    }
    let mut cause = "there is no such file, and no .bin/.idx pair with this prefix".to_owned();
    // People pass what they gave `preprocess`, which added to it.
    let preprocessed = with_suffix(path, "_text_document");
    if Pair::is_at(&preprocessed) {
        cause += &format!("; did you mean {}?", preprocessed.display());
    }
    Err(Error::file(path, cause))
}
