//! Merged keys, and where each came from.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::inherit::Inherited;
use crate::parallel::Launch;
use crate::{
    Base, Error, Model, Run, Start, Survey, Tokenizer, expand_home, keys, overrides, resolve, yaml,
};

/// What a config is made from. Files apply first, then the flags, then `set`.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    /// YAML or JSON files, merged in order. `.yml` may be left off.
    pub files: Vec<PathBuf>,
    /// The folder that relative `files` are looked up in.
    pub conf_dir: Option<PathBuf>,
    /// `KEY=VALUE` overrides, with dotted keys and YAML values. `null` unsets a key.
    pub set: Vec<String>,
    /// Unless empty, replaces every data path and weight of the files.
    pub data: Vec<PathBuf>,
    /// Sets `data_fields`: `NAME`, or `PROMPT,COMPLETION`.
    pub fields: Option<String>,
    /// Replaces the tokenizer keys of the files; see
    /// [`Tokenizer::from_arg`](crate::Tokenizer::from_arg).
    pub tokenizer: Option<String>,
    /// Sets `save`, `load`, `log_dir` and `tensorboard_dir`.
    pub out: Option<PathBuf>,
    /// The model to fine-tune.
    pub from: Option<Base>,
}

/// Merged GPT-NeoX keys. They are checked by [`Config::run`], not on loading.
#[derive(Clone, Debug, Default)]
pub struct Config {
    values: Map<String, Value>,
    /// By dotted key. A nested key without an entry came with its block.
    sources: BTreeMap<String, Source>,
    files: Vec<String>,
    merge_notes: Vec<String>,
    from: Option<Base>,
    inherited: Option<Inherited>,
    survey: Survey,
    launch: Launch,
    /// Whether the run that is resumed took no notice of `fp16.type`.
    began_in_fp16: bool,
}

/// What set a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    File(String),
    Flag(&'static str),
    Set,
    /// The trained model of this name.
    Model(String),
}

impl Source {
    pub(crate) fn describe(&self, key: &str) -> String {
        let key = yaml::shorten(key, keys::MAX_LEN);
        match self {
            Self::File(file) => format!("`{key}` in {file}"),
            Self::Flag(flag) => (*flag).to_owned(),
            Self::Set => format!("--set {key}"),
            Self::Model(name) => format!("`{key}` of {name}"),
        }
    }

    pub(crate) fn error(&self, key: &str, problem: impl Into<String>) -> Error {
        Error::Key { key: key.to_owned(), origin: self.describe(key), problem: problem.into() }
    }
}

impl Config {
    /// Reads and merges the files, then applies the overrides.
    pub fn load(sources: &Sources) -> Result<Self, Error> {
        Self::default().extend(sources)
    }

    /// As [`Config::load`], with `yaml` as a first file that messages call `name`.
    pub fn load_text(name: &str, yaml: &str, sources: &Sources) -> Result<Self, Error> {
        let mut config = Self::default();
        config.merge(name, yaml)?;
        config.extend(sources)
    }

    /// Checks every key and resolves the run. Data and tokenizer files are not opened.
    pub fn run(&self) -> Result<Run, Error> {
        resolve::run(self)
    }

    /// Where the first weights come from. Unlike [`Config::run`], this needs no key that a model
    /// [could supply](Config::with_model).
    pub fn start(&self) -> Result<Start, Error> {
        resolve::start_alone(self)
    }

    /// The folder that checkpoints go to. Like [`Config::start`], this needs no other key.
    pub fn save_folder(&self) -> Result<Option<PathBuf>, Error> {
        resolve::save_alone(self)
    }

    /// The tokenizer that the keys name, if they name one.
    pub fn tokenizer(&self) -> Result<Option<Tokenizer>, Error> {
        resolve::tokenizer_alone(self)
    }

    /// The network, with notes on it. This needs no training key.
    pub fn model(&self) -> Result<(Model, Vec<String>), Error> {
        resolve::model_alone(self)
    }

    /// This config, knowing what its data says of it.
    pub fn with_survey(&self, survey: Survey) -> Self {
        Self { survey, ..self.clone() }
    }

    /// This config for a run in `ranks` processes. Unless `global_num_gpus` is set, their number
    /// takes its place in the batch arithmetic, as in GPT-NeoX.
    pub fn with_ranks(&self, ranks: NonZeroU32) -> Self {
        Self { launch: Launch { ranks: ranks.get().into(), ..self.launch }, ..self.clone() }
    }

