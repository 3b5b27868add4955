//! The data files in a folder.

use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::Value;
use walkdir::WalkDir;

use super::decoding::open_decoded;
use super::selection::Selection;
use super::source::{ARCHIVES, OTHER_TABLES, TABLES};
use super::split_names::words;
use super::{Fields, Source, extension, json, own_output};
use crate::{Error, Result};

const RECORDS: [&str; 4] = ["jsonl", "ndjson", "parquet", "json"];
const PLAIN: [&str; 2] = ["txt", "md"];
/// The whole names, in words, of plain text that comes with a data set and is no part of it.
#[rustfmt::skip]
const PAPERS: [&str; 24] = [
    "copying", "notice", "citation", "authors", "changelog", "contributing", "code of conduct",
    "datasheet", "data card", "dataset card", "model card", "checksums", "md sums", "mdsums",
    "sha sums", "shasums", "requirements", "prompts", "log", "train log", "training log", "stdout",
    "stderr", "nohup",
];
/// These may have more words after them, as in `README.fr.md` and `LICENSE-MIT.txt`.
const PAPER_STARTS: [&str; 3] = ["readme", "license", "licence"];
/// More than these are a collection of their own.
const MOST_PAPERS: usize = 3;
/// Larger JSON is data of a shape that is not read, and no description.
const MAX_DESCRIPTION_LEN: u64 = 1 << 20;

/// What a file in a folder is to a run.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Records,
    /// Data only where nothing else is, since a table beside other data often just lists it.
    Table,
    Plain,
    /// Such as `README.md`, which is data only among other plain text.
    Paper,
    /// JSON that is no list of records, such as `dataset_info.json`.
    Description,
    /// Data that a folder does not give, such as a workbook or a pair.
    Unread,
    /// Empty, neox8's own, or of no format of data.
    Ignored,
}

/// The files at any depth under `folder`, by name: those that are data, and then the others.
pub(super) fn data_files(folder: &Path, fields: &Fields) -> Result<[Vec<PathBuf>; 2]> {
    let [files, runs] = walk(folder, |inner| own_output::is_folder(inner, fields))?;
    let roles: Vec<_> = files.iter().map(|file| role(file, fields)).collect();
    let count = |role| roles.iter().filter(|&&other| other == role).count();
    let plain = count(Role::Plain) + count(Role::Paper).saturating_sub(MOST_PAPERS);
    let wanted: &[Role] = if count(Role::Records) > 0 {
        &[Role::Records, Role::Plain]
    } else if count(Role::Table) > 0 && plain == 0 {
        &[Role::Table]
    } else if count(Role::Description) > 2 * plain {
        // They are the data, then, and reading them says what they lack.
        &[Role::Description, Role::Plain]
    } else if plain > 0 || count(Role::Unread) == 0 {
        &[Role::Plain, Role::Paper]
    } else {
        &[]
    };

    let (mut taken, mut others) = (Vec::new(), Vec::new());
    for (file, role) in files.into_iter().zip(roles) {
        if wanted.contains(&role) { &mut taken } else { &mut others }.push(file);
    }
    others.extend(runs.into_iter().filter(|inner| !own_output::is_cache(inner)));
    if taken.is_empty() {
        let kinds = [&RECORDS[..], &TABLES, &PLAIN].concat().join(", .");
        let mut cause = format!("this folder has no .{kinds} file of data");
        if let Some(index) = others.iter().rev().find(|file| extension(file) == "idx") {
            cause += &format!("; did you mean {}?", index.with_extension("").display());
        } else if !others.is_empty() {
            cause += &format!(", only {}", list(folder, &others));
        }
        return Err(Error::file(folder, cause));
    }
    Ok([taken, others])
}

/// The files under `folder` by name, and the inner folders that `skips` kept it out of. Hidden
/// ones are in neither.
pub(crate) fn walk(folder: &Path, skips: impl Fn(&Path) -> bool) -> Result<[Vec<PathBuf>; 2]> {
    let all = WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter();
    let mut entries = all.filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry.path()));
    let (mut files, mut skipped) = (Vec::new(), Vec::new());
    while let Some(entry) = entries.next() {
        let entry = entry.map_err(|error| Error::file(folder, error))?;
        if !entry.file_type().is_dir() {
            files.push(entry.into_path());
        } else if entry.depth() > 0 && skips(entry.path()) {
            entries.skip_current_dir();
            skipped.push(entry.into_path());
        }
    }
    Ok([files, skipped])
}

/// The first few of the `files` in `folder`, as a message lists them.
pub(super) fn list(folder: &Path, files: &[PathBuf]) -> String {
    const SHOWN: usize = 5;
    let name = |file: &PathBuf| file.strip_prefix(folder).unwrap_or(file).display().to_string();
    let names = files.iter().take(SHOWN).map(name).collect::<Vec<_>>().join(", ");
    match files.len().saturating_sub(SHOWN) {
        0 => names,
        more => format!("{names} and {more} more"),
    }
}

pub(crate) fn is_plain(file: &Path) -> bool {
    PLAIN.contains(&extension(file).as_str())
}

pub(super) fn is_paper(file: &Path) -> bool {
    let mut words = words(&file.file_name().unwrap_or_default().to_string_lossy());
    words.truncate(words.iter().rposition(|word| *word == extension(file)).unwrap_or(0));
    let starts_as_one = words.first().is_some_and(|first| PAPER_STARTS.contains(&first.as_str()));
    // Numbered ones, such as `log_17.txt`, are a collection.
    let is_numbered = file
        .file_stem()
        .is_some_and(|stem| stem.to_string_lossy().ends_with(|last: char| last.is_ascii_digit()));
    is_plain(file) && (starts_as_one || !is_numbered && PAPERS.contains(&words.join(" ").as_str()))
}

fn role(file: &Path, fields: &Fields) -> Role {
    let extension = extension(file);
    let is_among = |kinds: &[&str]| kinds.contains(&extension.as_str());
    let is_empty = || file.metadata().is_ok_and(|it| it.len() == 0);
    if is_among(&TABLES) && !is_empty() {
        Role::Table
    } else if is_among(&TABLES)
        || is_among(&OTHER_TABLES)
        || is_among(&ARCHIVES)
        || extension == "idx"
    {
        Role::Unread
    } else if !(is_among(&RECORDS) || is_among(&PLAIN))
        || is_empty()
        || own_output::is_file(file, fields)
    {
        Role::Ignored
    } else if is_paper(file) {
        Role::Paper
    } else if is_among(&PLAIN) {
        Role::Plain
    } else if extension == "json" && is_description(file, fields) {
        Role::Description
    } else {
        Role::Records
    }
}

/// A file that cannot be read is none, and is reported when it is read as data.
fn is_description(file: &Path, fields: &Fields) -> bool {
    if Source::inspect(file, fields).is_ok_and(|source| !source.first_names.is_empty()) {
        return false;
    }
    let whole = || std::io::read_to_string(open_decoded(file).ok()?.take(MAX_DESCRIPTION_LEN)).ok();
    match whole().and_then(|text| json::parse(&text).ok()) {
        Some(Value::Object(object)) => {
            Selection::new(fields, &object.keys().cloned().collect::<Vec<_>>()).is_err()
        }
        Some(Value::Array(items)) => !items.iter().any(Value::is_object),
        Some(_) => true,
        None => false,
    }
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}
