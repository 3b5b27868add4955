//! Tokenising text files into `.bin`/`.idx` pairs.

mod output;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf, is_separator};
use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;

use crate::files::{self, names, with_suffix};
use crate::progress::byte_bar;
use crate::prompts::Example;
use crate::text::{self, CONVERSATIONS, Listing, Record, Source};
use crate::tokenizer::Encoder;
use crate::{Error, Fields, Names, PromptForm, Prompter, Result, Split, Style, Tokenizer};
pub use output::Written;
use output::{Encoded, Output};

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
    /// Whether a pair that holds other tokens may be replaced.
    pub overwrite: bool,
}

impl Preprocess {
    /// Writes the files, with a progress bar if stderr is a terminal.
    ///
    /// Memory does not grow with the input. A pair takes its name only once all its input has been
    /// tokenised, and what stopped jobs have left in the folder is removed first.
    pub fn run(&self, tokenizer: &Tokenizer) -> Result<Written> {
        let key = match &self.fields.names {
            Names::Text(name)
                if self.fields.form.prompt_template.is_none()
                    && !CONVERSATIONS.contains(&&**name) =>
            {
                name
            }
            _ => "text",
        };
        if key.contains(is_separator) {
            return Err(Error::Invalid(format!("the field {key:?} cannot be part of a file name")));
        }
        let listing = Listing::new(&self.inputs, &self.fields)?;
        let present: Vec<_> = Split::ALL.into_iter().filter(|&split| listing.has(split)).collect();
        // One split alone needs no name to keep it apart.
        let (first, rest) = match &present[..] {
            [only] => (*only, &[][..]),
            _ => (Split::Train, &present[1..]),
        };
        let sources = listing.sources(first)?;
        let held_out = rest.iter().map(|&split| Ok((split, listing.sources(split)?)));
        let held_out = held_out.collect::<Result<Vec<_>>>()?;

        let any_output = with_suffix(&self.output_prefix, "_");
        files::remove_drafts(&any_output, |target| target.contains("_document."));
        let mut written = self.write(&sources, &self.output_prefix, key, tokenizer)?;
        for (split, sources) in held_out {
            let start = with_suffix(&self.output_prefix, &format!("_{split}"));
            written.held_out.push(self.write(&sources, &start, key, tokenizer)?);
        }
        Ok(written)
    }

    /// Tokenises `sources` into `<start>_<key>_document`.
    pub(crate) fn write(
        &self,
        sources: &[Source],
        start: &Path,
        key: &str,
        tokenizer: &Tokenizer,
    ) -> Result<Written> {
        let (pool, form) = (self.thread_pool()?, &self.fields.form);
        let prefix = with_suffix(start, &format!("_{key}_document"));
        let pass = |form: &PromptForm| -> Result<Output> {
            let mut output = Output::create(prefix.clone(), tokenizer, self.overwrite)?;
            pool.install(|| self.tokenize(sources, &Prompter::new(tokenizer, form), &mut output))?;
            Ok(output)
        };
        let mut output = pass(form)?;
        // A model learns one form, so beside conversations, prompts and completions are turns too.
        if output.styles.len() > 1 && !output.styles.contains(&Style::Prerendered) {
            drop(output);
            output = pass(&PromptForm { style: Some(Style::Chat), ..form.clone() })?;
        }

        if output.styles.len() > 1 {
            let cause = "some prompts spell out the chat template's marks and others do not; give \
                         all in one form, or take them as they are with --chat-template none";
            return Err(Error::file(&sources[0].path, cause));
        }
        if output.written.documents == 0 {
            let with_fields = sources.iter().find(|source| !source.first_names.is_empty());
            let field = with_fields.and_then(|it| it.selection.needed().pop());
            let cause = match (field, output.written.skipped) {
                (Some(field), all @ 1..) if output.has_conversations => {
                    format!("{field:?} has no turn of the assistant's in any of {all} documents")
                }
                (Some(field), all @ 1..) => format!("{field:?} is empty in all {all} documents"),
                _ => "there is no text".to_owned(),
            };
            let paths: Vec<_> = sources.iter().take(3).map(|source| source.path.clone()).collect();
            let more = if sources.len() > paths.len() { " and the rest" } else { "" };
            return Err(Error::Invalid(format!("{}{more}: {cause}", names(&paths))));
        }
        let recorded = output.styles.first().map(|&style| PromptForm {
            prompt_template: form.prompt_template.clone().filter(|_| output.has_pairs),
            fields: Some(self.fields.names.to_string())
                .filter(|names| !names.is_empty())
                .or(form.fields.clone()),
            ..Prompter::new(tokenizer, form).form_in(style)
        });
        output.commit(tokenizer, recorded)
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
    fn tokenize(&self, sources: &[Source], prompter: &Prompter, output: &mut Output) -> Result<()> {
        let encoders: Vec<_> = (0..rayon::current_num_threads())
            .map(|_| Mutex::new(Encoder::new(prompter.tokenizer())))
            .collect();
        let encode = |record: &Record| {
            let own = &encoders[rayon::current_thread_index().unwrap_or(0)];
            let mut encoder = own.lock().unwrap_or_else(PoisonError::into_inner);
            let example = record.example()?;
            let is_conversation = matches!(example, Example::Conversation(_));
            if example.is_empty() {
                return Ok(Encoded { is_conversation, ..Encoded::default() });
            }
            let encoded = prompter.encode(&example, &mut encoder, self.append_eod);
            let (tokens, style) = encoded.map_err(|error| record.error(error))?;
            Ok(Encoded { tokens, style, is_conversation })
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
