//! What there is to know of a family of models.

use neox_config::{Model, Part};
use serde_json::{Value, json};

use crate::Dtype;
use crate::config::keys::{Keys, Result, joined};
use crate::gguf::architecture::Architecture;

/// A causal language model of transformers.
#[derive(Debug)]
pub(crate) struct Family {
    pub model_type: &'static str,
    pub class: &'static str,
    /// What transformers takes for the keys that a config lacks.
    pub defaults: fn() -> Value,
    pub read: fn(Keys) -> Result<Model>,
    /// The keys for as much of a model as the family can express.
    pub write: fn(&Model) -> Value,
    pub names: Names,
    /// Whether its published models need the range of BF16, even those that are stored in FP32.
    pub overflows_fp16: bool,
    /// What llama.cpp runs it as.
    pub gguf: Architecture,
}

/// The paths of a family's layers.
#[derive(Debug)]
pub(crate) struct Names {
    /// Begins every path but the head's. A model that was saved without its head lacks it.
    pub prefix: &'static str,
    pub blocks: &'static str,
    pub head: &'static str,
    /// Our name and theirs, for the tables and norms whose names differ. Those in a block are
    /// relative to it.
    pub renamed: &'static [(&'static str, &'static str)],
    /// A block's linear layers, with their outputs in order; none if they are ours.
    pub linears: &'static [(&'static str, &'static [Part])],
    /// Whether their weights are `[inputs, outputs]`.
    pub is_transposed: bool,
}

impl Family {
    /// The network in `config`. Its `vocab_multiple` is the number of rows of its token table.
    pub fn describe(&self, config: &Value) -> Result<Model> {
        let keys = Keys { given: config, defaults: &(self.defaults)() };
        let Names { prefix, blocks, linears, .. } = self.names;
        let family = (!linears.is_empty()).then(|| neox_config::Family {
            model_type: self.model_type.to_owned(),
            blocks: format!("{prefix}{blocks}"),
            linears: linears.iter().map(|&(name, parts)| (name.into(), parts.into())).collect(),
        });
        Ok(Model {
            vocab_multiple: keys.width("vocab_size")?,
            tied_head: keys.flag("tie_word_embeddings")?,
            family,
            ..(self.read)(keys)?
        })
    }

    /// The config of `model`, in the spellings of transformers 4 and 5.
    pub fn config(&self, model: &Model, vocab: usize, dtype: Dtype) -> Value {
        joined([
            json!({ "architectures": [self.class], "model_type": self.model_type, "vocab_size": vocab }),
            (self.write)(model),
            json!({
                "tie_word_embeddings": model.tied_head,
                "use_cache": true,
                "dtype": dtype.to_string(),
                "torch_dtype": dtype.to_string(),
            }),
        ])
    }
}
