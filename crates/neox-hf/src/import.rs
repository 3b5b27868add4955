//! A published model, opened no further than its user needs.

use std::fmt;
use std::path::Path;

use neox_config::Model;
use neox_data::{Hub, Tokenizer};

use crate::source::{Source, read_json};
use crate::{Error, Result, Weights, config, tokenizer};

/// A `GPTNeoXForCausalLM` in a folder or on the hub. Opening it reads `config.json` alone.
pub struct HfModel {
    source: Source,
    model: Model,
    vocab: usize,
}

impl HfModel {
    /// Whether `folder` has the `config.json` that every such model has.
    pub fn is_in(folder: &Path) -> bool {
        folder.join(config::FILE).is_file()
    }

    /// Opens a folder that transformers' `save_pretrained` or an [`Export`](crate::Export) wrote.
    pub fn from_folder(folder: &Path) -> Result<Self> {
        Self::open(Source::Folder(folder.to_owned()))
    }

    /// Opens `owner/model` at a branch, a tag or a commit. [`Hub::from_env`] lists the settings.
    pub fn from_hub(repo: &str, revision: &str) -> Result<Self> {
        let hub = Box::new(Hub::from_env()?);
        Self::open(Source::Hub { hub, repo: repo.to_owned(), revision: revision.to_owned() })
    }

    fn open(source: Source) -> Result<Self> {
        let (model, vocab) = config::read(&read_json(&source.require(config::FILE)?)?)
            .map_err(|problem| Error::input(format!("{} of {source}", config::FILE), problem))?;
        Ok(Self { source, model, vocab })
    }

    /// The network. Its `vocab_multiple` is the number of rows, so that it pads to exactly those.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The rows of the token table, padding included.
    pub fn vocab(&self) -> usize {
        self.vocab
    }

    /// The model's tokenizer as a config would name it, if it has one.
    pub fn tokenizer_source(&self) -> Result<Option<neox_config::Tokenizer>> {
        tokenizer::locate(&self.source)
    }

    /// The model's own tokenizer, from `tokenizer.json`, or else `vocab.json` and `merges.txt`.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let tokenizer = tokenizer::read(&self.source)?;
        let (tokens, rows) = (tokenizer.vocab_size(), self.vocab);
        if tokens > rows {
            let problem = format!("its tokenizer has {tokens} ids, but `vocab_size` is {rows}");
            return Err(Error::input(&self.source, problem));
        }
        Ok(tokenizer)
    }

    /// Downloads the weights if need be, and checks every tensor's name, type and shape.
    pub fn weights(&self) -> Result<Weights> {
        Weights::open(&self.source, &self.model, self.vocab)
    }
}

impl fmt::Debug for HfModel {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "HfModel({})", self.source)
    }
}
