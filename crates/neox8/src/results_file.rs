//! A file with a line of JSON for each result, such as upstream's `sample_output_file`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use neox_metrics::unused_path;
use serde::Serialize;

use crate::output::{Failure, note};

/// Lines are written as results come, so an interrupted run keeps those.
pub struct ResultsFile {
    path: PathBuf,
    file: File,
}

impl ResultsFile {
    /// A file that has the name already is renamed, where upstream would overwrite it. `what`
    /// is for the note.
    pub fn create(path: PathBuf, what: &str) -> Result<Self, Failure> {
        let file = open(&path).map_err(|error| Failure::BadInput(cannot_write(&path, error)))?;
        note(format_args!("writing {what} to {}", path.display()));
        Ok(Self { path, file })
    }

    pub fn append(&mut self, row: &impl Serialize) -> Result<(), Failure> {
        let line = serde_json::to_string(row).map_err(io::Error::from);
        line.and_then(|line| self.file.write_all((line + "\n").as_bytes()))
            .map_err(|error| Failure::Run(cannot_write(&self.path, error)))
    }
}

/// Refuses a `path` that is `input` or lies in that folder. The one would lose its name, and the
/// other be read with the results next time.
pub fn keep_apart(path: &Path, input: &Path, flag: &str) -> Result<(), Failure> {
    let Ok(whole) = input.canonicalize() else { return Ok(()) };
    let absolute = std::path::absolute(path).unwrap_or_default();
    let nearest = absolute.ancestors().find_map(|place| place.canonicalize().ok());
    if nearest.is_some_and(|place| place.starts_with(&whole)) {
        let (input, kind) = (input.display(), if whole.is_dir() { "folder" } else { "file" });
        return Err(Failure::BadInput(format!(
            "{input}: the results would go to this {kind} too; name another with {flag}"
        )));
    }
    Ok(())
}

fn open(path: &Path) -> io::Result<File> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_file() && found.len() > 0 => {
            let aside = unused_path(|number| path.with_added_extension(number.to_string()));
            fs::rename(path, &aside)?;
            note(format_args!("the earlier {} is now {}", path.display(), aside.display()));
        }
        // A pipe, or a link such as /dev/stdout, must stay where it is.
        Ok(_) => {}
        Err(_) => fs::create_dir_all(path.parent().unwrap_or(Path::new("")))?,
    }
    File::options().create(true).append(true).open(path)
}

fn cannot_write(path: &Path, error: io::Error) -> String {
    format!("cannot write {}: {error}", path.display())
}
