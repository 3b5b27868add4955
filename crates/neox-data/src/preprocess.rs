//! Tokenising text files into `.bin`/`.idx` pairs.

use std::num::NonZeroUsize;
use std::path::{PathBuf, is_separator};
use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;

use crate::corpus::labels_beside;
use crate::files::{names, with_suffix};
use crate::indexed::{IGNORED_LABEL, PairWriter};
use crate::progress::byte_bar;
use crate::sample::Stretch;
use crate::text::{self, Record, Source};
use crate::tokenizer::Encoder;
use crate::{Error, Fields, Result, Tokenizer};

/// Text in a batch for each worker: enough that the wait for a batch's last document is small.
const BATCH_BYTES_PER_WORKER: usize = 2 << 20;

/// A job that turns text into `<output_prefix>_text_document.bin` and `.idx`. A field that is
/// named alone takes the place of `text`. Prompts and completions also give GPT-NeoX's labels, as
/// `<output_prefix>_label_document`.
///
/// JSON Lines gives a document a line, and Parquet or a JSON array one a row. Plain text is cut, between
/// paragraphs where it can be, into pieces of at most a thousandth of all the text, but no limit
/// under 512 bytes or over 64 KiB, so that a split by documents works.
#[derive(Clone, Debug, Default)]
pub struct Preprocess {
    /// Files and folders, whose documents are written in this order. Text and JSON Lines may be
    /// compressed with gzip or Zstandard.
    pub inputs: Vec<PathBuf>,
    /// The start of the outputs' names. Its folder is created.
    pub output_prefix: PathBuf,
    /// What to take from each record.
    pub fields: Fields,
    /// Whether each document ends with the tokenizer's end-of-document token.
    pub append_eod: bool,
    /// The most threads to use; `None` is one for each core. The output does not depend on it.
    pub workers: Option<usize>,
}

/// What [`Preprocess::run`] wrote.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Written {
    /// What [`Corpus::open`](crate::Corpus::open) and `data_path` take.
    pub prefix: PathBuf,
    /// The prefix of the labels, if any input has prompts and completions.
    pub labels: Option<PathBuf>,
    /// Documents in the pair.
    pub documents: u64,
    /// Tokens in the pair, end-of-document tokens included.
    pub tokens: u64,
    /// Documents left out because their text or completion was empty, null or missing.
    pub skipped: u64,
}

impl Written {
    /// The prefix of labels that an earlier job left beside these tokens, which have none.
    pub fn earlier_labels(&self) -> Option<PathBuf> {
        labels_beside(&self.prefix).filter(|_| self.labels.is_none())
    }
}

impl Preprocess {
    /// Writes the files, with a progress bar if stderr is a terminal.
    ///
    /// Memory does not grow with the input. The outputs take their names, replacing any earlier
    /// ones, only once all the input has been tokenised.
    pub fn run(&self, tokenizer: &Tokenizer) -> Result<Written> {
        let key = match &self.fields {
            Fields::Text(name) => name,
            Fields::Usual | Fields::Prompted { .. } => "text",
        };
        if key.contains(is_separator) {
            return Err(Error::Invalid(format!("the field {key:?} cannot be part of a file name")));
        }
        self.write(&Source::list(&self.inputs, &self.fields)?, key, tokenizer)
    }

    /// Tokenises `sources`, which are the files of the inputs, into the pair named by `key`.
    pub(crate) fn write(
        &self,
        sources: &[Source],
        key: &str,
        tokenizer: &Tokenizer,
    ) -> Result<Written> {
        let pool = self.thread_pool()?;
        let prefix = |key| with_suffix(&self.output_prefix, &format!("_{key}_document"));
        let labels = sources.iter().any(Source::is_prompted).then(|| prefix("label"));
        let mut output = Output::create(prefix(key), labels, tokenizer)?;
        pool.install(|| self.tokenize(sources, tokenizer, &mut output))?;

        if output.written.documents == 0 {
            let field = sources.iter().find_map(|source| source.fields.last());
            let cause = match (field, output.written.skipped) {
                (Some(field), all @ 1..) => format!("{field:?} is empty in all {all} documents"),
                _ => "there is no text".to_owned(),
            };
            return Err(Error::Invalid(format!("{}: {cause}", names(&self.inputs))));
        }
        output.commit()
    }

    fn thread_pool(&self) -> Result<rayon::ThreadPool> {
        if self.workers == Some(0) {
            return Err(Error::Invalid("the number of workers must be at least 1".to_owned()));
        }
        let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let threads = self.workers.map_or(cores, |workers| workers.min(cores));
        rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .build()
            .map_err(|error| Error::Invalid(format!("cannot start {threads} workers: {error}")))
    }

    /// While one batch is encoded, the one before it is written and the one after it is read.
    fn tokenize(
        &self,
        sources: &[Source],
        tokenizer: &Tokenizer,
        output: &mut Output,
    ) -> Result<()> {
        let encoders: Vec<_> = (0..rayon::current_num_threads())
            .map(|_| Mutex::new(Encoder::new(tokenizer)))
            .collect();
        let encode = |record: &Record| {
            let own = &encoders[rayon::current_thread_index().unwrap_or(0)];
            let mut encoder = own.lock().unwrap_or_else(PoisonError::into_inner);
            let example = record.example()?;
            if example.is_empty() {
                return Ok(Stretch::default());
            }
            encoder.encode_example(&example, self.append_eod).map_err(|error| record.error(error))
        };

        let total = sources.iter().map(|source| source.bytes).sum();
        let progress = byte_bar("tokenising".to_owned(), Some(total));
        let mut records = text::records(sources, &progress)?;
        let mut batch = next_batch(&mut records)?;
        let mut unwritten = Vec::new();
        while !batch.is_empty() {
            let (next, encoded) = rayon::join(
                || output.extend(&unwritten).and_then(|()| next_batch(&mut records)),
                || batch.par_iter().map(encode).collect::<Vec<_>>(),
            );
            // Collected in two steps so that the error is the first in the file, on any thread.
            unwritten = encoded.into_iter().collect::<Result<_>>()?;
            batch = next?;
        }
        output.extend(&unwritten)
    }
}

/// The pairs, and their counts so far.
struct Output {
    tokens: PairWriter,
    labels: Option<PairWriter>,
    written: Written,
}

impl Output {
    fn create(prefix: PathBuf, labels: Option<PathBuf>, tokenizer: &Tokenizer) -> Result<Self> {
        Ok(Self {
            tokens: PairWriter::for_tokens(&prefix, tokenizer.vocab_size())?,
            labels: labels.as_deref().map(PairWriter::for_labels).transpose()?,
            written: Written { prefix, labels, ..Written::default() },
        })
    }

    fn extend(&mut self, batch: &[Stretch]) -> Result<()> {
        for Stretch { ids, counted } in batch {
            if ids.is_empty() {
                self.written.skipped += 1;
                continue;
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

    fn commit(self) -> Result<Written> {
        // Labels first, so that tokens are never there without them.
        PairWriter::commit(self.labels.into_iter().chain([self.tokens]).collect())?;
        Ok(self.written)
    }
}

fn next_batch<'a>(
    records: &mut impl Iterator<Item = Result<Record<'a>>>,
) -> Result<Vec<Record<'a>>> {
    let mut room = BATCH_BYTES_PER_WORKER * rayon::current_num_threads();
    let mut batch = Vec::new();
    while room > 0
        && let Some(record) = records.next().transpose()?
    {
        room = room.saturating_sub(record.size());
        batch.push(record);
    }
    Ok(batch)
}
