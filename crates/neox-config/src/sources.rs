//! Loads a config from its files, and makes ordinary keys of the command line's changes to them.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::config::{Recipe, Source};
use crate::{Base, Config, Error, Tokenizer, expand_home, keys, paths, recipe, yaml};

const OUT: Source = Source::Flag("--out");

/// What a config is made from. The recipe applies first, then the files, the flags and `set`.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Sources {
    /// A [built-in config](crate::recipe_names). With `from` and no files, it is `finetune`, or
    /// [`dpo`](Config::for_dpo).
    pub recipe: Option<String>,
    /// YAML or JSON files, merged in order. `.yml` may be left off.
    pub files: Vec<PathBuf>,
    /// The folder that relative `files` are looked up in.
    pub conf_dir: Option<PathBuf>,
    /// `KEY=VALUE` overrides, with dotted keys and YAML values. `null` unsets a key.
    pub set: Vec<String>,
    /// Unless empty, replaces every data path and weight of the files.
    pub data: Vec<PathBuf>,
    /// Unless empty, replaces the validation data of the files.
    pub valid_data: Vec<PathBuf>,
    /// Sets `data_fields`: `NAME`, or `PROMPT,COMPLETION`.
    pub fields: Option<String>,
    /// Sets the key of this name.
    pub prompt_template: Option<String>,
    /// Likewise.
    pub chat_template: Option<String>,
    /// Replaces the tokenizer keys of the files; see
    /// [`Tokenizer::from_arg`](crate::Tokenizer::from_arg).
    pub tokenizer: Option<String>,
    /// Sets `save`, `load`, `log_dir` and `tensorboard_dir`.
    pub out: Option<PathBuf>,
    /// The model to fine-tune.
    pub from: Option<Base>,
}

impl Config {
    /// Reads and merges the files, then applies the overrides.
    pub fn load(sources: &Sources) -> Result<Self, Error> {
        Self::default().extend(sources)
    }

    /// As [`Config::load`], with `yaml` as a first file that messages call `name`.
    pub fn load_text(name: &str, yaml: &str, sources: &Sources) -> Result<Self, Error> {
        let mut config = Self::default();
        config.add_file(name, yaml)?;
        config.extend(sources)
    }

    /// This config with further `KEY=VALUE` overrides, as `--set` takes them.
    pub fn with_settings(&self, settings: &[impl AsRef<str>]) -> Result<Self, Error> {
        let mut config = self.clone();
        config.lift_recipe();
        settings.iter().try_for_each(|text| assign(&mut config, text.as_ref()))?;
        config.settle()?;
        Ok(config)
    }

    fn add_file(&mut self, name: &str, text: &str) -> Result<(), Error> {
        let (mut keys, source) = (yaml::parse_keys(name, text)?, Source::File(name.to_owned()));
        if let Some(named) = keys.get(recipe::KEY).filter(|named| !named.is_null()) {
            let recipe = Recipe::named(named, &source)?;
            if let Some(other) = self.recipe().filter(|&other| other != recipe.name) {
                let problem = format!("an earlier file names {other}, and a run has one recipe");
                return Err(source.error(recipe::KEY, problem));
            }
            self.repeated.extend(recipe.subtract("", &mut keys));
            self.recipe = Some(recipe);
        }
        self.merge(name, keys)
    }

