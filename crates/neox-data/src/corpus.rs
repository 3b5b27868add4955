//! Tokenised documents, and which of their tokens are trained on.

use std::ops::Range;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::cache::Lease;
use crate::indexed::Pair;
use crate::sample::{Stretch, check_seq_length};
use crate::{Error, PromptForm, Result, Sample};

/// Tokenised documents in a `.bin`/`.idx` pair, with their labels if they have any.
///
/// The files must not be changed in place while they are open. Replacing them is safe.
#[derive(Debug)]
pub struct Corpus {
    tokens: Pair,
    labels: Option<Pair>,
    /// If its documents are the chosen answers of preference pairs, the rejected ones.
    rejected: Option<Box<Corpus>>,
    digest: Sha256,
    cached: Option<Cached>,
    form: Option<PromptForm>,
    /// Where each document is stored, if they are not taken in the order of the files.
    order: Option<Vec<u32>>,
}

/// What a corpus in the cache was made from.
#[derive(Debug)]
pub(crate) struct Cached {
    /// The first of the user's files and folders.
    pub input: PathBuf,
    /// Of the content of all the files.
    pub digest: Sha256,
    pub _lease: Lease,
}

impl Corpus {
    /// Adds GPT-NeoX's labels, in place of any others: a pair of the same shape, which holds each
    /// token that is trained on, and a negative number in place of every other.
    pub fn with_labels(mut self, prefix: &Path) -> Result<Self> {
        let labels = Pair::open(prefix, &mut self.digest)?;
        check_shape(&labels, &self.tokens)?;
        if let Some(cached) = &mut self.cached {
            cached.digest.update(self.digest.clone().finalize());
        }
        Ok(Self { labels: Some(labels), ..self })
    }

    /// Makes each document the chosen answer of a preference, whose other is that of `rejected`.
    pub fn with_rejected(mut self, rejected: Self) -> Result<Self> {
        let (ours, theirs, chosen) =
            (self.documents(), rejected.documents(), self.name().display());
        let fault = if self.has_preferences() || rejected.has_preferences() {
            Some(format!("this or {chosen} has both answers already, and needs no other half"))
        } else if ours != theirs {
            Some(format!("it has {theirs} rejected answers, but {chosen} has {ours} chosen ones"))
        } else {
            (self.has_labels() != rejected.has_labels())
                .then(|| format!("this and {chosen} must both have labels, or neither"))
        };
        if let Some(cause) = fault {
            return Err(Error::file(rejected.name(), cause));
        }
        self.digest.update(rejected.fingerprint());
        if let Some(cached) = &mut self.cached {
            cached.digest.update(rejected.input_fingerprint());
        }
        Ok(Self { rejected: Some(Box::new(rejected)), ..self })
    }

    /// Whether each document has a [rejected answer](Self::with_rejected).
    pub fn has_preferences(&self) -> bool {
        self.rejected.is_some()
    }

