//! What neox8 records beside a pair that it writes, since the format has no room for it.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::files::{with_suffix, write_whole};
use crate::indexed::Pair;
use crate::{Corpus, Error, PromptForm, Result, Tokenizer, read_text};

/// The file `<prefix>.neox8.json`. Its texts are fingerprints.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Provenance {
    /// Of the pair that it speaks for. Another tool may replace that, and leave this file.
    tokens: String,
    /// Of the pair and its labels, if it was written with any.
    pub labelled: Option<String>,
    /// Of what the ids stand for.
    vocabulary: String,
    /// How many those were. A tokenizer that has gained more since still reads the pair.
    entries: usize,
    /// The form of its prompts, if it has any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub form: Option<PromptForm>,
}

impl Provenance {
    /// The record of `tokens`, which were opened without labels, if neox8 wrote them.
    pub(crate) fn of(tokens: &Corpus) -> Result<Option<Self>> {
        let record = path(tokens.prefix()).exists().then(|| Self::read(tokens.prefix()));
        Ok(record.transpose()?.filter(|record| record.tokens == tokens.fingerprint()))
    }

    pub(crate) fn read(prefix: &Path) -> Result<Self> {
        let path = path(prefix);
        serde_json::from_str(&read_text(&path)?).map_err(|error| {
            Error::file(&path, format!("this record is damaged ({error}); delete it"))
        })
    }

    /// Records that `tokenizer` made the pair at `prefix`, with these `labels` or none.
    pub(crate) fn write(
        prefix: &Path,
        labels: Option<&Path>,
        tokenizer: &Tokenizer,
        form: Option<PromptForm>,
    ) -> Result<()> {
        let corpus = Corpus::open_tokens(prefix)?;
        let tokens = corpus.fingerprint();
        let labelled = labels.map(|labels| corpus.with_labels(labels)).transpose()?;
        let labelled = labelled.as_ref().map(Corpus::fingerprint);
        let (vocabulary, entries) = (tokenizer.vocabulary_fingerprint(), tokenizer.id_limit());
        let record = Self { tokens, labelled, vocabulary, entries, form };
        write_whole(path(prefix), &format!("{:#}\n", serde_json::json!(record)))
    }

    /// Refuses a tokenizer to which the ids at `prefix` would mean other text.
    pub(crate) fn check(&self, prefix: &Path, tokenizer: &Tokenizer) -> Result<()> {
        if self.vocabulary == tokenizer.fingerprint_of_first(self.entries) {
            return Ok(());
        }
        let cause = "this pair was made with another tokenizer, so its ids stand for other text; \
                     use the tokenizer that made it, or preprocess the text again with this one";
        Err(Error::file(prefix, cause))
    }
}

impl Corpus {
    /// Opens `<prefix>.bin` and `<prefix>.idx`, with any labels that were written with them, and
    /// checks the whole index against the data's length. Either file's name may be the prefix.
    pub fn open(prefix: &Path) -> Result<Self> {
        Self::open_tokens(prefix)?.with_own_labels()
    }

    /// Adds the labels that lie beside the tokens, unless they are left from other input.
    pub(crate) fn with_own_labels(self) -> Result<Self> {
        let recorded = Provenance::of(&self)?.map(|provenance| provenance.labelled);
        match (recorded, labels_beside(self.prefix())) {
            (Some(Some(fingerprint)), prefix) => {
                let lost = lost_labels(self.prefix());
                let labelled = prefix.and_then(|prefix| self.with_labels(&prefix).ok());
                labelled.filter(|it| it.fingerprint() == fingerprint).ok_or(lost)
            }
            // GPT-NeoX leaves no record, so the labels must show that they belong.
            (None, Some(prefix)) if Pair::is_at(&prefix) && self.is_labelled_by(&prefix)? => {
                self.with_labels(&prefix)
            }
            _ => Ok(self),
        }
    }
}

/// Where GPT-NeoX and `preprocess` put the labels of the tokens at `prefix`.
pub(crate) fn labels_beside(prefix: &Path) -> Option<PathBuf> {
    let name = prefix.file_name()?.to_string_lossy();
    Some(prefix.with_file_name(format!("{}_label_document", name.strip_suffix("_text_document")?)))
}

/// The error for tokens at `prefix` that lack the labels which were written with them.
fn lost_labels(prefix: &Path) -> Error {
    let labels = labels_beside(prefix).unwrap_or("a `_label_document` pair".into());
    let cause = format!(
        "its labels, {}, are missing, damaged or from other input, so its prompts would count; \
         restore them, or preprocess the text again",
        labels.display()
    );
    Error::file(prefix, cause)
}

fn path(prefix: &Path) -> PathBuf {
    with_suffix(prefix, ".neox8.json")
}
