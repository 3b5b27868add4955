//! What neox8 0.1.0 made of a run's data.
//!
//! Its checkpoints know their data only by the fingerprint of its tokens. Some files now give
//! other tokens, so to tell those from files that were edited, its rules are applied once more.
//! Nothing here may follow a change to today's rules.

use std::path::{Path, PathBuf};

use rayon::prelude::*;

use crate::cache::Store;
use crate::indexed::{IGNORED_LABEL, Pair, PairWriter};
use crate::progress::byte_bar;
use crate::prompts::Example;
use crate::text::{self, Record, Source, extension, folder, own_output};
use crate::{Corpus, Error, Fields, Names, Result};

/// A folder gave its files of the first of these kinds that it had.
const KINDS: [&[&str]; 3] = [&["jsonl", "ndjson", "parquet"], &["json"], &["txt", "md"]];
/// A document ended with the first of these that the vocabulary had.
const END_TOKENS: [&str; 3] = ["<|endoftext|>", "<|end_of_text|>", "</s>"];
const BYTE_VOCAB_SIZE: usize = 512;
const BATCH_LEN: usize = 256;

/// The corpora that neox8 0.1.0 can have made of `paths`. `tokenizer` is the checkpoint's `tokenizer.json`, or `None` for bytes.
///
/// There are two if a folder holds what neox8 wrote, which the run may have read or may be older
/// than. There is none if that version could not have read the files.
pub fn earlier_corpora(
    paths: &[PathBuf],
    fields: &Fields,
    labels: Option<&Path>,
    tokenizer: Option<&Path>,
    cache_dir: Option<&Path>,
) -> Result<Vec<Corpus>> {
    let labelled = |corpus: Corpus| match labels {
        Some(labels) => corpus.with_labels(labels),
        None => Ok(corpus),
    };
    if let [prefix] = paths
        && Pair::is_meant_by(prefix)
    {
        return Ok(vec![labelled(Corpus::open_tokens(prefix)?)?]);
    }

    let (encoder, store) = (Encoder::new(tokenizer)?, Store::open(cache_dir)?);
    let mut listings = vec![list(paths, fields, false)?, list(paths, fields, true)?];
    listings.dedup();
    let mut corpora = Vec::new();
    for files in listings {
        let draft = store.draft()?;
        match tokenize(&files, fields, &encoder, draft.path()).and_then(labelled) {
            Ok(corpus) => corpora.push(corpus),
            Err(Error::File(_)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(corpora)
}

/// The files of `paths`. neox8's own JSON would have stopped the run, so it came later. Its other
/// output is taken if it `was_there`.
fn list(paths: &[PathBuf], fields: &Fields, was_there: bool) -> Result<Vec<PathBuf>> {
    let mut all = Vec::new();
    for path in paths {
        if !path.is_dir() {
            all.push(path.clone());
            continue;
        }
        let is_skipped = |inner: &Path| {
            inner.join("metrics.jsonl").is_file()
                || (!was_there && own_output::is_folder(inner, fields))
        };
        let [mut files, _] = folder::walk(path, is_skipped)?;
        let is_readable = |file: &Path| inspect(file, fields).is_ok_and(|(it, _)| it.bytes > 0);
        files.retain(|file| is_readable(file) && (was_there || !own_output::is_file(file, fields)));
        let is_of = |kind: &[&str], file: &Path| kind.contains(&extension(file).as_str());
        let kind = KINDS.iter().find(|kind| files.iter().any(|file| is_of(kind, file)));
        all.extend(files.into_iter().filter(|file| kind.is_some_and(|kind| is_of(kind, file))));
    }
    Ok(all)
}

/// The file, with the fields that its first record chose for all, and whether they are two.
fn inspect(file: &Path, fields: &Fields) -> Result<(Source, bool)> {
    if folder::is_plain(file) {
        return Ok((Source::plain(file)?, false));
    }
    let exactly = |prompt: &str, completion: &str| {
        let prompt = if prompt.contains('+') { prompt.to_owned() } else { format!("{prompt}+") };
        Source::inspect(file, &Names::Prompted { prompt, completion: completion.to_owned() }.into())
    };
    let prompted = |source: Source| {
        // JSON without a record still had the fields that were named.
        let has_fields = !source.first_names.is_empty()
            || (fields.names != Names::Usual && extension(file).contains("json"));
        (source, has_fields)
    };
    let text =
        |name: &str| Ok((Source::inspect(file, &Names::Text(name.to_owned()).into())?, false));
    match &fields.names {
        Names::Usual => exactly("prompt", "completion").map(prompted).or_else(|_| text("text")),
        Names::Text(name) => text(name),
        Names::Prompted { prompt, completion } => exactly(prompt, completion).map(prompted),
    }
}

fn tokenize(files: &[PathBuf], fields: &Fields, encoder: &Encoder, out: &Path) -> Result<Corpus> {
    let inspected = files.iter().map(|file| inspect(file, fields));
    let (sources, prompted): (Vec<_>, Vec<_>) = inspected.collect::<Result<_>>()?;
    let [tokens_prefix, labels_prefix] = ["tokens", "labels"].map(|name| out.join(name));
    let mut tokens = PairWriter::for_tokens(&tokens_prefix, encoder.vocab_size)?;
    let has_labels = prompted.contains(&true);
    let mut labels = has_labels.then(|| PairWriter::for_labels(&labels_prefix)).transpose()?;

    let total = sources.iter().map(|source| source.bytes).sum();
    let progress = byte_bar("comparing with the checkpoint's data".to_owned(), Some(total));
    let mut records = text::records(&sources, &progress)?.peekable();
    while records.peek().is_some() {
        let batch = records.by_ref().take(BATCH_LEN).collect::<Result<Vec<_>>>()?;
        let encode = |record: &Record| {
            encoder.document(&record.example()?).map_err(|error| record.error(error))
        };
        let documents = batch.par_iter().map(encode).collect::<Result<Vec<_>>>()?;
        for (ids, prompt_len) in documents.into_iter().filter(|(ids, _)| !ids.is_empty()) {
            tokens.push(ids.iter().map(|&id| id.into()))?;
            let label =
                |(at, &id): (_, &u32)| if at < prompt_len { IGNORED_LABEL } else { id.into() };
            labels.as_mut().map(|it| it.push(ids.iter().enumerate().map(label))).transpose()?;
        }
    }
    PairWriter::commit(labels.into_iter().chain([tokens]).collect())?;
    let corpus = Corpus::open_tokens(&tokens_prefix)?;
    if has_labels { corpus.with_labels(&labels_prefix) } else { Ok(corpus) }
}

/// A `tokenizer.json` as it stands, with nothing that lies beside it; or bytes.
struct Encoder {
    pipeline: Option<tokenizers::Tokenizer>,
    vocab_size: usize,
    end: u32,
}

impl Encoder {
    fn new(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else {
            return Ok(Self { pipeline: None, vocab_size: BYTE_VOCAB_SIZE, end: 0 });
        };
        let pipeline = tokenizers::Tokenizer::from_bytes(text::read_to_string(path)?)
            .map_err(|error| Error::file(path, error))?;
        let end = END_TOKENS.iter().find_map(|token| pipeline.token_to_id(token));
        let end = end.ok_or_else(|| Error::file(path, "there is no end-of-document token"))?;
        let vocab_size = pipeline.get_vocab(true).into_values().max().unwrap_or(0) as usize + 1;
        Ok(Self { pipeline: Some(pipeline), vocab_size, end })
    }

    /// The ids of `example`, and how many are its prompt's.
    fn document(&self, example: &Example) -> tokenizers::Result<(Vec<u32>, usize)> {
        let (prompt, text) = match example {
            Example::Text(text) => (None, text),
            Example::Prompted { prompt, completion, .. } => (Some(prompt), completion),
            Example::Conversation(_) => return Err("that release read no conversations".into()),
        };
        if text.is_empty() {
            return Ok((Vec::new(), 0));
        }
        let whole = prompt.cloned().unwrap_or_default() + text;
        let (mut ids, mut prompt_len) = (self.encode(&whole, true)?, 0);
        if let Some(prompt) = prompt {
            let alone = self.encode(prompt, true)?;
            prompt_len = alone.len();
            if !ids.starts_with(&alone) {
                ids = [alone, self.encode(text, false)?].concat();
            }
        }
        if !ids.is_empty() {
            ids.push(self.end);
        }
        Ok((ids, prompt_len))
    }

    fn encode(&self, text: &str, framing: bool) -> tokenizers::Result<Vec<u32>> {
        Ok(match &self.pipeline {
            Some(pipeline) => pipeline.encode_fast(text, framing)?.get_ids().to_vec(),
            None => text.bytes().map(u32::from).collect(),
        })
    }
}
