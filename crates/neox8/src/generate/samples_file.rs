//! Upstream's `sample_output_file`: a line of JSON for each text.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use neox_infer::Completion;
use neox_metrics::unused_path;

use crate::output::{Failure, note};

/// Lines are written as texts are finished, so an interrupted run keeps those.
pub struct SamplesFile {
    path: PathBuf,
    file: File,
}

impl SamplesFile {
    /// A file that has the name already is renamed, where upstream would overwrite it.
    pub fn create(path: PathBuf) -> Result<Self, Failure> {
        let file = open(&path).map_err(|error| Failure::BadInput(cannot_write(&path, error)))?;
        note(format_args!("writing the results to {}", path.display()));
        Ok(Self { path, file })
    }

    pub fn append(&mut self, completion: &Completion) -> Result<(), Failure> {
        let line = serde_json::to_string(completion).map_err(io::Error::from);
        line.and_then(|line| self.file.write_all((line + "\n").as_bytes()))
            .map_err(|error| Failure::Run(cannot_write(&self.path, error)))
    }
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
