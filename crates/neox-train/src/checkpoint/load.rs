//! Finds a checkpoint, and verifies each of its files before it is used.

use std::path::{Path, PathBuf};
use std::{fs, io};

use burn_lowbit::Lowbit;
use neox_config::Tokenizer;
use neox_hf::Safetensors;

use super::manifest::{Checksum, FORMAT_VERSION, Manifest};
use super::{Description, LATEST, MANIFEST, MODEL, OPTIMIZER, TOKENIZER, step_folders, tensors};
use crate::Error;

/// A checkpoint whose manifest has been read.
#[derive(Clone)]
pub(crate) struct Checkpoint {
    pub folder: PathBuf,
    manifest: Manifest,
}

impl Checkpoint {
    /// The checkpoint that `root` is, or that the run folder `root` has for `step`. Without a
    /// step, that is the one that `latest` names, or else the highest.
    pub fn find(root: &Path, step: Option<u64>) -> Result<Option<Self>, Error> {
        if root.is_file() {
            return Err(Error::model(root, "it is a file, and a run needs a folder"));
        }
        let lacks = |step, held: Vec<u64>| {
            Error::model(
                root,
                format!("it has no checkpoint of step {step}; its steps are {held:?}"),
            )
        };
        if root.join(MANIFEST).is_file() {
            let checkpoint = Self::open(root.to_owned())?;
            return match step.filter(|&step| step != checkpoint.manifest.step) {
                Some(step) => Err(lacks(step, vec![checkpoint.manifest.step])),
                None => Ok(Some(checkpoint)),
            };
        }
        let mut folders = step_folders(root);
        if let Some(step) = step {
            return match folders.iter().find(|(held, _)| *held == step) {
                Some((_, folder)) => Self::open(folder.clone()).map(Some),
                None => Err(lacks(step, folders.iter().map(|&(held, _)| held).collect())),
            };
        }
        let pointer = root.join(LATEST);
        let folder = match fs::read_to_string(&pointer) {
            Ok(name) => Some(root.join(name.trim())),
            Err(error) => match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {
                    folders.pop().map(|(_, folder)| folder)
                }
                _ => return Err(Error::model(&pointer, error)),
            },
        };
        folder.map(Self::open).transpose()
    }

    fn open(folder: PathBuf) -> Result<Self, Error> {
        let path = folder.join(MANIFEST);
        if folder.is_dir() && !path.exists() {
            let problem =
                format!("it has no {MANIFEST}; neox8 cannot read DeepSpeed's checkpoints");
            return Err(Error::model(&folder, problem));
        }
        let text = fs::read(&path).map_err(|error| Error::model(&path, error))?;
        let json: serde_json::Value =
            serde_json::from_slice(&text).map_err(|error| Error::model(&path, error))?;
        let version = &json["format_version"];
        if *version != FORMAT_VERSION {
            return Err(Error::model(
                &path,
                format!("its format version is {version}, and this neox8 reads {FORMAT_VERSION}"),
            ));
        }
        let manifest: Manifest =
            serde_json::from_value(json).map_err(|error| Error::model(&path, error))?;
        manifest.description.model.check(&path.display().to_string())?;
        Ok(Self { folder, manifest })
    }

    pub fn description(&self) -> &Description {
        &self.manifest.description
    }

    /// Steps done, and how many of the last were skipped.
    pub fn position(&self) -> (u64, u32) {
        (self.manifest.step, self.manifest.skips_in_a_row)
    }

    /// Whether it is one of the checkpoints of the run folder `root`.
    pub fn is_in(&self, root: &Path) -> bool {
        matches!((self.folder.join("..").canonicalize(), root.canonicalize()), (Ok(parent), Ok(root)) if parent == root)
    }

    pub fn tokenizer(&self) -> Result<Tokenizer, Error> {
        match self.manifest.files.contains_key(TOKENIZER) {
            true => self.verified(TOKENIZER).map(Tokenizer::Json),
            false => Ok(Tokenizer::Bytes),
        }
    }

    pub fn weights(&self) -> Result<Safetensors, Error> {
        let path = self.verified(MODEL)?;
        Safetensors::open(&path).map_err(|error| Error::model(&path, error))
    }

    /// Replaces the optimizer's state, one tensor at a time.
    pub fn restore(&self, optimizer: Lowbit) -> Result<Lowbit, Error> {
        let path = self.verified(OPTIMIZER)?;
        let file = Safetensors::open(&path).map_err(|error| Error::model(&path, error))?;
        let mut fault = None;
        let fetch = |name: &str| {
            file.read(name)
                .map(tensors::to_burn)
                .map_err(|error| fault = Some(error.to_string()))
                .ok()
        };
        optimizer
            .restore(&self.manifest.optimizer, fetch)
            .map_err(|error| Error::model(&path, fault.unwrap_or(error.to_string())))
    }

    fn verified(&self, name: &str) -> Result<PathBuf, Error> {
        let file = self.folder.join(name);
        let actual = Checksum::of(&file).map_err(|error| Error::model(&file, error))?;
        if self.manifest.files.get(name) != Some(&actual) {
            let problem = format!(
                "it does not match its checksum; name an earlier checkpoint in `{LATEST}` to use that"
            );
            return Err(Error::model(&file, problem));
        }
        Ok(file)
    }
}
