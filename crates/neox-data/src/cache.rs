//! The cache of tokenised text: one folder for each combination of content, fields and tokenizer.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use sha2::{Digest, Sha256};

use crate::files::{self, names};
use crate::progress::note;
use crate::text::Source;
use crate::{Corpus, Error, Fields, Preprocess, Result, Tokenizer};

/// Part of every key. Raise it whenever the same file would become other documents.
const RULES_VERSION: u32 = 3;
/// The output prefix inside an entry,
const OUTPUT_PREFIX: &str = "data";
/// and what `Preprocess` makes of it.
const TOKENS: &str = "data_text_document";
const LABELS: &str = "data_label_document";
/// Holds the number of documents that were left out, for every later run to say.
const SKIPPED: &str = "skipped";

/// The tokens of `inputs`, from the cache, which is filled first if need be, and a digest of each file.
pub(crate) fn tokenized(
    inputs: &[PathBuf],
    fields: &Fields,
    tokenizer: &Tokenizer,
    root: Option<&Path>,
) -> Result<(Corpus, Vec<String>)> {
    let folder = root.map_or_else(cache_folder, |root| Ok(root.to_owned()))?.join("tokenized");
    let sources = Source::list(inputs, fields)?;
    let contents: Vec<_> = sources.iter().map(content_digest).collect::<Result<_>>()?;
    let entry = folder.join(entry_name(&sources, &contents, tokenizer));
    let open = || {
        let mut corpus = Corpus::open(&entry.join(TOKENS))?;
        if sources.iter().any(Source::is_prompted) {
            corpus = corpus.with_labels(&entry.join(LABELS))?;
        }
        let count = entry.join(SKIPPED);
        let skipped = fs::read_to_string(&count).map_err(Error::reading(&count))?.parse::<u64>();
        if let skipped @ 1.. = skipped.map_err(|error| Error::file(&count, error))? {
            note(format_args!("{}: skipped {skipped} empty documents", names(inputs)));
        }
        Ok(corpus)
    };
    if entry.exists() {
        if let Ok(corpus) = open() {
            return Ok((corpus, contents));
        }
        // Cleaners of cache folders remove single files, and all of it can be made again.
        fs::remove_dir_all(&entry)
            .map_err(Error::changing("remove the damaged cache entry", &entry))?;
    }

    files::create_folder(&folder)?;
    let partial = tempfile::Builder::new()
        .suffix(".partial")
        .tempdir_in(&folder)
        .map_err(Error::writing(&folder))?;
    let preprocess = Preprocess {
        inputs: inputs.to_vec(),
        output_prefix: partial.path().join(OUTPUT_PREFIX),
        append_eod: true,
        ..Preprocess::default()
    };
    let skipped = preprocess.write(&sources, "text", tokenizer)?.skipped;
    fs::write(partial.path().join(SKIPPED), skipped.to_string())
        .map_err(Error::writing(&folder))?;
    for (source, content) in sources.iter().zip(&contents) {
        if content_digest(source)? != *content {
            return Err(Error::file(&source.path, "the file changed while it was being tokenised"));
        }
    }
    // Another process may have finished the same entry first, and its tokens are the same.
    if let Err(error) = fs::rename(partial.path(), &entry)
        && !entry.exists()
    {
        return Err(Error::writing(&entry)(error));
    }
    Ok((open()?, contents))
}

/// Where neox8 keeps what it can make again: `NEOX8_CACHE`, or `neox8` in the user's cache folder.
pub fn cache_folder() -> Result<PathBuf> {
    env::var_os("NEOX8_CACHE")
        .filter(|root| !root.is_empty())
        .map(|root| files::expand_home(root.into()))
        .or_else(|| Some(dirs::cache_dir()?.join("neox8")))
        .ok_or_else(|| Error::Invalid("this user has no cache folder; set NEOX8_CACHE".into()))
}

fn content_digest(source: &Source) -> Result<String> {
    let mut digest = Sha256::new();
    let (mut file, _) = files::open(&source.path)?;
    io::copy(&mut file, &mut digest).map_err(Error::reading(&source.path))?;
    Ok(format!("{:x}", digest.finalize()))
}

fn entry_name(sources: &[Source], contents: &[String], tokenizer: &Tokenizer) -> String {
    let mut digest = Sha256::new();
    digest.update(format!("{RULES_VERSION} {}", tokenizer.fingerprint()));
    // The name decides the format, and so the same bytes can be two corpora.
    for (Source { format, fields, .. }, content) in sources.iter().zip(contents) {
        digest.update(format!(" {format:?} {fields:?} {content}"));
    }
    format!("{:x}", digest.finalize())
}
