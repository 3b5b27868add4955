//! Reads one checkpoint, and verifies each of its files before it is used.

use std::path::{Path, PathBuf};
use std::{fs, io};

use burn_lowbit::{Lowbit, WeightFormat};
use neox_config::Tokenizer;
use neox_hf::{Safetensors, Tensor};

use super::manifest::{Checksum, Flaw, Manifest};
use super::names::{CONFIG, FROZEN, MANIFEST, MODEL, OPTIMIZER, REFERENCE, TOKENIZER};
use super::{Description, Position, Reference, tensors};
use crate::Error;

/// How much of a checkpoint must be whole for it to be chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Needs {
    /// The manifest.
    Description,
    /// All but the optimizer's state.
    Weights,
    /// Everything.
    All,
}

impl Needs {
    fn covers(self, file: &str) -> bool {
        self >= if file == OPTIMIZER { Self::All } else { Self::Weights }
    }
}

/// A file that stands in the way of loading its checkpoint.
pub(super) struct BadFile {
    pub path: PathBuf,
    pub flaw: Flaw,
}

impl From<BadFile> for Error {
    fn from(BadFile { path, flaw }: BadFile) -> Self {
        let (Flaw::Damaged(problem) | Flaw::Unreadable(problem)) = flaw;
        Self::model(&path, problem)
    }
}

/// A checkpoint whose manifest has been read.
#[derive(Clone)]
pub struct Checkpoint {
    /// Where it is.
    pub folder: PathBuf,
    /// Lines for the user, on why it was chosen and not a later one.
    pub notes: Vec<String>,
    manifest: Manifest,
    verified: Needs,
}

impl Checkpoint {
    pub(super) fn open(folder: &Path, needs: Needs) -> Result<Self, BadFile> {
        let bad = |flaw| BadFile { path: folder.join(MANIFEST), flaw };
        if is_deepspeeds(folder) {
            let problem = "it is missing; neox8 cannot read DeepSpeed's checkpoints";
            return Err(bad(Flaw::Unreadable(problem.to_owned())));
        }
        let manifest = Manifest::read(folder).map_err(bad)?;
        let (folder, verified) = (folder.to_owned(), Needs::Description);
        let checkpoint = Self { folder, notes: Vec::new(), manifest, verified };
        for name in checkpoint.manifest.files.keys().filter(|name| needs.covers(name)) {
            checkpoint.file(name)?;
        }
        Ok(Self { verified: needs, ..checkpoint })
    }

    /// What it records of its run.
    pub fn description(&self) -> &Description {
        &self.manifest.description
    }

    /// How far that had come.
    pub fn position(&self) -> &Position {
        &self.manifest.position
    }

    /// That of its weights, if they have been validated.
    pub fn valid_loss(&self) -> Option<f64> {
        self.manifest.valid_loss
    }

    /// Whether it is one of the checkpoints of the run folder `root`. It may be a link to elsewhere.
    pub fn is_in(&self, root: &Path) -> bool {
        let Ok(root) = root.canonicalize() else {
            return false;
        };
        let parents = [self.folder.parent().unwrap_or(&self.folder), &self.folder.join("..")];
        parents.iter().any(|parent| parent.canonicalize().is_ok_and(|parent| parent == root))
    }

    /// The merged config of the process that wrote it.
    pub fn config(&self) -> Result<serde_json::Value, Error> {
        let path = self.file(CONFIG)?;
        let text = fs::read(&path).map_err(|error| Error::model(&path, error))?;
        serde_json::from_slice(&text).map_err(|error| Error::model(&path, error))
    }

    /// Its own copy of the tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer, Error> {
        Ok(match self.manifest.files.contains_key(TOKENIZER) {
            true => Tokenizer::Json(self.file(TOKENIZER)?),
            false => Tokenizer::Bytes,
        })
    }

    /// What it keeps of the reference model, if it is of a DPO run that has one.
    pub fn reference(&self) -> Result<Option<Reference>, Error> {
        if !self.manifest.files.contains_key(REFERENCE) {
            return Ok(None);
        }
        let path = self.file(REFERENCE)?;
        let bytes = fs::read(&path).map_err(|error| Error::model(&path, error))?;
        Ok(Some(Reference::from_bytes(&bytes)))
    }

    pub(crate) fn weights(&self) -> Result<WeightFiles, Error> {
        let open = |name| {
            let path = self.file(name)?;
            Safetensors::open(&path).map_err(|error| Error::model(&path, error))
        };
        let frozen = self.frozen_checksum().map(|_| open(FROZEN)).transpose()?;
        Ok(WeightFiles { model: open(MODEL)?, frozen })
    }

    /// Before version 3, a frozen model is in one file with its adapters.
    pub(super) fn frozen_checksum(&self) -> Option<Checksum> {
        self.manifest.files.get(FROZEN).cloned()
    }

    /// The [name](neox_config::RuleConfig::name) of the update rule that trained it.
    pub fn rule(&self) -> &str {
        &self.manifest.optimizer.rule
    }

    /// Whether the parameter at `path` is trained, and stored in INT8.
    pub(crate) fn trains_in_int8(&self, path: &str) -> bool {
        let saved = self.manifest.optimizer.parameters.get(path).and_then(Option::as_ref);
        saved.is_some_and(|saved| saved.weights == WeightFormat::Int8)
    }

    /// Whether it has kept the optimizer's state.
    pub fn has_optimizer(&self) -> bool {
        self.manifest.files.contains_key(OPTIMIZER)
    }

    /// Replaces the optimizer's state, one tensor at a time.
    pub fn restore(&self, optimizer: Lowbit) -> Result<Lowbit, Error> {
        if !self.has_optimizer() {
            let problem = "it has no optimizer state, as its run set `no_save_optim`; to go on \
                           with a new optimizer, add --set no_load_optim=true, or give it to --from";
            return Err(Error::model(&self.folder, problem));
        }
        let path = self.file(OPTIMIZER)?;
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

    /// The path of a file that the manifest lists, once that has been verified.
    fn file(&self, name: &str) -> Result<PathBuf, BadFile> {
        let path = self.folder.join(name);
        if !self.verified.covers(name)
            && let Err(flaw) = self.manifest.files[name].verify(&path)
        {
            return Err(BadFile { path, flaw });
        }
        Ok(path)
    }
}

/// A checkpoint's weights.
pub(crate) struct WeightFiles {
    model: Safetensors,
    frozen: Option<Safetensors>,
}

impl WeightFiles {
    pub fn read(&self, name: &str) -> io::Result<Tensor> {
        let frozen = self.frozen.as_ref().filter(|file| file.dtype(name).is_some());
        frozen.unwrap_or(&self.model).read(name)
    }
}

fn is_deepspeeds(folder: &Path) -> bool {
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    !folder.join(MANIFEST).exists()
        && entries.any(|entry| entry.file_name().to_string_lossy().ends_with("_states.pt"))
}
