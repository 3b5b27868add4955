//! Finds a model's weight files, and lists their tensors without reading any.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use pytorch_reader::{DType, PytorchReader};

use crate::source::{Source, read_json};
use crate::{Dtype, Error, Result, Safetensors, Tensor};

pub(crate) const SAFETENSORS: &str = "model.safetensors";
pub(crate) const SAFETENSORS_INDEX: &str = "model.safetensors.index.json";
const PICKLE: &str = "pytorch_model.bin";
/// In transformers' order of choice.
pub(crate) const FORMS: [&str; 4] =
    [SAFETENSORS, SAFETENSORS_INDEX, PICKLE, "pytorch_model.bin.index.json"];
const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// A tensor that is still on the disk.
#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub file: PathBuf,
    pub name: String,
    /// If it is no type that a weight may have, the file's name for it.
    dtype: Result<Dtype, String>,
    pub shape: Vec<usize>,
    place: Place,
}

#[derive(Clone, Debug)]
enum Place {
    Safetensors(Arc<Safetensors>),
    Pickle(pytorch_reader::Tensor),
}

impl Stored {
    pub fn dtype(&self) -> Result<Dtype> {
        let refuse = |name| self.error(format!("is {name}; neox8 reads F32, F16 and BF16"));
        self.dtype.clone().map_err(refuse)
    }

    pub fn read(&self) -> Result<Tensor> {
        let (dtype, shape) = (self.dtype()?, self.shape.clone());
        let tensor = match &self.place {
            Place::Safetensors(file) => file.read(&self.name),
            Place::Pickle(tensor) => tensor.read().map(|bytes| Tensor { dtype, shape, bytes }),
        };
        tensor.map_err(|error| Error::file(&self.file, error))
    }

    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::file(&self.file, format!("tensor `{}` {problem}", self.name))
    }
}

/// Every tensor of the first form of weights that the model has.
pub(crate) fn list(source: &Source) -> Result<Vec<Stored>> {
    let Some((name, path)) = source.first(&FORMS)? else {
        let problem = format!("it has no {SAFETENSORS} and no {PICKLE}, whole or in shards");
        return Err(Error::input(source, problem));
    };
    let files = if name.ends_with(".json") { shards(source, &path)? } else { vec![path] };
    let list = if name.starts_with(SAFETENSORS) { list_safetensors } else { list_pickle };
    let mut tensors = Vec::new();
    for file in files {
        tensors.extend(list(&file).map_err(|error| lfs_pointer(&file).unwrap_or(error))?);
    }
    Ok(tensors)
}

fn shards(source: &Source, index: &Path) -> Result<Vec<PathBuf>> {
    let json = read_json(index)?;
    let map = json["weight_map"].as_object().filter(|map| !map.is_empty());
    let map = map.ok_or_else(|| Error::file(index, "it has no `weight_map`"))?;
    let inside =
        |name: &&str| Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    let names = map.values().map(|value| {
        value.as_str().filter(inside).ok_or_else(|| {
            Error::file(index, format!("the shard {value} is not a file in the model's folder"))
        })
    });
    let names = names.collect::<Result<BTreeSet<_>>>()?;
    names.into_iter().map(|name| source.require(name)).collect()
}

fn list_safetensors(path: &Path) -> Result<Vec<Stored>> {
    let file = Arc::new(Safetensors::open(path).map_err(|error| Error::file(path, error))?);
    let describe = |name: String| {
        let info = file.header.info(&name)?;
        let dtype = file.dtype(&name).filter(|dtype| dtype.is_float());
        Some(Stored {
            file: path.to_owned(),
            dtype: dtype.ok_or_else(|| info.dtype.to_string()),
            shape: info.shape.clone(),
            place: Place::Safetensors(file.clone()),
            name,
        })
    };
    Ok(file.names().into_iter().filter_map(describe).collect())
}

/// The reader interprets the pickle as data, and calls nothing that it names.
fn list_pickle(path: &Path) -> Result<Vec<Stored>> {
    let reader = PytorchReader::new(path).map_err(|error| Error::file(path, error))?;
    let describe = |(name, tensor): (String, pytorch_reader::Tensor)| Stored {
        file: path.to_owned(),
        name,
        dtype: match tensor.dtype() {
            DType::F32 => Ok(Dtype::F32),
            DType::F16 => Ok(Dtype::F16),
            DType::BF16 => Ok(Dtype::BF16),
            other => Err(format!("{other:?}")),
        },
        shape: tensor.shape().to_vec(),
        place: Place::Pickle(tensor),
    };
    Ok(reader.into_tensors().into_iter().map(describe).collect())
}

/// The error for what `git clone` leaves in place of the weights when Git LFS is not installed.
fn lfs_pointer(path: &Path) -> Option<Error> {
    let mut start = [0; LFS_POINTER.len()];
    File::open(path).ok()?.read_exact(&mut start).ok()?;
    (start == LFS_POINTER)
        .then(|| Error::file(path, "this is a Git LFS pointer, not weights; run `git lfs pull`"))
}
