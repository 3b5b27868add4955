//! Merged keys, and where each came from.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;

use serde_json::{Map, Value};

use crate::keys::{MAX_LEN, former_name};
use crate::{Base, Error, Model, Survey, yaml};

/// Merged GPT-NeoX keys. They are checked by [`Config::run`], not on loading.
#[derive(Clone, Debug, Default)]
pub struct Config {
    pub(crate) values: Map<String, Value>,
    /// By dotted key. A nested key without an entry came with its block.
    pub(crate) sources: BTreeMap<String, Source>,
    pub(crate) files: Vec<String>,
    pub(crate) recipe: Option<Recipe>,
    /// The dotted keys that `--set` has set or removed, which a recipe must leave so.
    pub(crate) assigned: BTreeSet<String>,
    /// The dotted keys that a file has just as its recipe does, and so leaves to that.
    pub(crate) repeated: BTreeSet<String>,
    pub(crate) fit: Option<Fit>,
    pub(crate) merge_notes: Vec<String>,
    /// The model that `--from` names.
    pub(crate) from: Option<Base>,
    /// Whether the run that is resumed began from such a model, which need not be named again.
    pub(crate) began_from_base: bool,
    pub(crate) inherited: Option<Inherited>,
    pub(crate) survey: Survey,
    /// The processes that were started; one if unset.
    pub(crate) ranks: Option<NonZeroU32>,
    /// Those of the run's checkpoint, if it resumes.
    pub(crate) batch_ranks: Option<u64>,
    /// What that checkpoint's token table is padded to a multiple of.
    pub(crate) vocab_multiple: Option<usize>,
    /// Whether the run that is resumed took no notice of `fp16.type`.
    pub(crate) began_in_fp16: bool,
    pub(crate) auto_precision: AutoPrecision,
}

/// Keys that apply where no others do.
#[derive(Clone, Debug)]
pub(crate) struct Recipe {
    pub name: String,
    /// By dotted key.
    pub keys: BTreeMap<String, Value>,
    /// Whether `--from` has brought it, and nothing has named it.
    pub is_implied: bool,
}

/// What `auto` comes to for the micro batch and for `checkpoint_activations`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fit {
    /// Samples in one forward pass.
    pub micro: usize,
    /// The layers whose activations are recomputed.
    pub recomputed: usize,
}

/// What `fp16.enabled: auto` comes to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AutoPrecision {
    /// For most models.
    #[default]
    Fp16,
    /// For one that is stored in BF16, and for random weights where it is fastest.
    Bf16,
    /// Where the device lacks the type that the model needs.
    Fp32,
}

/// The model that a config was completed from.
#[derive(Clone, Debug)]
pub(crate) struct Inherited {
    pub name: String,
    pub model: Model,
    pub vocab: usize,
}

/// What set a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    /// The recipe of this name.
    Recipe(String),
    File(String),
    Flag(&'static str),
    Set,
    /// The trained model of this name.
    Model(String),
}

impl Source {
    pub(crate) fn describe(&self, key: &str) -> String {
        let key = yaml::shorten(key, MAX_LEN);
        match self {
            Self::Recipe(name) => format!("`{key}` of the {name} recipe"),
            Self::File(file) => format!("`{key}` in {file}"),
            Self::Flag(flag) => (*flag).to_owned(),
            Self::Set => format!("--set {key}"),
            Self::Model(name) => format!("`{key}` of {name}"),
        }
    }

    pub(crate) fn error(&self, key: &str, problem: impl ToString) -> Error {
        Error::input(self.describe(key), problem)
    }
}

impl Config {
    /// This config, knowing what its data says of it.
    pub fn with_survey(&self, survey: Survey) -> Self {
        Self { survey, ..self.clone() }
    }

    /// This config for a run in `ranks` processes. Unless `global_num_gpus` is set, their number
    /// takes its place in the batch arithmetic, as in GPT-NeoX.
    pub fn with_ranks(&self, ranks: NonZeroU32) -> Self {
        Self { ranks: Some(ranks), ..self.clone() }
    }

