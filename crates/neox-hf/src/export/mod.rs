//! Writes a folder that transformers loads.

mod convert;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use neox_config::Model;
use neox_data::Tokenizer;
use serde_json::json;

use crate::shards::SAFETENSORS;
use crate::{Dtype, Error, Result, Tensor, TensorInfo};
use crate::{config, layout, tokenizer, write_safetensors};

/// A model to write as a `GPTNeoXForCausalLM` that computes the same function.
#[derive(Clone, Copy, Debug)]
pub struct Export<'a> {
    /// The network.
    pub model: &'a Model,
    /// The rows of its token table.
    pub vocab: usize,
    /// Its tokenizer.
    pub tokenizer: &'a Tokenizer,
    /// The type to write the weights in.
    pub dtype: Dtype,
}

impl Export<'_> {
    /// Fills the folder `to`, which must be new or empty. Files appear only once all are whole.
    ///
    /// `fetch` gives one of the model's tensors, by name and shape, in any float type.
    pub fn write<E: From<Error>>(
        &self,
        to: &Path,
        fetch: impl FnMut(&str, &[usize]) -> Result<Tensor, E>,
    ) -> Result<(), E> {
        let exported = convert::equivalent(self.model)?;
        let target = vacant(to)?;
        // A folder that is there already is kept: it may be a mount point, or someone's `.`.
        let existed = target.exists();
        let parent = target.parent().filter(|_| !existed).unwrap_or(&target);
        let draft = fs::create_dir_all(parent)
            .and_then(|()| tempfile::Builder::new().suffix(".partial").tempdir_in(parent))
            .map_err(Error::writing(to))?;

        for (name, text) in self.texts(&exported)? {
            write_text(&draft.path().join(name), &text).map_err(Error::writing(&to.join(name)))?;
        }
        match self.write_weights(&exported, &draft.path().join(SAFETENSORS), fetch) {
            Err(Fault::Disk(cause)) => Err(Error::writing(&to.join(SAFETENSORS))(cause))?,
            Err(Fault::Tensor(error)) => Err(error)?,
            Ok(()) => {}
        }
        let moved =
            if existed { move_files(draft.path(), &target) } else { fs::rename(&draft, &target) };
        Ok(moved.map_err(Error::writing(to))?)
    }

    fn texts(&self, exported: &Model) -> Result<Vec<(&'static str, String)>> {
        let eod = self.tokenizer.eod();
        let [bos, eos, pad] =
            ["bos_token", "eos_token", "pad_token"].map(|role| self.tokenizer.id_in_role(role));
        let config = config::write(exported, self.vocab, self.dtype, [bos, eos]);
        // Training ends documents with `eod`, whatever else the model has learnt to end with.
        let ends = if eos == eod { json!(eod) } else { json!([eos, eod]) };
        let generation = json!({ "bos_token_id": bos, "eos_token_id": ends, "pad_token_id": pad });
        let mut texts = vec![
            (config::FILE, format!("{config:#}\n")),
            ("generation_config.json", format!("{generation:#}\n")),
        ];
        texts.extend(tokenizer::files(self.tokenizer, exported.max_positions)?);
        Ok(texts)
    }

    fn write_weights<E: From<Error>>(
        &self,
        exported: &Model,
        path: &Path,
        mut fetch: impl FnMut(&str, &[usize]) -> Result<Tensor, E>,
    ) -> Result<(), Fault<E>> {
        let (tensors, dtype) = (layout::tensors(exported, self.vocab), self.dtype);
        let describe = |(name, shape): &(String, Vec<usize>)| TensorInfo {
            name: layout::stored_name(name),
            dtype,
            shape: shape.clone(),
        };
        write_safetensors(path, &tensors.iter().map(describe).collect::<Vec<_>>(), |index| {
            let (name, shape) = &tensors[index];
            let tensor = convert::tensor(self.model, name, shape, &mut fetch);
            let tensor = tensor.map_err(Fault::Tensor)?.cast(dtype);
            if !tensor.is_finite() {
                let problem = format!("it has a value that is not finite in {dtype}");
                return Err(Fault::Tensor(
                    Error::input(format!("tensor `{name}`"), problem).into(),
                ));
            }
            Ok(tensor.bytes)
        })
    }
}

enum Fault<E> {
    Disk(io::Error),
    Tensor(E),
}

impl<E> From<io::Error> for Fault<E> {
    fn from(error: io::Error) -> Self {
        Self::Disk(error)
    }
}

/// `to`, if it is an empty folder; its absolute path, which has a parent, if nothing is there.
fn vacant(to: &Path) -> Result<PathBuf> {
    let found = match fs::read_dir(to).map(|mut entries| entries.next().is_none()) {
        Ok(true) => Ok(to.to_owned()),
        Ok(false) => return Err(Error::file(to, "this folder is not empty; export to a new one")),
        Err(error) if error.kind() == io::ErrorKind::NotFound => std::path::absolute(to),
        Err(error) => Err(error),
    };
    found.map_err(|error| Error::file(to, format!("cannot export to this folder: {error}")))
}

/// The config goes last, since it is what makes a folder a model.
fn move_files(from: &Path, to: &Path) -> io::Result<()> {
    let names = fs::read_dir(from)?.map(|entry| Ok(entry?.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    if names.iter().any(|name| to.join(name).exists()) {
        return Err(io::ErrorKind::DirectoryNotEmpty.into());
    }
    names.sort_by_key(|name| name == config::FILE);
    names.iter().try_for_each(|name| fs::rename(from.join(name), to.join(name)))
}

fn write_text(path: &Path, text: &str) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()
}
