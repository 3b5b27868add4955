//! Writes a folder that transformers loads.

mod adapter;
pub(crate) mod convert;
pub(crate) mod draft;
pub(crate) mod equivalent;
mod folder;
mod shards;

use std::path::Path;

use neox_config::{Model, Parameter};
use neox_data::Tokenizer;
use serde_json::Value;

use crate::layout::Piece;
use crate::{Dtype, Error, Result, Tensor, TensorInfo, config, tokenizer};
pub use adapter::AdapterExport;
use convert::Exported;

/// The name of a model card.
const CARD: &str = "README.md";

/// Refuses a model that [`Export`] would.
pub fn check_exportable(model: &Model) -> Result<()> {
    equivalent::find(model).map(drop)
}

/// A model to write in the family that it came from, or else in the first that computes the same
/// function.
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
    /// Weights of more bytes than this go to several files.
    pub shard_bytes: u64,
    /// Its model card, in Markdown.
    pub card: &'a str,
}

impl Export<'_> {
    /// Fills the folder `to`, which must be new or empty, and returns transformers' class for it. Files
    /// appear only once all are whole.
    ///
    /// `fetch` gives one of the model's parameters, in any float type.
    pub fn write<E: From<Error>>(
        &self,
        to: &Path,
        mut fetch: impl FnMut(&Parameter) -> Result<Tensor, E>,
    ) -> Result<&'static str, E> {
        let mut exported = Exported::new(self.model, self.vocab)?;
        let describe = |(Piece { name, shape, .. }, _): &(Piece, _)| TensorInfo {
            name: name.clone(),
            dtype: self.dtype,
            shape: shape.clone(),
        };
        let infos: Vec<_> = exported.tensors.iter().map(describe).collect();
        let (shards, mut texts) =
            (shards::divide(&infos, self.shard_bytes), self.texts(&exported)?);
        texts.extend(shards::index(&infos, &shards));
        folder::write(to, &texts, (&shards, &infos), |index| exported.tensor(index, &mut fetch))?;
        Ok(exported.family.class)
    }

    fn texts(
        &self,
        Exported { family, model, .. }: &Exported,
    ) -> Result<Vec<(&'static str, String)>> {
        let [token_ids, generation] = tokenizer::configs(self.tokenizer);
        let mut config = family.config(model, self.vocab, self.dtype);
        // Left out, it would be the family's default, which may lie past this model's table.
        config["pad_token_id"] = Value::Null;
        token_ids.into_iter().for_each(|(key, id)| config[key] = id);
        let generation = Value::Object(generation);
        let mut texts = vec![
            (config::FILE, format!("{config:#}\n")),
            ("generation_config.json", format!("{generation:#}\n")),
            (CARD, self.card.to_owned()),
        ];
        texts.extend(tokenizer::files(self.tokenizer, model.max_positions)?);
        Ok(texts)
    }
}