    /// This config for a run that began with these [`batch_ranks`](crate::Parallel::batch_ranks),
    /// and so keeps its global batch on any number of processes. `global_num_gpus` still wins.
    pub fn with_batch_ranks(&self, batch_ranks: u64) -> Self {
        Self { batch_ranks: Some(batch_ranks), ..self.clone() }
    }

    /// This config for a run whose token table is padded to a multiple of this, whatever its
    /// `model_parallel_size` is now.
    pub fn with_vocab_multiple(&self, multiple: usize) -> Self {
        Self { vocab_multiple: Some(multiple), ..self.clone() }
    }

    /// This config for a run that has FP16 weights, and was `saved` with this
    /// [config](Config::to_json). Where that had the same `fp16.type`, the weights stay as they are.
    pub fn with_fp16_weights(&self, saved: &Value) -> Self {
        Self {
            began_in_fp16: self.get("fp16.type") == Some(&saved["fp16"]["type"]),
            ..self.clone()
        }
    }

    /// Whether `fp16.enabled` is `auto`, and no other key names a precision.
    pub fn has_auto_precision(&self) -> bool {
        let is_named =
            self.is_set("precision") || self.is_set("fp16.type") || self.is_on("bf16.enabled");
        self.is_auto("fp16.enabled") && !is_named
    }

    /// Whether the micro batch is `auto`, and does not follow from the accumulation.
    pub fn has_auto_micro_batch(&self) -> bool {
        self.is_auto("train_micro_batch_size_per_gpu")
            && !self.is_set("gradient_accumulation_steps")
    }

    /// Whether a dotted key is `auto`.
    pub fn is_auto(&self, key: &str) -> bool {
        self.is_word(key, "auto")
    }

    pub(crate) fn is_word(&self, key: &str, word: &str) -> bool {
        self.get(key).and_then(Value::as_str).is_some_and(|it| it.eq_ignore_ascii_case(word))
    }

    /// This config, with `fit` for those of its two keys that are `auto`. Without one, they come to
    /// a replica's whole share of a step, and no recomputation.
    pub fn with_fit(&self, fit: Fit) -> Self {
        Self { fit: Some(fit), ..self.clone() }
    }

    /// What it has been [given](Self::with_fit).
    pub fn fit(&self) -> Option<Fit> {
        self.fit
    }

    /// This config, with what [that](Self::has_auto_precision) comes to.
    pub fn with_auto_precision(&self, auto_precision: AutoPrecision) -> Self {
        Self { auto_precision, ..self.clone() }
    }

    /// The merged keys, overrides included: a config that resolves to the same run.
    pub fn to_json(&self) -> Value {
        Value::Object(self.values.clone())
    }

    /// Names a dotted key as the user set it, for the start of a message:
    /// ``"`data_path` in local_setup.yml"``, `"--set data_path"` or `"--data"`.
    pub fn origin(&self, key: &str) -> String {
        match self.source(key) {
            Some(source) => source.describe(key),
            None => format!("`{key}` (not set in {})", self.files()),
        }
    }

    /// As [`Config::origin`], for the flag or key that names the model to fine-tune.
    pub fn base_origin(&self) -> String {
        if self.from.is_some() { "--from".to_owned() } else { self.origin("load") }
    }

    pub(crate) fn merge(&mut self, file: &str, keys: Map<String, Value>) -> Result<(), Error> {
        let source = Source::File(file.to_owned());
        for (spelling, value) in keys {
            let key = spelling.replace('-', "_");
            if let (Some(old), Some(earlier)) = (self.values.get(&key), self.sources.get(&key)) {
                let first = earlier.describe(&key);
                // Upstream looks for a repeat before it replaces dashes, and its Pythia overlay
                // relies on that to override a key.
                if spelling == key || *earlier == source {
                    let problem = format!("repeats {first}; remove one, or override it with --set");
                    return Err(source.error(&key, problem));
                }
                if *old != value {
                    let note = format!("{} overrides {first}", source.describe(&spelling));
                    self.merge_notes.push(note);
                }
            }
            self.sources.insert(key.clone(), source.clone());
            self.values.insert(key, value);
        }
        self.files.push(file.to_owned());
        Ok(())
    }

