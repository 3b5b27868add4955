//! The data files in a folder.

use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::source::extension;
use crate::progress::note;
use crate::{Error, Result};

/// A folder gives its files of the first of these kinds that it has. So the `README.md` and the
/// `dataset_info.json` of a data set are not trained on, and a folder of notes is.
const KINDS: [&[&str]; 3] = [&["jsonl", "ndjson", "parquet"], &["json"], &["txt", "md"]];
/// Most files that the line about those left out names.
const NAMES_SHOWN: usize = 5;

/// The data files at any depth under `folder`, by name. A line on stderr names the other files,
/// except hidden ones.
pub(super) fn data_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let all = WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter();
    let mut entries = all.filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry.path()));
    let (mut files, mut runs) = (Vec::new(), Vec::new());
    while let Some(entry) = entries.next() {
        let entry = entry.map_err(|error| Error::file(folder, error))?;
        if !entry.file_type().is_dir() {
            files.push(entry.into_path());
        } else if entry.depth() > 0 && entry.path().join("metrics.jsonl").is_file() {
            // A run may be kept beside its data, and must not become part of it.
            entries.skip_current_dir();
            runs.push(entry.into_path());
        }
    }

    let is_of = |kind: &[&str], file: &Path| kind.contains(&extension(file).as_str());
    let Some(kind) = KINDS.iter().find(|kind| files.iter().any(|file| is_of(kind, file))) else {
        let mut cause = format!("this folder has no .{} file", KINDS.concat().join(", ."));
        if let Some(index) = files.iter().find(|file| extension(file) == "idx") {
            cause += &format!("; did you mean {}?", index.with_extension("").display());
        }
        return Err(Error::file(folder, cause));
    };
    let (taken, mut others): (Vec<_>, Vec<_>) =
        files.into_iter().partition(|file| is_of(kind, file));
    others.append(&mut runs);
    if !others.is_empty() {
        note(format_args!("{}: not read as data: {}", folder.display(), list(folder, &others)));
    }
    Ok(taken)
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

fn list(folder: &Path, files: &[PathBuf]) -> String {
    let name = |file: &PathBuf| file.strip_prefix(folder).unwrap_or(file).display().to_string();
    let names = files.iter().take(NAMES_SHOWN).map(name).collect::<Vec<_>>().join(", ");
    match files.len().saturating_sub(NAMES_SHOWN) {
        0 => names,
        more => format!("{names} and {more} more"),
    }
}
