//! The cache of tokenised text: one folder for each pairing of content and tokenizer.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use sha2::{Digest, Sha256};

use crate::files;
use crate::text::Source;
use crate::{Corpus, Error, Preprocess, Result, Tokenizer};

/// Part of every key. Raise it whenever the same file would become other documents.
const RULES_VERSION: u32 = 1;
/// The output prefix inside an entry,
const OUTPUT_PREFIX: &str = "data";
/// and what `Preprocess` makes of it.
const PAIR_PREFIX: &str = "data_text_document";

/// The tokens of the text at `path`, from the cache, which is filled first if need be.
pub(crate) fn tokenized(path: &Path, tokenizer: &Tokenizer, root: Option<&Path>) -> Result<Corpus> {
    let folder = root.map_or_else(cache_folder, |root| Ok(root.to_owned()))?.join("tokenized");
    let key = entry_key(path, tokenizer)?;
    let entry = folder.join(&key);
    let prefix = entry.join(PAIR_PREFIX);
    if entry.exists() {
        if let Ok(corpus) = Corpus::open(&prefix) {
            return Ok(corpus);
        }
        // Cleaners of cache folders remove single files, and all of it can be made again.
        fs::remove_dir_all(&entry).map_err(Error::io("remove the damaged cache entry", &entry))?;
    }

    files::create_folder(&folder)?;
    let partial = tempfile::Builder::new()
        .suffix(".partial")
        .tempdir_in(&folder)
        .map_err(Error::writing(&folder))?;
    let preprocess = Preprocess {
        inputs: vec![path.to_owned()],
        output_prefix: partial.path().join(OUTPUT_PREFIX),
        append_eod: true,
        ..Preprocess::default()
    };
    preprocess.run(tokenizer)?;
    if entry_key(path, tokenizer)? != key {
        return Err(Error::file(path, "the file changed while it was being tokenised"));
    }
    // Another process may have finished the same entry first, and its tokens are the same.
    if let Err(error) = fs::rename(partial.path(), &entry)
        && !entry.exists()
    {
        return Err(Error::writing(&entry)(error));
    }
    Corpus::open(&prefix)
}

/// Where neox8 keeps what it can make again: `NEOX8_CACHE`, or `neox8` in the user's cache folder.
pub fn cache_folder() -> Result<PathBuf> {
    env::var_os("NEOX8_CACHE")
        .filter(|root| !root.is_empty())
        .map(PathBuf::from)
        .or_else(|| Some(dirs::cache_dir()?.join("neox8")))
        .ok_or_else(|| Error::Invalid("this user has no cache folder; set NEOX8_CACHE".into()))
}

fn entry_key(path: &Path, tokenizer: &Tokenizer) -> Result<String> {
    // The name decides the format, and so the same bytes can be two corpora.
    let format = Source::inspect(path)?.format;
    let mut digest = Sha256::new();
    digest.update(format!("{RULES_VERSION} {format:?} {} ", tokenizer.fingerprint()));
    io::copy(&mut files::open(path)?.0, &mut digest).map_err(Error::reading(path))?;
    Ok(format!("{:x}", digest.finalize()))
}