    /// The value of a dotted key, even if that is null.
    pub(crate) fn entry(&self, key: &str) -> Option<&Value> {
        self.values.get(key).or_else(|| {
            let (top, nested) = key.split_once('.')?;
            let top = self.values.get(top)?;
            nested.split('.').try_fold(top, |block, name| block.get(name))
        })
    }

    /// Whether a dotted key has a value other than null.
    pub fn is_set(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    /// Whether a switch is `true`.
    pub fn is_on(&self, key: &str) -> bool {
        self.get(key) == Some(&Value::Bool(true))
    }

    /// Whether a dotted key came from a config file or a recipe, and not from the command line.
    pub fn is_from_file(&self, key: &str) -> bool {
        matches!(self.source(key), Some(Source::File(_) | Source::Recipe(_)))
    }

    /// Whether it came from the recipe.
    pub fn is_from_recipe(&self, key: &str) -> bool {
        matches!(self.source(key), Some(Source::Recipe(_)))
    }

    /// Whether the command line has set `key`, and so has the last word over a file's `other`.
    pub(crate) fn overrules(&self, key: &str, other: &str) -> bool {
        matches!(self.source(key), Some(Source::Set | Source::Flag(_))) && self.is_from_file(other)
    }

    /// The name under which `key` counts: its own, or its older one.
    pub(crate) fn spelling<'a>(&self, key: &'a str) -> &'a str {
        former_name(key).filter(|old| self.is_set(old) && !self.is_set(key)).unwrap_or(key)
    }

    /// The value of a dotted key. Null counts as unset.
    pub(crate) fn get(&self, key: &str) -> Option<&Value> {
        self.entry(key).filter(|value| !value.is_null())
    }

    pub(crate) fn source(&self, key: &str) -> Option<&Source> {
        self.entry(key)?;
        std::iter::successors(Some(key), |key| Some(key.rsplit_once('.')?.0))
            .find_map(|key| self.sources.get(key))
    }

    /// Sets a dotted key, making the blocks that lead to it.
    pub(crate) fn set(&mut self, key: &str, value: Value, source: &Source) -> Result<(), Error> {
        let mut block = &mut self.values;
        let mut start = 0;
        for (dot, _) in key.match_indices('.') {
            let inner = block.entry(&key[start..dot]).or_insert(Value::Null);
            if inner.is_null() {
                *inner = Value::Object(Map::new());
                self.sources.insert(key[..dot].to_owned(), source.clone());
            }
            block = inner.as_object_mut().ok_or_else(|| {
                source.error(key, format!("`{}` is not a block of keys", &key[..dot]))
            })?;
            start = dot + 1;
        }
        block.insert(key[start..].to_owned(), value);
        let inside = format!("{key}.");
        self.sources.retain(|other, _| !other.starts_with(&inside));
        self.sources.insert(key.to_owned(), source.clone());
        Ok(())
    }

    /// Removes a dotted key, and says whether it was there.
    pub(crate) fn unset(&mut self, key: &str) -> bool {
        let mut names = key.split('.');
        let last = names.next_back().unwrap_or(key);
        names
            .try_fold(&mut self.values, |block, name| block.get_mut(name)?.as_object_mut())
            .and_then(|block| block.shift_remove(last))
            .is_some()
    }

    pub(crate) fn error(&self, key: &str, problem: impl ToString) -> Error {
        Error::input(self.origin(key), problem)
    }

    /// The files that were read, for messages about what none of them holds.
    pub(crate) fn files(&self) -> String {
        match (&self.recipe, self.files.is_empty()) {
            (_, false) => self.files.join(", "),
            (Some(recipe), true) => format!("the {} recipe", recipe.name),
            (None, true) => "the config".to_owned(),
        }
    }
}

/// Every value that is set in `config`, a [`Config::to_json`], by its dotted key.
pub fn dotted_keys(config: &Value) -> BTreeMap<String, Value> {
    let mut keys = BTreeMap::new();
    for (name, value) in config.as_object().into_iter().flatten() {
        match value {
            Value::Object(_) => keys.extend(
                dotted_keys(value).into_iter().map(|(key, value)| (format!("{name}.{key}"), value)),
            ),
            Value::Null => {}
            _ => drop(keys.insert(name.clone(), value.clone())),
        }
    }
    keys
}
