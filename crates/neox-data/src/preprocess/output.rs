//! The pairs that a job writes, and their counts so far.

use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::indexed::{IGNORED_LABEL, Pair, PairWriter};
use crate::provenance::{Provenance, labels_beside};
use crate::sample::Stretch;
use crate::{Corpus, Error, PromptForm, Result, Style, Tokenizer};

/// What [`Preprocess::run`](crate::Preprocess::run) wrote.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Written {
    /// What [`Corpus::open`] and `data_path` take.
    pub prefix: PathBuf,
    /// The prefix of the labels, if any document is a prompt and a completion.
    pub labels: Option<PathBuf>,
    /// Documents in the pair.
    pub documents: u64,
    /// Tokens in the pair, end-of-document tokens included.
    pub tokens: u64,
    /// Documents left out because their text or completion was empty, null or missing.
    pub skipped: u64,
    /// The pairs of the splits that folders hold out, each with the split's name in its prefix.
    pub held_out: Vec<Written>,
}

/// One document. It is left out if it has no tokens.
#[derive(Default)]
pub(super) struct Encoded {
    pub tokens: Stretch,
    /// Absent for a text.
    pub style: Option<Style>,
    pub is_conversation: bool,
}

pub(super) struct Output {
    tokens: Target,
    /// From the first prompt on, so that a corpus without any never pays for them.
    labels: Option<Target>,
    overwrite: bool,
    pub written: Written,
    /// What the records so far were, and the styles that they came out in.
    pub has_conversations: bool,
    pub has_pairs: bool,
    pub styles: Vec<Style>,
}

impl Output {
    pub(super) fn create(prefix: PathBuf, tokenizer: &Tokenizer, overwrite: bool) -> Result<Self> {
        let writer = PairWriter::for_tokens(&prefix, tokenizer.vocab_size())?;
        let tokens = Target::new(writer, &prefix, overwrite)?;
        let written = Written { prefix, ..Written::default() };
        let (labels, has_conversations, has_pairs, styles) = Default::default();
        Ok(Self { tokens, labels, overwrite, written, has_conversations, has_pairs, styles })
    }

    pub(super) fn extend(&mut self, batch: &[Encoded]) -> Result<()> {
        for Encoded { tokens: Stretch { ids, counted }, style, is_conversation } in batch {
            self.has_conversations |= is_conversation;
            if ids.is_empty() {
                self.written.skipped += 1;
                continue;
            }
            self.has_pairs |= style.is_some() && !is_conversation;
            self.styles.extend(style.filter(|style| !self.styles.contains(style)));
            if style.is_some() && self.labels.is_none() {
                self.start_labels()?;
            }
            self.written.documents += 1;
            self.written.tokens += ids.len() as u64;
            self.tokens.push(ids.iter().map(|&id| id.into()))?;
            if let Some(labels) = &mut self.labels {
                let label = |(&id, &counted): (&u32, &bool)| {
                    if counted { id.into() } else { IGNORED_LABEL }
                };
                labels.push(ids.iter().zip(counted).map(label))?;
            }
        }
        Ok(())
    }

    /// The documents so far count whole.
    fn start_labels(&mut self) -> Result<()> {
        let prefix = labels_beside(&self.written.prefix).ok_or_else(|| {
            let cause = "conversations have labels, which go only beside a pair named `_text_document`; \
                         rename their field to \"messages\", and leave out --fields";
            Error::file(&self.written.prefix, cause)
        })?;
        let mut labels = Target::new(PairWriter::for_labels(&prefix)?, &prefix, self.overwrite)?;
        self.tokens.writer.replay(|ids| labels.push(ids.iter().copied()))?;
        (self.labels, self.written.labels) = (Some(labels), Some(prefix));
        Ok(())
    }

    pub(super) fn commit(self, tokenizer: &Tokenizer, form: Option<PromptForm>) -> Result<Written> {
        let Self { tokens, labels, written, .. } = self;
        if tokens.earlier.is_some()
            && let Some(earlier) = Provenance::of(&Corpus::open_tokens(&written.prefix)?)?
            && earlier.labelled.is_some() != labels.is_some()
        {
            return Err(in_the_way(&written.prefix));
        }
        // Labels first, so that tokens are never there without them.
        let pairs = labels.into_iter().chain([tokens]).map(Target::finish);
        PairWriter::commit(pairs.collect::<Result<_>>()?)?;
        Provenance::write(&written.prefix, written.labels.as_deref(), tokenizer, form)?;
        Ok(written)
    }
}

/// A pair in the making.
struct Target {
    writer: PairWriter,
    /// The pair that has its name now, if only the same documents may replace it. Comparing them
    /// as they come needs no record of its input, and refuses other input at once.
    earlier: Option<Pair>,
    documents: usize,
}

impl Target {
    fn new(writer: PairWriter, prefix: &Path, overwrite: bool) -> Result<Self> {
        let open = || Pair::open(prefix, &mut Sha256::new()).map_err(|_| in_the_way(prefix));
        let earlier = (!overwrite && Pair::is_at(prefix)).then(open).transpose()?;
        Ok(Self { writer, earlier, documents: 0 })
    }

    fn push(&mut self, document: impl ExactSizeIterator<Item = i64> + Clone) -> Result<()> {
        let len = document.len() as u64;
        if let Some(earlier) = &self.earlier
            && (self.documents == earlier.documents()
                || earlier.len_of(self.documents) != len
                || !document.clone().eq(earlier.values(self.documents, 0..len)?))
        {
            return Err(in_the_way(earlier.prefix()));
        }
        self.documents += 1;
        self.writer.push(document)
    }

    fn finish(self) -> Result<PairWriter> {
        match self.earlier.filter(|earlier| earlier.documents() != self.documents) {
            Some(earlier) => Err(in_the_way(earlier.prefix())),
            None => Ok(self.writer),
        }
    }
}

fn in_the_way(prefix: &Path) -> Error {
    let cause = "this pair was made from other input, or with other settings; \
                 choose another --output-prefix, or give --overwrite to replace it";
    Error::file(prefix, cause)
}
