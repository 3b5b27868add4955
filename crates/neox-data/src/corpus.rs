//! Tokenised documents, and which of their tokens are trained on.

use std::ops::Range;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::files::with_suffix;
use crate::indexed::Pair;
use crate::sample::{Stretch, check_seq_length};
use crate::{Error, Fields, Result, Sample, Tokenizer, cache};

/// Tokenised documents in a `.bin`/`.idx` pair, with their labels if they have any.
///
/// The files must not be changed in place while they are open. Replacing them is safe.
#[derive(Debug)]
pub struct Corpus {
    tokens: Pair,
    labels: Option<Pair>,
    digest: Sha256,
    /// The first of the files and folders that it was tokenised from.
    input: Option<PathBuf>,
    /// Of the content of those files.
    input_digest: Option<Sha256>,
}

impl Corpus {
    /// Opens `<prefix>.bin` and `<prefix>.idx`, and checks the whole index against the data's
    /// length. The name of either file may stand for the prefix.
    pub fn open(prefix: &Path) -> Result<Self> {
        let mut digest = Sha256::new();
        let tokens = Pair::open(prefix, &mut digest)?;
        Ok(Self { tokens, labels: None, digest, input: None, input_digest: None })
    }

    /// Adds GPT-NeoX's labels: a pair of the same shape, which holds each token that is trained
    /// on, and a negative number in place of every other.
    pub fn with_labels(self, prefix: &Path) -> Result<Self> {
        let Self { tokens, mut digest, input, input_digest, .. } = self;
        let labels = Pair::open(prefix, &mut digest)?;
        let differs = |&document: &usize| labels.len_of(document) != tokens.len_of(document);
        let (what, found, expected) = if labels.documents() != tokens.documents() {
            ("documents".to_owned(), labels.documents() as u64, tokens.documents() as u64)
        } else if let Some(at) = (0..tokens.documents()).find(differs) {
            (format!("tokens in document {at}"), labels.len_of(at), tokens.len_of(at))
        } else {
            return Ok(Self { tokens, labels: Some(labels), digest, input, input_digest });
        };
        let cause = format!(
            "these labels have {found} {what}, but {} has {expected}",
            tokens.prefix().display()
        );
        Err(Error::file(labels.prefix(), cause))
    }

    /// Opens one prefix as [`open`](Self::open) does, or else tokenises files and folders as
    /// [`Preprocess`](crate::Preprocess) does, with an end-of-document token after each document.
    /// Prompts and completions come with their labels.
    ///
    /// The tokens are kept under `cache_dir`, by the files' content, the fields and the tokenizer,
    /// so that the work is done once. `None` stands for [`cache_folder`](crate::cache_folder).
    pub fn load(
        paths: &[PathBuf],
        fields: &Fields,
        tokenizer: &Tokenizer,
        cache_dir: Option<&Path>,
    ) -> Result<Self> {
        for path in paths {
            if Pair::is_meant_by(path) {
                if paths.len() == 1 {
                    return Self::open(path);
                }
                let cause = "a .bin/.idx pair cannot be joined to other data; \
                             blend it with `train_data_paths`";
                return Err(Error::file(path, cause));
            }
            if !path.try_exists().map_err(Error::reading(path))? {
                return Err(nothing_at(path));
            }
        }
        let (corpus, contents) = cache::tokenized(paths, fields, tokenizer, cache_dir)?;
        let input_digest = Some(Sha256::new_with_prefix(contents.concat()));
        Ok(Self { input: paths.first().cloned(), input_digest, ..corpus })
    }

    /// The number of documents.
    pub fn documents(&self) -> usize {
        self.tokens.documents()
    }

    /// The number of tokens in all documents.
    pub fn tokens(&self) -> u64 {
        self.tokens.tokens()
    }

    /// Whether labels choose the tokens that are trained on.
    pub fn has_labels(&self) -> bool {
        self.labels.is_some()
    }

    /// The prefix of labels that lie beside the tokens, as `preprocess` names them, if it has none.
    pub fn unused_labels(&self) -> Option<PathBuf> {
        labels_beside(self.prefix()).filter(|_| !self.has_labels())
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
        format!("{:x}", self.input_digest.as_ref().unwrap_or(&self.digest).clone().finalize())
    }

    /// The path of the tokens, less `.bin` and `.idx`. For tokenised text it lies in the cache.
    pub fn prefix(&self) -> &Path {
        self.tokens.prefix()
    }

    /// What its user knows it by, which is never the cache.
    pub(crate) fn name(&self) -> &Path {
        self.input.as_deref().unwrap_or(self.prefix())
    }

    /// Tokens in `document`.
    pub(crate) fn document_len(&self, document: usize) -> u64 {
        self.tokens.len_of(document)
    }

    /// Whether any of the first `len` tokens of `document` is trained on.
    pub(crate) fn counts_any(&self, document: usize, len: u64) -> Result<bool> {
        let within = 0..len.min(self.document_len(document));
        Ok(match &self.labels {
            Some(labels) => labels.values(document, within)?.iter().any(|&label| label >= 0),
            None => !within.is_empty(),
        })
    }

    /// Up to `len` tokens of `documents` joined, after the first `skip`.
    pub(crate) fn read_across(
        &self,
        documents: impl Iterator<Item = usize>,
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
        let start = stretch.ids.len();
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

/// The prefix of the labels that `preprocess` puts beside the tokens at `prefix`, if they exist.
pub(crate) fn labels_beside(prefix: &Path) -> Option<PathBuf> {
    let stem = prefix.to_str()?.strip_suffix("_text_document")?;
    let labels = PathBuf::from(format!("{stem}_label_document"));
    with_suffix(&labels, ".idx").exists().then_some(labels)
}

fn nothing_at(path: &Path) -> Error {
    let mut cause = "there is no such file, and no .bin/.idx pair with this prefix".to_owned();
    // People pass what they gave `preprocess`, which added to it.
    let preprocessed = with_suffix(path, "_text_document");
    if with_suffix(&preprocessed, ".idx").exists() {
        cause += &format!("; did you mean {}?", preprocessed.display());
    }
    Error::file(path, cause)
}
