//! The cache of tokenised text: one folder for each combination of content, fields and tokenizer.

mod store;

use std::path::Path;
use std::{fs, io};

use sha2::{Digest, Sha256};

use crate::corpus::Cached;
use crate::files::names;
use crate::progress::note;
use crate::provenance::Provenance;
use crate::text::{Listing, Opened, Source};
use crate::{Corpus, Error, Preprocess, Prompter, Result, Tokenizer};
pub use store::cache_folder;
pub(crate) use store::{Lease, Store};

/// Part of every key. Raise it whenever the same file would become other documents.
const RULES_VERSION: u32 = 6;
/// The output prefix inside an entry,
const OUTPUT_PREFIX: &str = "data";
/// and what `Preprocess` makes of it.
const TOKENS: &str = "data_text_document";
const LABELS: &str = "data_label_document";
/// Holds the number of documents that were left out, for every later run to say.
const SKIPPED: &str = "skipped";

/// The tokens of `sources`, which are of `listing`, from the cache. It is filled first
/// if need be.
pub(crate) fn tokenized(
    listing: &Listing,
    sources: &[Source],
    tokenizer: &Tokenizer,
    root: Option<&Path>,
) -> Result<Corpus> {
    let store = Store::open(root)?;
    let contents: Vec<_> = sources.iter().map(content_digest).collect::<Result<_>>()?;
    let (inputs, fields) = (&listing.paths(), listing.fields());
    // Texts have the same tokens in every form, so one entry serves all.
    let form = format!("{} {}", fields.names, Prompter::new(tokenizer, &fields.form).fingerprint());
    let entries =
        ["", &form].map(|form| store.entry(&entry_name(sources, &contents, tokenizer, form)));
    let open = |entry: &Path, lease| {
        let (corpus, skipped) = open_entry(entry)?;
        if skipped > 0 {
            note(format_args!("{}: skipped {skipped} empty documents", names(inputs)));
        }
        let digest = Sha256::new_with_prefix(contents.concat());
        Ok(corpus.in_cache(Cached { input: inputs[0].clone(), digest, _lease: lease }))
    };
    for entry in &entries {
        if let Some(lease) = store.lease(entry) {
            if let Ok(corpus) = open(entry, lease) {
                return Ok(corpus);
            }
            // Cleaners of cache folders remove single files, and all of it can be made again.
            store.remove(entry)?;
        }
    }

    let draft = store.draft()?;
    let preprocess =
        Preprocess { append_eod: true, fields: fields.clone(), ..Preprocess::default() };
    let written =
        preprocess.write(sources, &draft.path().join(OUTPUT_PREFIX), "text", tokenizer)?;
    let count = draft.path().join(SKIPPED);
    fs::write(&count, written.skipped.to_string()).map_err(Error::writing(&count))?;
    for (source, content) in sources.iter().zip(&contents) {
        if content_digest(source)? != *content {
            return Err(Error::file(&source.path, "the file changed while it was being tokenised"));
        }
    }
    let entry = &entries[usize::from(written.labels.is_some())];
    open(entry, store.publish(draft, entry)?)
}

/// The corpus in `entry`, and the number of documents that were left out of it.
fn open_entry(entry: &Path) -> Result<(Corpus, u64)> {
    let mut corpus = Corpus::open_tokens(&entry.join(TOKENS))?;
    let Provenance { labelled, form, .. } = Provenance::read(corpus.prefix())?;
    if labelled.is_some() {
        corpus = corpus.with_labels(&entry.join(LABELS))?.in_form(form);
    }
    let count = entry.join(SKIPPED);
    let skipped = fs::read_to_string(&count).map_err(Error::reading(&count))?.parse();
    Ok((corpus, skipped.map_err(|error| Error::file(&count, error))?))
}

fn content_digest(source: &Source) -> Result<String> {
    let mut digest = Sha256::new();
    let mut file = Opened::open(&source.path)?;
    io::copy(&mut file, &mut digest).map_err(Error::reading(&source.path))?;
    Ok(format!("{:x}", digest.finalize()))
}

fn entry_name(
    sources: &[Source],
    contents: &[String],
    tokenizer: &Tokenizer,
    form: &str,
) -> String {
    let mut digest = Sha256::new();
    digest.update(format!("{RULES_VERSION} {} {form}", tokenizer.fingerprint()));
    // The name decides the format, and so the same bytes can be two corpora.
    for (Source { format, selection, .. }, content) in sources.iter().zip(contents) {
        digest.update(format!(" {format:?} {selection:?} {content}"));
    }
    format!("{:x}", digest.finalize())
}