    /// This config for a run that began with these [`batch_ranks`](crate::Parallel::batch_ranks),
    /// and so keeps its global batch on any number of processes. `global_num_gpus` still wins.
    pub fn with_batch_ranks(&self, batch_ranks: u64) -> Self {
        Self { launch: Launch { batch_ranks: Some(batch_ranks), ..self.launch }, ..self.clone() }
    }

    /// This config for a run that has FP16 weights, and was `saved` with this
    /// [config](Config::to_json). Where that had the same `fp16.type`, the weights stay as they are.
    pub fn with_fp16_weights(&self, saved: &Value) -> Self {
        Self {
            began_in_fp16: self.get("fp16.type") == Some(&saved["fp16"]["type"]),
            ..self.clone()
        }
    }

    /// This config with further `KEY=VALUE` overrides, as `--set` takes them.
    pub fn with_settings(&self, settings: &[impl AsRef<str>]) -> Result<Self, Error> {
        let mut config = self.clone();
        settings.iter().try_for_each(|text| overrides::assign(&mut config, text.as_ref()))?;
        Ok(config)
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

    fn extend(mut self, sources: &Sources) -> Result<Self, Error> {
        for file in &sources.files {
            let path = locate(sources.conf_dir.as_deref(), file)?;
            self.merge(&path.display().to_string(), &yaml::read_file(&path)?)?;
        }
        self.from = sources.from.clone();
        if let Some(Base { name, .. }) = &mut self.from {
            let path = expand_home(Path::new(name))
                .map_err(|cause| Source::Flag("--from").error("load", cause.to_string()))?;
            *name = path.to_string_lossy().into_owned();
        }
        overrides::apply(&mut self, sources)?;
        Ok(self)
    }

    fn merge(&mut self, file: &str, text: &str) -> Result<(), Error> {
        let source = Source::File(file.to_owned());
        for (spelling, value) in yaml::parse_keys(file, text)? {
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

    pub(crate) fn values(&self) -> &Map<String, Value> {
        &self.values
    }

    pub(crate) fn merge_notes(&self) -> &[String] {
        &self.merge_notes
    }

    pub(crate) fn add_note(&mut self, note: String) {
        self.merge_notes.push(note);
    }

    /// The model that `--from` names.
    pub(crate) fn model_flag(&self) -> Option<&Base> {
        self.from.as_ref()
    }

    pub(crate) fn inherit(&mut self, inherited: Inherited) {
        self.inherited = Some(inherited);
    }

    pub(crate) fn inherited(&self) -> Option<&Inherited> {
        self.inherited.as_ref()
    }

    pub(crate) fn launch(&self) -> Launch {
        self.launch
    }

    pub(crate) fn began_in_fp16(&self) -> bool {
        self.began_in_fp16
    }

    pub(crate) fn survey(&self) -> Survey {
        self.survey
    }

    /// The value of a dotted key, even if that is null.
    fn entry(&self, key: &str) -> Option<&Value> {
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

    /// Whether a dotted key came from a config file, and not from the command line.
    pub fn is_from_file(&self, key: &str) -> bool {
        matches!(self.source(key), Some(Source::File(_)))
    }

    /// Whether the command line has set `key`, and so has the last word over a file's `other`.
    pub(crate) fn overrules(&self, key: &str, other: &str) -> bool {
        matches!(self.source(key), Some(Source::Set | Source::Flag(_))) && self.is_from_file(other)
    }

    /// The name under which `key` counts: its own, or its older one.
    pub(crate) fn spelling<'a>(&self, key: &'a str) -> &'a str {
        keys::former_name(key).filter(|old| self.is_set(old) && !self.is_set(key)).unwrap_or(key)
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

    pub(crate) fn error(&self, key: &str, problem: impl Into<String>) -> Error {
        Error::Key { key: key.to_owned(), origin: self.origin(key), problem: problem.into() }
    }

    /// The files that were read, for messages about what none of them holds.
    pub(crate) fn files(&self) -> String {
        if self.files.is_empty() { "the config".to_owned() } else { self.files.join(", ") }
    }
}

/// Adds `.yml` as upstream does, unless only the name as given exists.
fn locate(conf_dir: Option<&Path>, file: &Path) -> Result<PathBuf, Error> {
    let expand =
        |path: &Path| expand_home(path).map_err(|cause| Error::Read { path: path.into(), cause });
    let given = expand(conf_dir.unwrap_or(Path::new("")))?.join(expand(file)?);
    let extension = given.extension().and_then(|extension| extension.to_str());
    if matches!(extension, Some("yml" | "yaml" | "json")) {
        return Ok(given);
    }
    let completed = given.with_added_extension("yml");
    Ok(if given.exists() && !completed.exists() { given } else { completed })
}