    fn extend(mut self, sources: &Sources) -> Result<Self, Error> {
        for file in &sources.files {
            let path = locate(sources.conf_dir.as_deref(), file)?;
            let name = path.display().to_string();
            self.add_file(
                &name,
                &yaml::read_text(&path).map_err(|cause| Error::Read { path, cause })?,
            )?;
        }
        let is_implied = sources.recipe.is_none();
        let usual = (self.files.is_empty() && sources.from.is_some()).then_some("finetune");
        if let Some(name) = sources.recipe.as_deref().or(usual) {
            let recipe = Recipe::named(&name.into(), &Source::Flag("--recipe"))?;
            self.recipe = Some(Recipe { is_implied, ..recipe });
        }
        self.from = sources.from.clone();
        if let Some(Base { name, .. }) = &mut self.from {
            let path =
                expand_home(Path::new(name)).map_err(|cause| Error::input("--from", cause))?;
            *name = path.to_string_lossy().into_owned();
        }
        apply(&mut self, sources)?;
        self.settle()?;
        let objective = self.get("train_impl").and_then(Value::as_str);
        if objective.is_some_and(|it| it.eq_ignore_ascii_case("dpo")) {
            self.for_dpo()
        } else {
            Ok(self)
        }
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

fn apply(config: &mut Config, sources: &Sources) -> Result<(), Error> {
    if !sources.data.is_empty() {
        for key in keys::data_lists() {
            config.unset(key);
        }
        let source = Source::Flag("--data");
        let paths = sources.data.iter().map(|path| path_value("data_path", path, &source));
        config.set("data_path", paths.collect::<Result<_, _>>()?, &source)?;
    }
    if !sources.valid_data.is_empty() {
        let (key, source) = ("valid_data_paths", Source::Flag("--valid-data"));
        for key in keys::data_lists().filter(|key| key.contains("valid_")) {
            config.unset(key);
        }
        let paths = sources.valid_data.iter().map(|path| path_value(key, path, &source));
        config.set(key, paths.collect::<Result<_, _>>()?, &source)?;
    }
    for (key, flag, text) in [
        ("data_fields", "--fields", &sources.fields),
        ("prompt_template", "--prompt-template", &sources.prompt_template),
        ("chat_template", "--chat-template", &sources.chat_template),
    ] {
        text.iter()
            .try_for_each(|text| config.set(key, text.as_str().into(), &Source::Flag(flag)))?;
    }
    if let Some(tokenizer) = &sources.tokenizer {
        set_tokenizer(config, &Tokenizer::from_arg(tokenizer), &Source::Flag("--tokenizer"))?;
    }
    let is_run_folder = config.get("load") == config.get("save");
    let named_load = config.get("load").cloned().zip(config.source("load").cloned());
    if let Some(out) = &sources.out {
        for key in ["save", "load", "log_dir", "tensorboard_dir"] {
            config.set(key, path_value(key, out, &OUT)?, &OUT)?;
        }
    }
    sources.set.iter().try_for_each(|assignment| assign(config, assignment))?;
    match named_load {
        Some((load, source)) if sources.from.is_none() => {
            keep_base(config, load, &source, is_run_folder)
        }
        _ => Ok(()),
    }
}

/// With `finetune`, the files' `load` is the model to start from, which `--out` must not hide.
///
/// Upstream's own files name no model there, but a placeholder or the folder of a run to come.
fn keep_base(
    config: &mut Config,
    load: Value,
    source: &Source,
    is_run_folder: bool,
) -> Result<(), Error> {
    if !config.is_on("finetune") || config.source("load") != Some(&OUT) {
        return Ok(());
    }
    match load.as_str() {
        Some(path)
            if (is_run_folder || path.starts_with("/path/to/"))
                && paths::from_value(&load).is_ok_and(|folder| !folder.exists()) =>
        {
            let origin = source.describe("load");
            config.merge_notes.push(format!("--out replaces {origin}, as {path} does not exist"));
            Ok(())
        }
        _ => config.set("load", load, source),
    }
}

/// Checkpoints store the config as JSON, which holds only Unicode.
fn path_value(key: &str, path: &Path, source: &Source) -> Result<Value, Error> {
    let not_utf8 = || source.error(key, format!("{} is not a UTF-8 path", path.display()));
    path.to_str().map(Value::from).ok_or_else(not_utf8)
}

pub(crate) fn set_tokenizer(
    config: &mut Config,
    tokenizer: &Tokenizer,
    source: &Source,
) -> Result<(), Error> {
    let (kind, files) = tokenizer.to_upstream();
    config.set("tokenizer_type", kind.into(), source)?;
    for (key, file) in ["vocab_file", "merge_file"].into_iter().zip(files) {
        config.unset(key);
        if let Some(file) = file {
            config.set(key, path_value(key, file, source)?, source)?;
        }
    }
    Ok(())
}

fn assign(config: &mut Config, assignment: &str) -> Result<(), Error> {
    let place = format!("--set {}", yaml::shorten(assignment, 2 * keys::MAX_LEN));
    let Some((key, text)) = assignment
        .split_once('=')
        .map(|(key, text)| (key.trim(), text.trim()))
        .filter(|(key, text)| !text.is_empty() && !key.split('.').any(str::is_empty))
    else {
        return Err(Error::input(place, "expected KEY=VALUE, or KEY=null to unset a key"));
    };
    // As in files, only a top-level name may be dashed.
    let (top, nested) = key.split_at(key.find('.').unwrap_or(key.len()));
    let key = top.replace('-', "_") + nested;

    let value = yaml::parse_value(&place, text, key.split('.').count())?;
    if loses_a_comment(text, &value) {
        let problem = "YAML takes the text from `#` for a comment; put the value in quotes, \
                       as in --set \"save='run #2'\"";
        return Err(Error::input(place, problem));
    }
    if key == recipe::KEY {
        config.recipe =
            (!value.is_null()).then(|| Recipe::named(&value, &Source::Set)).transpose()?;
        return Ok(());
    }
    config.assigned.insert(key.clone());
    // Unsetting an unknown key that a file holds is how such a file is made usable.
    if value.is_null() && config.unset(&key) {
        return Ok(());
    }
    if keys::status(&key).is_none() && !keys::is_inside_open_block(&key) {
        return Err(Source::Set.error(&key, keys::unknown(&key)));
    }
    match value {
        Value::Null => Ok(()),
        value => config.set(&key, value, &Source::Set),
    }
}

/// Nobody writes a comment in an argument, so there a `#` was meant as part of the text.
fn loses_a_comment(text: &str, value: &Value) -> bool {
    let rest = text.strip_prefix(value.as_str().unwrap_or_default());
    rest.is_some_and(|rest| rest.trim_start().starts_with('#'))
}
