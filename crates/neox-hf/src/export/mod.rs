//! Writes a folder that transformers loads.

mod adapter;
mod convert;
mod draft;
mod folder;

use std::path::Path;

use neox_config::{Model, Parameter};
use neox_data::Tokenizer;
use serde_json::Value;

use crate::shards::SAFETENSORS;
use crate::{Dtype, Error, Result, Tensor, TensorInfo};
use crate::{config, layout, tokenizer};
pub use adapter::AdapterExport;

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
    /// `fetch` gives one of the model's parameters, in any float type.
    pub fn write<E: From<Error>>(
        &self,
        to: &Path,
        mut fetch: impl FnMut(&Parameter) -> Result<Tensor, E>,
    ) -> Result<(), E> {
        let exported = convert::equivalent(self.model)?;
        let tensors: Vec<_> = exported.parameters(self.vocab).collect();
        let describe = |Parameter { path, shape, .. }: &Parameter| TensorInfo {
            name: layout::stored_name(path),
            dtype: self.dtype,
            shape: shape.clone(),
        };
        let infos: Vec<_> = tensors.iter().map(describe).collect();
        folder::write(to, &self.texts(&exported)?, (SAFETENSORS, &infos), |index| {
            convert::tensor(self.model, self.vocab, &tensors[index], &mut fetch)
        })
    }

    fn texts(&self, exported: &Model) -> Result<Vec<(&'static str, String)>> {
        let [token_ids, generation] = tokenizer::configs(self.tokenizer);
        let mut config = config::write(exported, self.vocab, self.dtype);
        token_ids.into_iter().for_each(|(key, id)| config[key] = id);
        let generation = Value::Object(generation);
        let mut texts = vec![
            (config::FILE, format!("{config:#}\n")),
            ("generation_config.json", format!("{generation:#}\n")),
        ];
        texts.extend(tokenizer::files(self.tokenizer, exported.max_positions)?);
        Ok(texts)
    }
}
