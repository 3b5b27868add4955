//! A published model, opened no further than its user needs.

use std::fmt;
use std::path::Path;

use neox_config::Model;
use neox_data::{Hub, Tokenizer};

use crate::families::{self, Family};
use crate::source::{Source, read_json};
use crate::{Dtype, Error, Result, Weights, config, shards, tokenizer};

/// A model of transformers in a folder or on the hub. Opening it reads `config.json` alone.
pub struct HfModel {
    source: Source,
    family: &'static Family,
    model: Model,
    declared_dtype: Option<Dtype>,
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
        let (json, place) =
            (read_json(&source.require(config::FILE)?)?, format!("{} of {source}", config::FILE));
        let refuse = |problem: String| Error::input(&place, problem);
        let family = families::of_config(&json).map_err(refuse)?;
        let model = family.describe(&json).map_err(refuse)?;
        model.check_unkeyed().map_err(refuse)?;
        let declared = json.get("dtype").filter(|it| !it.is_null()).unwrap_or(&json["torch_dtype"]);
        let declared_dtype = [Dtype::F32, Dtype::F16, Dtype::BF16]
            .into_iter()
            .find(|it| *declared == it.to_string());
        Ok(Self { source, family, model, declared_dtype })
    }

    /// The type that `config.json` says the weights have, if it says.
    pub fn declared_dtype(&self) -> Option<Dtype> {
        self.declared_dtype
    }

    /// Whether [`weights`](Self::weights) finds files without a download.
    pub fn has_local_weights(&self) -> bool {
        matches!(self.source, Source::Folder(_))
            && matches!(self.source.first(&shards::FORMS), Ok(Some(_)))
    }

    /// Whether its config or its family says that it was trained in BF16.
    pub fn may_overflow_fp16(&self) -> bool {
        self.declared_dtype == Some(Dtype::BF16) || self.family.overflows_fp16
    }

    /// Its name on the hub, unless it is a folder.
    pub fn hub_name(&self) -> Option<&str> {
        if let Source::Hub { repo, .. } = &self.source { Some(repo) } else { None }
    }

    /// The network. Its `vocab_multiple` is the number of rows, so that it pads to exactly those.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The rows of the token table, padding included.
    pub fn vocab(&self) -> usize {
        self.model.vocab_multiple
    }

    /// The model's tokenizer as a config would name it, if it has one.
    pub fn tokenizer_source(&self) -> Result<Option<neox_config::Tokenizer>> {
        tokenizer::locate(&self.source)
    }

    /// The model's own tokenizer.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let tokenizer = tokenizer::read(&self.source)?;
        let (tokens, rows) = (tokenizer.vocab_size(), self.vocab());
        if tokens > rows {
            let problem = format!("its tokenizer has {tokens} ids, but `vocab_size` is {rows}");
            return Err(Error::input(&self.source, problem));
        }
        Ok(tokenizer)
    }

    /// Downloads the weights if need be, and checks every tensor's name, type and shape.
    pub fn weights(&self) -> Result<Weights> {
        Weights::open(&self.source, &self.family.names, &self.model, self.vocab())
    }
}

impl fmt::Debug for HfModel {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "HfModel({})", self.source)
    }
}
