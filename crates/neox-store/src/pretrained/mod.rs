//! A trained model, wherever it is kept.

mod weights;

pub use weights::computes_in;

use std::cell::OnceCell;
use std::fs;
use std::path::{Component, Path};

use neox_config::{Base, Config, Frozen, Model, Positions};
use neox_data::{CONVENTION_FILES, Conventions, Hub, PromptForm, Tokenizer};
use neox_hf::HfModel;

use crate::Error;
use crate::checkpoint::{Checkpoint, Needs, WeightFiles};

/// A run folder, one checkpoint, a Hugging Face folder or a model on the hub.
///
/// Opening verifies as much of a checkpoint as its caller needs. Of any other model it
/// reads only the description; the weights are downloaded when first asked for.
pub struct Pretrained {
    name: String,
    source: Source,
}

enum Source {
    Checkpoint(Box<Checkpoint>, OnceCell<Box<WeightFiles>>),
    Hf(Box<HfModel>, OnceCell<neox_hf::Weights>),
}

impl Pretrained {
    /// A folder of that name wins over the hub, where `name@revision` names a revision too.
    pub fn open(base: &Base, needs: Needs) -> Result<Self, Error> {
        let base = &with_revision_apart(base);
        let Base { name, revision, step } = base;
        let path = Path::new(name);
        let refuse = |problem: &str| Err(Error::model(path, problem));
        if path.is_file() {
            return refuse("it is a file; name the folder that holds the model");
        } else if path.is_dir() && revision.is_some() {
            return refuse("it is a folder, and only a model on the hub has revisions");
        } else if path.is_dir()
            && (step.is_none() || !HfModel::is_in(path))
            && let Some(checkpoint) = Checkpoint::find_model(path, *step, needs)?
        {
            return Ok(Self::from_checkpoint(checkpoint));
        }
        let is_on_hub = !path.is_dir()
            && is_hub_name(name)
            && (revision.is_some() || !starts_in_a_folder(path));
        let model = if !is_on_hub && !path.is_dir() {
            return refuse("there is no such folder");
        } else if !is_on_hub && !HfModel::is_in(path) {
            return refuse("it holds no checkpoint, and no config.json of transformers");
        } else if step.is_some() {
            return refuse("only a run folder has steps to choose from");
        } else if is_on_hub {
            from_hub(name, revision.as_deref())?
        } else {
            HfModel::from_folder(path)?
        };
        Ok(Self { name: base.to_string(), source: Source::Hf(Box::new(model), OnceCell::new()) })
    }

    /// The model in a checkpoint that has been found already.
    pub fn from_checkpoint(checkpoint: Checkpoint) -> Self {
        let name = checkpoint.folder.display().to_string();
        Self { name, source: Source::Checkpoint(Box::new(checkpoint), OnceCell::new()) }
    }

    /// Its checkpoint, unless it is a model of transformers.
    pub fn checkpoint(&self) -> Option<&Checkpoint> {
        match &self.source {
            Source::Checkpoint(checkpoint, _) => Some(checkpoint),
            Source::Hf(..) => None,
        }
    }

    /// What messages call it: the checkpoint's folder, or the name that it was opened by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its name on the hub, if it came from there.
    pub fn hub_name(&self) -> Option<&str> {
        if let Source::Hf(model, _) = &self.source { model.hub_name() } else { None }
    }

    /// Lines for the user, on which of a run's checkpoints this is, unless it is simply the newest.
    pub fn notes(&self) -> &[String] {
        self.checkpoint().map_or(&[], |checkpoint| &checkpoint.notes)
    }

    /// The shape of the network.
    pub fn model(&self) -> &Model {
        match &self.source {
            Source::Checkpoint(checkpoint, _) => &checkpoint.description().model,
            Source::Hf(model, _) => model.model(),
        }
    }

    /// The rows of the token table, which may be more than the tokenizer has entries.
    pub fn vocab(&self) -> usize {
        match &self.source {
            Source::Checkpoint(checkpoint, _) => checkpoint.description().vocab,
            Source::Hf(model, _) => model.vocab(),
        }
    }

    /// The length of the samples that it was trained on. Only a checkpoint records that.
    pub fn seq_length(&self) -> Option<usize> {
        Some(self.checkpoint()?.description().batch.seq_length)
    }

    /// The longest text that it has learnt to read, if that is less than its positions allow.
    ///
    /// A fine-tune also knows what its base did, and ALiBi is made to go past its training.
    pub fn learnt_length(&self) -> Option<usize> {
        let (model, is_tuned) = (self.model(), self.checkpoint()?.description().base.is_some());
        let is_bound = !is_tuned && model.positions != Positions::Alibi;
        self.seq_length().filter(|&length| is_bound && length < model.max_positions)
    }

