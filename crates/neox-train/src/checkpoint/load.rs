//! Finds the checkpoint to resume from, verifies it, and restores a trainer from it.

use std::path::{Path, PathBuf};
use std::{fs, io};

use burn::module::Param;
use burn::tensor::Tensor;
use burn_lowbit::{ParameterMapper, map_parameters};

use super::manifest::{Checksum, FORMAT_VERSION, Manifest};
use super::tensors::Reader;
use super::{LATEST, MANIFEST, MODEL, OPTIMIZER, step_folders};
use crate::{Error, Trainer};

/// A checkpoint whose files match their checksums.
pub(crate) struct Checkpoint {
    pub folder: PathBuf,
    pub(super) manifest: Manifest,
}

impl Checkpoint {
    /// The checkpoint that `root` is, or that its `latest` names; without `latest`, its highest.
    pub fn newest(root: &Path) -> Result<Option<Self>, Error> {
        if root.join(MANIFEST).is_file() {
            return Self::open(root.to_owned()).map(Some);
        }
        let pointer = root.join(LATEST);
        let folder = match fs::read_to_string(&pointer) {
            Ok(name) => Some(root.join(name.trim())),
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                ) =>
            {
                if root.is_file() {
                    return Err(Error::checkpoint(root, "it is a file, and a run needs a folder"));
                }
                step_folders(root).pop().map(|(_, folder)| folder)
            }
            Err(error) => return Err(Error::checkpoint(&pointer, error)),
        };
        folder.map(Self::open).transpose()
    }

    fn open(folder: PathBuf) -> Result<Self, Error> {
        let path = folder.join(MANIFEST);
        if folder.is_dir() && !path.exists() {
            let problem =
                format!("it has no {MANIFEST}; neox8 cannot read DeepSpeed's checkpoints");
            return Err(Error::checkpoint(&folder, problem));
        }
        let text = fs::read(&path).map_err(|error| Error::checkpoint(&path, error))?;
        let json: serde_json::Value =
            serde_json::from_slice(&text).map_err(|error| Error::checkpoint(&path, error))?;
        let version = &json["format_version"];
        if *version != FORMAT_VERSION {
            return Err(Error::checkpoint(
                &path,
                format!("its format version is {version}, and this neox8 reads {FORMAT_VERSION}"),
            ));
        }
        let manifest: Manifest =
            serde_json::from_value(json).map_err(|error| Error::checkpoint(&path, error))?;
        for name in [MODEL, OPTIMIZER] {
            let file = folder.join(name);
            let actual = Checksum::of(&file).map_err(|error| Error::checkpoint(&file, error))?;
            if manifest.files.get(name) != Some(&actual) {
                let problem = format!(
                    "it does not match its checksum; name an earlier checkpoint in `{LATEST}` to resume from that"
                );
                return Err(Error::checkpoint(&file, problem));
            }
        }
        Ok(Self { folder, manifest })
    }

    /// Steps done, and how many of the last were skipped.
    pub fn position(&self) -> (u64, u32) {
        (self.manifest.step, self.manifest.skips_in_a_row)
    }

    /// Whether it is one of the checkpoints of the run folder `root`.
    pub fn is_in(&self, root: &Path) -> bool {
        matches!((self.folder.join("..").canonicalize(), root.canonicalize()), (Ok(parent), Ok(root)) if parent == root)
    }

    /// Replaces the trainer's weights and optimizer state, one tensor at a time.
    pub fn restore(&self, mut trainer: Trainer) -> Result<Trainer, Error> {
        let path = self.folder.join(MODEL);
        let reader = Reader::open(&path).map_err(|error| Error::checkpoint(&path, error))?;
        let mut weights = Weights { reader, fault: None };
        trainer.model = map_parameters(trainer.model, &mut weights);
        if let Some(fault) = weights.fault {
            return Err(Error::checkpoint(&path, fault));
        }

        let path = self.folder.join(OPTIMIZER);
        let mut reader = Reader::open(&path).map_err(|error| Error::checkpoint(&path, error))?;
        let mut fault = None;
        let fetch =
            |name: &str| reader.read(name).map_err(|error| fault = Some(error.to_string())).ok();
        trainer.optimizer = (trainer.optimizer.restore(&self.manifest.optimizer, fetch))
            .map_err(|error| Error::checkpoint(&path, fault.unwrap_or(error.to_string())))?;
        Ok(trainer)
    }
}

struct Weights {
    reader: Reader,
    /// The first thing that went wrong; a mapper cannot return it.
    fault: Option<String>,
}

impl ParameterMapper for Weights {
    fn map<const D: usize>(&mut self, path: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let fault = match self.reader.read(path) {
            Ok(data) if *data.shape() == param.shape() && data.dtype() == param.dtype() => {
                return param.map(|old| {
                    Tensor::from_data(data, (&old.device(), old.dtype())).require_grad()
                });
            }
            Ok(_) => format!("tensor `{path}` should be {:?} {:?}", param.dtype(), param.dims()),
            Err(error) => error.to_string(),
        };
        self.fault.get_or_insert(fault);
        param
    }
}
