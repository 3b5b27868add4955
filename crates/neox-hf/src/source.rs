//! Where a model's files come from.

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use neox_data::Hub;
use serde_json::Value;

use crate::{Error, Result};

pub(crate) enum Source {
    Folder(PathBuf),
    Hub { hub: Box<Hub>, repo: String, revision: String },
}

impl Source {
    /// The first of `names` that the model has, and its local path. It is downloaded if need be.
    pub fn first<'a>(&self, names: &[&'a str]) -> Result<Option<(&'a str, PathBuf)>> {
        match self {
            Self::Folder(folder) => {
                let mut paths = names.iter().map(|&name| (name, folder.join(name)));
                Ok(paths.find(|(_, path)| path.is_file()))
            }
            Self::Hub { hub, repo, revision } => match hub.first_file(repo, revision, names) {
                Err(neox_data::Error::NotOnHub { .. }) => Ok(None),
                found => Ok(Some(found?)),
            },
        }
    }

    /// The local path of a file that the model must have.
    pub fn require(&self, name: &str) -> Result<PathBuf> {
        match self {
            Self::Folder(_) => match self.first(&[name])? {
                Some((_, path)) => Ok(path),
                None => Err(Error::input(self, format!("it has no {name}"))),
            },
            Self::Hub { hub, repo, revision } => Ok(hub.file(repo, revision, name)?),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Folder(folder) => folder.display().fmt(formatter),
            Self::Hub { repo, revision, .. } => write!(formatter, "{repo}@{revision}"),
        }
    }
}

pub(crate) fn read_json(path: &Path) -> Result<Value> {
    /// The index of a model with 100,000 tensors takes a tenth of this.
    const MOST_BYTES: u64 = 100 << 20;
    if path.metadata().is_ok_and(|file| file.len() > MOST_BYTES) {
        return Err(Error::file(path, "it is over the limit of 100 MiB for a model's JSON files"));
    }
    let text = fs::read(path).map_err(|error| Error::file(path, error))?;
    serde_json::from_slice(&text)
        .map_err(|error| Error::file(path, format!("this is not JSON: {error}")))
}
