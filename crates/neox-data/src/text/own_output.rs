//! What neox8 writes, which is never data. It may lie beside the data, and grow as a run goes on.

use std::path::Path;

use super::Fields;
use super::source::{Format, Source, extension, first_marks};

/// Any of these makes a folder a checkpoint, a model or a comparison.
const FOLDER_MARKS: [&str; 7] = [
    "neox_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_config.json",
    "comparison.lock",
];
/// The JSON of runs and tokenizers, by the first word of its name.
const JSON_NAMES: [&str; 8] =
    ["metrics", "precision", "usage", "run", "trace", "comparison", "tokenizer", "vocab"];
/// The fields of what `generate` writes, under whatever name it is given.
const SAMPLE_FIELDS: [&str; 4] = ["context", "text", "finished", "duration_seconds"];

/// Whether `folder` is a run, a checkpoint, a model, a draft or the cache of tokens.
pub(crate) fn is_folder(folder: &Path, fields: &Fields) -> bool {
    let metrics = folder.join("metrics.jsonl");
    extension(folder) == "partial"
        || is_cache(folder)
        || FOLDER_MARKS.iter().any(|mark| folder.join(mark).is_file())
        || (metrics.is_file() && is_file(&metrics, fields))
}

pub(super) fn is_cache(folder: &Path) -> bool {
    folder.ends_with("tokenized") && folder.with_file_name(".tokenized.lock").is_file()
}

/// Whether `file` is a log, a tokenizer or generated text. Records with the `fields` are the
/// user's, even under the name of a log.
pub(crate) fn is_file(file: &Path, fields: &Fields) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let mut words = name.split(['.', '-']).filter(|word| word.parse::<u64>().is_err());
    let has_json_name = words.next().is_some_and(|first| JSON_NAMES.contains(&first))
        && words.all(|word| matches!(word, "superseded" | "json" | "jsonl"))
        && extension(file).starts_with("json");
    let has_records = || Source::inspect(file, fields).is_ok_and(|it| !it.first_names.is_empty());
    (has_json_name && !has_records())
        || name.ends_with(".neox8.json")
        || (name == "merges.txt" && file.with_file_name("vocab.json").is_file())
        || holds_samples(file)
}

/// A file that cannot be read is reported when it is read as data.
fn holds_samples(file: &Path) -> bool {
    let first_record = || {
        let source = Source::plain(file).ok()?;
        source.json_records(Format::JsonLines).ok()?.next()?.ok()?.object().ok()
    };
    first_marks(file).is_ok_and(|start| start.starts_with(br#"{"context":"#))
        && first_record().is_some_and(|it| SAMPLE_FIELDS.iter().all(|name| it.contains_key(*name)))
}
