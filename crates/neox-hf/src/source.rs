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
    /// The local path of one of the model's files, which is downloaded if need be.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(folder) => Ok(Some(folder.join(name)).filter(|path| path.is_file())),
            Self::Hub { hub, repo, revision } => match hub.file(repo, revision, name) {
                Err(neox_data::Error::NotOnHub { .. }) => Ok(None),
                found => Ok(Some(found?)),
            },
        }
    }

    /// As [`find`](Self::find), for a file that must be there.
    pub fn require(&self, name: &str) -> Result<PathBuf> {
        match self {
            Self::Folder(_) => {
                self.find(name)?.ok_or_else(|| Error::input(self, format!("it has no {name}")))
            }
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
    let text = fs::read(path).map_err(|error| Error::file(path, error))?;
    serde_json::from_slice(&text)
        .map_err(|error| Error::file(path, format!("this is not JSON: {error}")))
}
