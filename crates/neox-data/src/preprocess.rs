//! Tokenising text files into `.bin`/`.idx` pairs.

use std::num::NonZeroUsize;
use std::path::{PathBuf, is_separator};

use rayon::prelude::*;

use crate::files::with_suffix;
use crate::indexed::PairWriter;
use crate::progress::byte_bar;
use crate::text::{self, Record, Source};
use crate::{Error, Result, Tokenizer};

/// Text in a batch for each worker: enough that the wait for a batch's last document is small.
const BATCH_BYTES_PER_WORKER: usize = 2 << 20;

/// A job that turns text into `<output_prefix>_<key>_document.bin` and `.idx`.
///
/// A JSON Lines file gives a document a line. Plain text is cut, between paragraphs where it can
/// be, into pieces of at most a thousandth of all the text, but no limit under 512 bytes or over
/// 64 KiB, so that a split by documents works.
#[derive(Clone, Debug)]
pub struct Preprocess {
    /// Text and JSON Lines files, whose documents are written in this order.
    pub inputs: Vec<PathBuf>,
    /// The start of the outputs' names. Its folder is created.
    pub output_prefix: PathBuf,
    /// The JSON fields to tokenise, each into a pair of its own. The default is `text`.
    pub keys: Vec<String>,
    /// Whether each document ends with the tokenizer's end-of-document token.
    pub append_eod: bool,
    /// The most threads to use; `None` is one for each core. The output does not depend on it.
    pub workers: Option<usize>,
}

impl Default for Preprocess {
    fn default() -> Self {
        Self {
            inputs: Vec::new(),
            output_prefix: PathBuf::new(),
            keys: vec!["text".to_owned()],
            append_eod: false,
            workers: None,
        }
    }
}

/// One pair that [`Preprocess::run`] wrote.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Written {
    /// What [`Corpus::open`](crate::Corpus::open) and `data_path` take.
    pub prefix: PathBuf,
    /// Documents in the pair.
    pub documents: u64,
    /// Tokens in the pair, end-of-document tokens included.
    pub tokens: u64,
    /// Documents left out because their text was empty or null.
    pub skipped: u64,
}

/// A record's token ids under each key; none where it is skipped.
type Encoded = Vec<Vec<u32>>;

impl Preprocess {
    /// Writes a pair for each key, with a progress bar if stderr is a terminal.
    ///
    /// Memory does not grow with the input. The outputs take their names, replacing any earlier
    /// ones, only once all the input has been tokenised.
    pub fn run(&self, tokenizer: &Tokenizer) -> Result<Vec<Written>> {
        self.check()?;
        let sources: Vec<_> =
            self.inputs.iter().map(|path| Source::inspect(path)).collect::<Result<_>>()?;
        let mut outputs: Vec<_> = self
            .keys
            .iter()
            .map(|key| with_suffix(&self.output_prefix, &format!("_{key}_document")))
            .map(|prefix| Output::create(prefix, tokenizer))
            .collect::<Result<_>>()?;

        self.thread_pool()?.install(|| self.tokenize(&sources, tokenizer, &mut outputs))?;

        if let Some(empty) = outputs.iter().position(|output| output.written.documents == 0) {
            let inputs: Vec<_> = self.inputs.iter().map(|path| path.to_string_lossy()).collect();
            let cause = match outputs[empty].written.skipped {
                0 => "there is no text".to_owned(),
                all => format!("{:?} is empty in all {all} documents", self.keys[empty]),
            };
            return Err(Error::Invalid(format!("{}: {cause}", inputs.join(", "))));
        }
        outputs.into_iter().map(Output::commit).collect()
    }

    fn check(&self) -> Result<()> {
        let refuse = |cause: &str| Err(Error::Invalid(cause.to_owned()));
        if self.inputs.is_empty() {
            return refuse("there is no input file to preprocess");
        }
        if self.keys.is_empty() {
            return refuse("there is no JSON key to preprocess");
        }
        if self.workers == Some(0) {
            return refuse("the number of workers must be at least 1");
        }
        for (position, key) in self.keys.iter().enumerate() {
            if key.contains(is_separator) {
                return refuse(&format!("the JSON key {key:?} cannot be part of a file name"));
            }
            if self.keys[..position].contains(key) {
                return refuse(&format!("the JSON key {key:?} is given twice"));
            }
        }
        Ok(())
    }

    fn thread_pool(&self) -> Result<rayon::ThreadPool> {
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
        outputs: &mut [Output],
    ) -> Result<()> {
        let total = sources.iter().map(|source| source.bytes).sum();
        let progress = byte_bar("tokenising".to_owned(), Some(total));
        let mut records = text::records(sources, &progress)?;
        let mut batch = next_batch(&mut records)?;
        let mut unwritten = Vec::new();
        while !batch.is_empty() {
            let (next, encoded) = rayon::join(
                || write(&unwritten, outputs).and_then(|()| next_batch(&mut records)),
                || {
                    batch
                        .par_iter()
                        .map(|record| self.encode(record, tokenizer))
                        .collect::<Vec<_>>()
                },
            );
            // Collected in two steps so that the error is the first in the file, on any thread.
            unwritten = encoded.into_iter().collect::<Result<_>>()?;
            batch = next?;
        }
        write(&unwritten, outputs)
    }

    fn encode(&self, record: &Record, tokenizer: &Tokenizer) -> Result<Encoded> {
        let document = |text: &String| {
            // Checked on the text, since some tokenizers start even an empty one with a token.
            if text.is_empty() {
                return Ok(Vec::new());
            }
            let mut ids = tokenizer.encode(text).map_err(|error| record.error(error))?;
            if self.append_eod && !ids.is_empty() {
                ids.push(tokenizer.eod());
            }
            Ok(ids)
        };
        record.texts(&self.keys)?.iter().map(document).collect()
    }
}

/// The pair of one key, and its counts so far.
struct Output {
    writer: PairWriter,
    written: Written,
}

impl Output {
    fn create(prefix: PathBuf, tokenizer: &Tokenizer) -> Result<Self> {
        let writer = PairWriter::create(&prefix, tokenizer.vocab_size())?;
        Ok(Self { writer, written: Written { prefix, documents: 0, tokens: 0, skipped: 0 } })
    }

    fn push(&mut self, document: &[u32]) -> Result<()> {
        if document.is_empty() {
            self.written.skipped += 1;
            return Ok(());
        }
        self.written.documents += 1;
        self.written.tokens += document.len() as u64;
        self.writer.push(document)
    }

    fn commit(self) -> Result<Written> {
        self.writer.commit()?;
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

fn write(batch: &[Encoded], outputs: &mut [Output]) -> Result<()> {
    for record in batch {
        for (document, output) in record.iter().zip(&mut *outputs) {
            output.push(document)?;
        }
    }
    Ok(())
}
