//! What neox8 records beside a pair that it writes, since the format has no room for it.

use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::files::{PartialFile, with_suffix};
use crate::{Corpus, Error, Result, Tokenizer, read_text};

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
    pub(crate) fn write(prefix: &Path, labels: Option<&Path>, tokenizer: &Tokenizer) -> Result<()> {
        let corpus = Corpus::open_tokens(prefix)?;
        let tokens = corpus.fingerprint();
        let labelled = labels.map(|labels| corpus.with_labels(labels)).transpose()?;
        let labelled = labelled.as_ref().map(Corpus::fingerprint);
        let (vocabulary, entries) = (tokenizer.vocabulary_fingerprint(), tokenizer.id_limit());
        let record = Self { tokens, labelled, vocabulary, entries };
        let file = PartialFile::create(path(prefix))?;
        let text = format!("{:#}\n", serde_json::json!(record));
        file.handle()?.write_all(text.as_bytes()).map_err(Error::writing(file.target()))?;
        file.commit()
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

/// Where GPT-NeoX and `preprocess` put the labels of the tokens at `prefix`.
pub(crate) fn labels_beside(prefix: &Path) -> Option<PathBuf> {
    let name = prefix.file_name()?.to_string_lossy();
    Some(prefix.with_file_name(format!("{}_label_document", name.strip_suffix("_text_document")?)))
}

/// The error for tokens at `prefix` that lack the labels which were written with them.
pub(crate) fn lost_labels(prefix: &Path) -> Error {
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
