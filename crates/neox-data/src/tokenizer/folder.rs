//! The files of a model's folder that say something of its tokenizer.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use crate::{Error, Hub, Result, text};

pub(super) const DEFINITION: &str = "tokenizer.json";
pub(super) const VOCAB: &str = "vocab.json";
pub(super) const MERGES: &str = "merges.txt";
pub(super) const PIECES: &str = "tokenizer.model";
pub(super) const CONFIG: &str = "tokenizer_config.json";
pub(super) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(super) const ADDED_TOKENS: &str = "added_tokens.json";
pub(super) const MODEL_CONFIG: &str = "config.json";
pub(super) const GENERATION_CONFIG: &str = "generation_config.json";
pub(super) const TEMPLATE: &str = "chat_template.jinja";
pub(super) const TEMPLATE_AS_JSON: &str = "chat_template.json";
const NAMED_TEMPLATES: &str = "additional_chat_templates";

/// The files beside a vocabulary that bear on its tokenizer. The first can hold all its
/// [`Conventions`](crate::Conventions).
pub const CONVENTION_FILES: [&str; 7] = [
    CONFIG,
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    TEMPLATE,
    TEMPLATE_AS_JSON,
    MODEL_CONFIG,
    GENERATION_CONFIG,
];

pub(super) type Keys = Map<String, Value>;

impl Hub {
    /// The cache's folder for a model, with every file in it that bears on the tokenizer.
    /// A model that has no tokenizer gives [`Error::NotOnHub`].
    pub fn tokenizer_folder(&self, repo: &str, revision: &str) -> Result<PathBuf> {
        let (name, mut path) = self.first_file(repo, revision, &[DEFINITION, VOCAB, PIECES])?;
        if name == VOCAB {
            self.file(repo, revision, MERGES)?;
        }
        for name in CONVENTION_FILES {
            self.fetch_optional(repo, revision, name)?;
        }
        for name in self.list(repo, revision, NAMED_TEMPLATES)? {
            if name.ends_with(".jinja") {
                self.file(repo, revision, &name)?;
            }
        }
        path.pop();
        Ok(path)
    }
}

/// A model's folder, in which any file may be absent.
pub(super) struct Folder<'a>(pub &'a Path);

impl Folder<'_> {
    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub(super) fn keys(&self, name: &str) -> Result<Option<Keys>> {
        let path = self.path(name);
        let parse = |text: String| {
            serde_json::from_str(&text)
                .map_err(|error| Error::file(&path, format!("this is not a JSON object: {error}")))
        };
        self.text(name)?.map(parse).transpose()
    }

    /// Other programs have a `config.json` too. A model's is the one that names its type.
    pub(super) fn model_config(&self) -> Result<Option<Keys>> {
        let keys = self.text(MODEL_CONFIG)?.and_then(|text| serde_json::from_str(&text).ok());
        Ok(keys.filter(|keys: &Keys| keys.contains_key("model_type")))
    }

    /// The templates that have files of their own, as `tokenizer_config.json` would hold them.
    pub(super) fn chat_template(&self) -> Result<Option<Value>> {
        let (default, folder) = (self.text(TEMPLATE)?, self.path(NAMED_TEMPLATES));
        let mut named = Vec::new();
        if folder.is_dir() {
            for entry in fs::read_dir(&folder).map_err(Error::reading(&folder))? {
                let entry = entry.map_err(Error::reading(&folder))?;
                if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(".jinja")
                    && !name.starts_with('.')
                {
                    named.push((name.to_owned(), text::read_to_string(&entry.path())?));
                }
            }
        }
        if named.is_empty() {
            return Ok(default.map(Value::from));
        }
        named.sort();
        let all = default.map(|template| ("default".to_owned(), template)).into_iter().chain(named);
        Ok(Some(
            all.map(|(name, template)| json!({ "name": name, "template": template })).collect(),
        ))
    }

    fn text(&self, name: &str) -> Result<Option<String>> {
        let path = self.path(name);
        path.is_file().then(|| text::read_to_string(&path)).transpose()
    }
}