    /// Itself, and then any corpus of rejected answers.
    pub fn sides(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.rejected.as_deref())
    }

    /// Opens the pair at `prefix`, and no labels.
    pub(crate) fn open_tokens(prefix: &Path) -> Result<Self> {
        let mut digest = Sha256::new();
        let tokens = Pair::open(prefix, &mut digest)?;
        Ok(Self {
            tokens,
            labels: None,
            rejected: None,
            digest,
            cached: None,
            form: None,
            order: None,
        })
    }

    /// Whether spot checks find the pair at `prefix` to be labels of these tokens.
    pub(crate) fn is_labelled_by(&self, prefix: &Path) -> Result<bool> {
        let labels = Pair::open(prefix, &mut Sha256::new())?;
        if check_shape(&labels, &self.tokens).is_err() {
            return Ok(false);
        }
        for (document, within) in labels.spot_checks() {
            let ids = self.tokens.values(document, within.clone())?;
            let mut pairs = labels.values(document, within)?.into_iter().zip(ids);
            if pairs.any(|(label, id)| label >= 0 && label != id) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(crate) fn in_cache(self, cached: Cached) -> Self {
        Self { cached: Some(cached), ..self }
    }

    pub(crate) fn in_form(self, form: Option<PromptForm>) -> Self {
        Self { form, ..self }
    }

    /// The form of its prompts, if it has any and neox8 has tokenised them.
    pub fn prompt_form(&self) -> Option<&PromptForm> {
        self.form.as_ref()
    }

    /// The same documents in another order, for a split. It is not for [`windows`](Self::windows).
    pub(crate) fn reordered(self, order: Vec<u32>) -> Self {
        let rejected = self.rejected.map(|it| Box::new(it.reordered(order.clone())));
        Self { order: Some(order), rejected, ..self }
    }

    /// Whether a split has moved its held-out documents to the end.
    pub fn is_reordered(&self) -> bool {
        self.order.is_some()
    }

    /// The place of `document` in the files.
    pub(crate) fn stored_at(&self, document: usize) -> usize {
        self.order.as_ref().map_or(document, |order| order[document] as usize)
    }

    /// Whether the token `id` is near the end of any of some documents from all over it.
    pub(crate) fn ends_any_with(&self, id: u32) -> Result<bool> {
        for (document, within) in self.tokens.spot_checks() {
            if self.tokens.values(document, within)?.contains(&id.into()) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The number of documents.
    pub fn documents(&self) -> usize {
        self.tokens.documents()
    }

    /// The number of tokens in all documents.
    pub fn tokens(&self) -> u64 {
        self.tokens.tokens()
    }

    /// The number of tokens in some of them.
    pub fn tokens_in(&self, documents: Range<usize>) -> u64 {
        documents.map(|document| self.document_len(document)).sum()
    }

    /// Whether labels choose the tokens that are trained on.
    pub fn has_labels(&self) -> bool {
        self.labels.is_some()
    }

    /// The token ids of document `index`.
    pub fn document(&self, index: usize) -> Result<Vec<u32>> {
        if index >= self.documents() {
            let cause = format!("there is no document {index} among {}", self.documents());
            return Err(Error::file(self.prefix(), cause));
        }
        let mut stretch = Stretch::default();
        self.read(index, 0..self.document_len(index), u64::MAX, &mut stretch)?;
        Ok(stretch.ids)
    }

    /// The documents joined in their order, and cut so that every token but the first is a target
    /// once: window `j` is tokens `j * seq_length` to `(j + 1) * seq_length`, inclusive. The last
    /// may be shorter. A token id from `vocab_size` up is an error.
    pub fn windows(
        &self,
        seq_length: usize,
        vocab_size: usize,
    ) -> Result<impl ExactSizeIterator<Item = Result<Sample>> + DoubleEndedIterator> {
        check_seq_length(seq_length)?;
        let starts = (0..self.tokens().saturating_sub(1) as usize).step_by(seq_length);
        Ok(starts.map(move |start| {
            let (first, skip) = self.tokens.locate(start as u64);
            let documents = first..self.documents();
            Ok(self.read_across(documents, skip, seq_length + 1, vocab_size)?.into())
        }))
    }

    /// A hex digest for noticing that the data changed; moving or copying the files keeps it.
    ///
    /// It covers each file's length, and all of a file up to 4 MiB. Of a larger file it covers
    /// 4 MiB, in evenly spread blocks, so an edit between them that keeps every length can escape.
    pub fn fingerprint(&self) -> String {
        format!("{:x}", self.digest.clone().finalize())
    }

    /// A hex digest of the content of the files that it was made from, whatever their names, the
    /// fields and the tokenizer. For a pair, that is its [`fingerprint`](Self::fingerprint).
    pub fn input_fingerprint(&self) -> String {
        let digest = self.cached.as_ref().map_or(&self.digest, |cached| &cached.digest);
        format!("{:x}", digest.clone().finalize())
    }

    /// The path of the tokens, less `.bin` and `.idx`. For tokenised text it lies in the cache.
    pub fn prefix(&self) -> &Path {
        self.tokens.prefix()
    }

    /// What its user knows it by, which is never the cache.
    pub(crate) fn name(&self) -> &Path {
        self.cached.as_ref().map_or(self.prefix(), |cached| &cached.input)
    }

    /// Tokens in `document`.
    pub(crate) fn document_len(&self, document: usize) -> u64 {
        self.tokens.len_of(self.stored_at(document))
    }

    /// Tokens in `document`, or in its rejected answer if that has more.
    pub(crate) fn longest_side(&self, document: usize) -> u64 {
        self.sides().map(|side| side.document_len(document)).fold(0, u64::max)
    }

    /// Whether any of the first `len` tokens of `document` is trained on.
    pub(crate) fn counts_any(&self, document: usize, len: u64) -> Result<bool> {
        let within = 0..len.min(self.document_len(document));
        Ok(match &self.labels {
            Some(labels) => {
                labels.values(self.stored_at(document), within)?.iter().any(|&label| label >= 0)
            }
            None => !within.is_empty(),
        })
    }

    /// Up to `len` tokens of `documents` joined, after the first `skip`.
    pub(crate) fn read_across(
        &self,
        documents: impl IntoIterator<Item = usize>,
        mut skip: u64,
        len: usize,
        vocab_size: usize,
    ) -> Result<Stretch> {
        let mut stretch = Stretch::default();
        for document in documents {
            let (length, missing) = (self.document_len(document), len - stretch.ids.len());
            if missing == 0 {
                break;
            }
            if skip < length {
                let within = skip..length.min(skip + missing as u64);
                self.read(document, within, vocab_size as u64, &mut stretch)?;
            }
            skip = skip.saturating_sub(length);
        }
        Ok(stretch)
    }

    fn read(
        &self,
        document: usize,
        within: Range<u64>,
        vocab_size: u64,
        stretch: &mut Stretch,
    ) -> Result<()> {
        let (document, start) = (self.stored_at(document), stretch.ids.len());
        for id in self.tokens.values(document, within.clone())? {
            let fault = match u32::try_from(id) {
                Ok(id) if u64::from(id) < vocab_size => {
                    stretch.ids.push(id);
                    continue;
                }
                Ok(_) => format!(
                    "but the vocabulary has {vocab_size} entries; \
                     use the tokenizer that made this file"
                ),
                Err(_) => "which no tokenizer gives; these are labels, or damaged".to_owned(),
            };
            return Err(self.tokens.fault(document, format!("token id {id}, {fault}")));
        }

        let Some(labels) = &self.labels else {
            stretch.counted.resize(stretch.ids.len(), true);
            return Ok(());
        };
        for (label, &id) in labels.values(document, within)?.into_iter().zip(&stretch.ids[start..])
        {
            if label >= 0 && label != i64::from(id) {
                let fault = format!(
                    "the label {label} for token {id}; a label is its own token, unshifted, or -100"
                );
                return Err(labels.fault(document, fault));
            }
            stretch.counted.push(label >= 0);
        }
        Ok(())
    }
}

fn check_shape(labels: &Pair, tokens: &Pair) -> Result<()> {
    let differs = |&document: &usize| labels.len_of(document) != tokens.len_of(document);
    let (what, found, expected) = if labels.documents() != tokens.documents() {
        ("documents".to_owned(), labels.documents() as u64, tokens.documents() as u64)
    } else if let Some(at) = (0..tokens.documents()).find(differs) {
        (format!("tokens in document {at}"), labels.len_of(at), tokens.len_of(at))
    } else {
        return Ok(());
    };
    let cause = format!(
        "these labels have {found} {what}, but {} has {expected}",
        tokens.prefix().display()
    );
    Err(Error::file(labels.prefix(), cause))
}