    /// The tokenizer that it was trained with.
    pub fn tokenizer(&self) -> Result<Tokenizer, Error> {
        match &self.source {
            Source::Checkpoint(checkpoint, _) => open_tokenizer(&checkpoint.tokenizer()?)
                .map_err(|error| Error::model(&checkpoint.folder, error)),
            Source::Hf(model, _) => Ok(model.tokenizer()?),
        }
    }

    /// The form in which to prompt it, given its [tokenizer](Self::tokenizer).
    pub fn prompt_form(&self, tokenizer: &Tokenizer) -> PromptForm {
        match self.checkpoint() {
            Some(checkpoint) => checkpoint.description().prompt_form(tokenizer),
            None => PromptForm::of_export(tokenizer),
        }
    }

    /// Where its tokenizer is, if the model comes with one.
    pub fn tokenizer_source(&self) -> Result<Option<neox_config::Tokenizer>, Error> {
        match &self.source {
            Source::Checkpoint(checkpoint, _) => checkpoint.tokenizer().map(Some),
            Source::Hf(model, _) => Ok(model.tokenizer_source()?),
        }
    }

    /// For a fine-tune whose checkpoint holds only part of what its base's files say of the
    /// tokenizer, as the first release's do: that base, if it is at hand and has the same ids.
    pub fn base_with_fuller_tokenizer(&self) -> Result<Option<Self>, Error> {
        let Some(checkpoint) = self.checkpoint() else { return Ok(None) };
        let conventions = fs::read(checkpoint.folder.join(CONVENTION_FILES[0])).unwrap_or_default();
        let is_whole = serde_json::from_slice::<Conventions>(&conventions)
            .is_ok_and(|conventions| conventions.contains_key("tokenizer_class"));
        let base = checkpoint.description().base.as_ref().filter(|_| !is_whole);
        let Some(Ok(base)) = base.map(|base| Self::open(base, Needs::Description)) else {
            return Ok(None);
        };
        let stored = self.tokenizer()?;
        let is_fuller = matches!(base.source, Source::Hf(..))
            && base.vocab() == self.vocab()
            && base.tokenizer().is_ok_and(|tokenizer| tokenizer.corrects(&stored));
        Ok(is_fuller.then_some(base))
    }

    /// Refuses a config that contradicts the model. The notes name keys that give way to it.
    pub fn check(&self, config: &Config) -> Result<Vec<String>, Error> {
        Ok(config.with_model(&self.name, self.model(), self.vocab(), None)?.model()?.1)
    }

    /// For the checkpoint of a fine-tune, the model that it started from.
    pub fn base(&self) -> Option<Base> {
        self.checkpoint()?.description().base.as_ref().map(with_revision_apart)
    }

    /// For the checkpoint of a LoRA run, how its weights are stored.
    pub fn frozen(&self) -> Option<&Frozen> {
        self.checkpoint()?.description().frozen.as_ref()
    }
}

/// Loads, or downloads, the tokenizer that a config or a flag names.
pub fn open_tokenizer(source: &neox_config::Tokenizer) -> Result<Tokenizer, neox_data::Error> {
    match source {
        neox_config::Tokenizer::Gpt2 { vocab, merges } => Tokenizer::from_gpt2_files(vocab, merges),
        neox_config::Tokenizer::Json(path) => Tokenizer::from_json_file(path),
        neox_config::Tokenizer::SentencePiece(path) => Tokenizer::from_sentencepiece_file(path),
        neox_config::Tokenizer::SentencePieceFolder(folder) => {
            Tokenizer::from_sentencepiece_folder(folder)
        }
        neox_config::Tokenizer::Tiktoken(name) => Tokenizer::from_tiktoken(name),
        neox_config::Tokenizer::Hub(name) => Tokenizer::from_hub(&Hub::from_env()?, name),
        neox_config::Tokenizer::Bytes => Ok(Tokenizer::bytes()),
    }
}

/// `base`, with a revision that is written as `name@revision` in its own field.
pub fn with_revision_apart(base: &Base) -> Base {
    match (base.name.split_once('@'), &base.revision) {
        (Some((repo, revision)), None) if is_hub_name(repo) && !Path::new(&base.name).exists() => {
            Base { name: repo.to_owned(), revision: Some(revision.to_owned()), step: base.step }
        }
        _ => base.clone(),
    }
}

fn from_hub(name: &str, revision: Option<&str>) -> Result<HfModel, Error> {
    HfModel::from_hub(name, revision.unwrap_or("main")).map_err(|error| match error {
        // The name may have been meant as a path.
        neox_hf::Error::Data(cause) if revision.is_none() && cause.is_bad_input() => {
            Error::model(Path::new(name), format!("there is no such folder, and {cause}"))
        }
        error => error.into(),
    })
}

/// `model` or `owner/model`.
fn is_hub_name(name: &str) -> bool {
    let is_word = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_word)
}

/// Beside a folder `runs`, `runs/mnie` is a slip of the hand and not a name on the hub.
fn starts_in_a_folder(path: &Path) -> bool {
    matches!(path.components().next(), Some(Component::Normal(first)) if Path::new(first).is_dir())
}
