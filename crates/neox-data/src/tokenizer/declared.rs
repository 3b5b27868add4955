//! What a model's folder declares of its tokenizer, with transformers' order among its files.

use std::collections::BTreeMap;

use serde_json::Value;
use tokenizers::{AddedToken, AddedVocabulary, Model};

use super::class::Class;
use super::conventions::{self, Conventions};
use super::folder::{self, Folder, Keys};
use super::steps;
use crate::{Error, Result};

/// In the order in which transformers gives ids to those that have none.
const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// transformers 5's key for special tokens without a role. In both versions it may instead be a
/// block of roles that the model has made up.
const EXTRA: &str = "extra_special_tokens";
/// transformers 4's key for special tokens without a role, which 5 reads too.
const ADDITIONAL: &str = "additional_special_tokens";
const DECODER: &str = "added_tokens_decoder";

/// What a pipeline was made from.
pub(super) enum Vocabulary {
    /// A `tokenizer.json`.
    Definition,
    /// `vocab.json` and `merges.txt`.
    Bare,
    /// SentencePiece's `tokenizer.model`, with its own special tokens and user-defined symbols.
    Pieces { roles: Keys, symbols: Vec<String> },
}

/// Gives `pipeline` the rules and tokens that `folder` declares, and returns the rest.
pub(super) fn apply(
    folder: &Folder,
    vocabulary: Vocabulary,
    pipeline: &mut tokenizers::Tokenizer,
) -> Result<Conventions> {
    let mut config = folder.keys(folder::CONFIG)?.unwrap_or_default();
    let model = folder.model_config()?;
    let no_keys = Keys::new();
    let model_keys = model.as_ref().unwrap_or(&no_keys);
    let unusable = |cause: tokenizers::Error| Error::file(&folder.path(folder::CONFIG), cause);

    let class = Class::of(&config, model_keys, pipeline);
    if matches!(vocabulary, Vocabulary::Bare) {
        class.split_bare(pipeline).map_err(unusable)?;
    }
    let splits = pipeline.get_pre_tokenizer().cloned();
    class.apply(&config, pipeline).map_err(unusable)?;

    // The two older files count only where the key that replaced them is absent.
    let mut numbered = match config.get(DECODER) {
        Some(decoder) => decoder_tokens(decoder).map_err(|cause| unusable(cause.into()))?,
        None => {
            merge_special_tokens(folder, &mut config)?;
            older_added_tokens(folder, pipeline)?
        }
    };
    let has_definition = matches!(vocabulary, Vocabulary::Definition);
    if let Vocabulary::Pieces { roles, symbols } = vocabulary {
        if class == Class::Llama {
            // The class has replaced these, and no merges lead to a symbol such as `▁▁`.
            steps::split_further(pipeline, splits);
            let symbols =
                symbols.into_iter().map(|it| AddedToken::from(it, false).normalized(false));
            numbered.splice(..0, symbols);
        } else if config.get("legacy").is_some_and(|legacy| legacy == false) {
            steps::space_first_only(pipeline).map_err(unusable)?;
        }
        // Normalised, a token would gain a leading space, and be found only after one.
        if pipeline.get_normalizer().is_some() {
            numbered.iter_mut().for_each(|token| token.normalized = false);
        }
        for (role, token) in roles.into_iter().filter(|(role, _)| role != "pad_token") {
            config.entry(role).or_insert(token);
        }
    }
    let mut special = SpecialTokens::read(&config).map_err(|cause| unusable(cause.into()))?;
    special.fill_in(class, &config, pipeline);
    special.add(numbered, pipeline).map_err(unusable)?;
    if let Some(rows) = model_keys.get("vocab_size").and_then(Value::as_u64) {
        special.drop_rowless(rows, pipeline).map_err(unusable)?;
    }

    // A tokenizer.json has these two in its post-processor.
    let is_on = |key: &str| config.get(key).is_some_and(|value| value == true);
    let added = |role| special.role(role).filter(|_| is_on(&format!("add_{role}")));
    let frame = ["bos_token", "eos_token"].map(added);
    if !has_definition && frame != [None, None] {
        steps::set_frame(pipeline, frame).map_err(unusable)?;
    }
    pipeline.set_encode_special_tokens(is_on("split_special_tokens"));

    let mut conventions = special.into_keys();
    conventions.extend(conventions::read(folder, config, model)?);
    Ok(conventions)
}

fn merge_special_tokens(folder: &Folder, config: &mut Keys) -> Result<()> {
    let Some(mut map) = folder.keys(folder::SPECIAL_TOKENS)? else { return Ok(()) };
    SpecialTokens::read(&map)
        .map_err(|cause| Error::file(&folder.path(folder::SPECIAL_TOKENS), cause))?;
    if config.get(ADDITIONAL).and_then(Value::as_array).is_some_and(|list| !list.is_empty()) {
        map.remove(ADDITIONAL);
    }
    config.extend(map);
    Ok(())
}

fn decoder_tokens(decoder: &Value) -> Result<Vec<AddedToken>, String> {
    let entries = decoder.as_object().ok_or(format!("`{DECODER}` does not map ids to tokens"))?;
    let mut by_id = BTreeMap::new();
    for (id, value) in entries {
        let id: u32 = id.parse().map_err(|_| format!("{id:?} in `{DECODER}` is not an id"))?;
        by_id.insert(id, token(DECODER, value, value["special"] == true)?);
    }
    Ok(by_id.into_values().collect())
}

/// Those of `added_tokens.json` that `tokenizer.json` does not describe in full.
fn older_added_tokens(
    folder: &Folder,
    pipeline: &tokenizers::Tokenizer,
) -> Result<Vec<AddedToken>> {
    let mut by_id = BTreeMap::new();
    for (content, id) in folder.keys(folder::ADDED_TOKENS)?.unwrap_or_default() {
        let id = id.as_u64().ok_or_else(|| {
            let cause = format!("the id of {content:?} is {id}, not a whole number");
            Error::file(&folder.path(folder::ADDED_TOKENS), cause)
        })?;
        by_id.insert(id, AddedToken::from(content, false));
    }
    Ok(by_id.into_values().filter(|token| !is_added(pipeline, token)).collect())
}

/// A token is its text, or a block with that as `content`.
fn token(key: &str, value: &Value, special: bool) -> Result<AddedToken, String> {
    let content = value.as_str().or(value["content"].as_str());
    let content = content.ok_or_else(|| format!("{value} in `{key}` is not a token"))?;
    Ok(AddedToken::from(content, special)
        .single_word(value["single_word"] == true)
        .lstrip(value["lstrip"] == true)
        .rstrip(value["rstrip"] == true)
        .normalized(value["normalized"].as_bool().unwrap_or(!special)))
}

fn is_added(pipeline: &tokenizers::Tokenizer, token: &AddedToken) -> bool {
    pipeline.get_added_vocabulary().get_vocab().contains_key(&token.content)
}

/// Each special token, with its role if it has one.
struct SpecialTokens(Vec<(Option<String>, AddedToken)>);

impl SpecialTokens {
    fn read(config: &Keys) -> Result<Self, String> {
        let usual = ROLES.iter().filter_map(|&role| config.get_key_value(role));
        let made_up = config.iter().filter(|(key, value)| {
            key.ends_with("_token")
                && !ROLES.contains(&key.as_str())
                && (value.is_string() || value["content"].is_string())
        });
        let in_block = config.get(EXTRA).and_then(Value::as_object).into_iter().flatten();
        let mut tokens = Vec::new();
        for (role, value) in usual.chain(made_up).chain(in_block).filter(|(_, it)| !it.is_null()) {
            tokens.push((Some(role.clone()), token(role, value, true)?));
        }
        let list = |key| Some((key, config.get(key)?.as_array().filter(|it| !it.is_empty())?));
        if let Some((key, values)) = list(EXTRA).or(list(ADDITIONAL)) {
            for value in values {
                tokens.push((None, token(key, value, true)?));
            }
        }
        tokens.retain(|(_, token)| !token.content.is_empty());
        Ok(Self(tokens))
    }

    /// Gives the class's own tokens the roles that no file mentions, if the vocabulary has them.
    fn fill_in(&mut self, class: Class, config: &Keys, pipeline: &tokenizers::Tokenizer) {
        for role in ROLES.into_iter().filter(|&role| !config.contains_key(role)) {
            let known = class.default_token(role).filter(|it| pipeline.token_to_id(it).is_some());
            self.0.extend(known.map(|it| (Some(role.to_owned()), AddedToken::from(it, true))));
        }
    }

    /// Adds the tokens that the files number, in that order, and then the other special ones.
    fn add(
        &self,
        mut numbered: Vec<AddedToken>,
        pipeline: &mut tokenizers::Tokenizer,
    ) -> tokenizers::Result<()> {
        for (_, token) in &self.0 {
            match numbered.iter_mut().find(|other| other.content == token.content) {
                Some(other) if other.special => {}
                Some(other) => *other = other.clone().special(true).normalized(token.normalized),
                None if is_added(pipeline, token) => {}
                None => numbered.push(token.clone()),
            }
        }
        pipeline.add_tokens(numbered).map(drop)
    }

    /// Many published models have none of their `rows` for their last tokens, where those only pad
    /// or stand for a picture, as Gemma 3's does. No text needs them, so they are left out.
    fn drop_rowless(
        &mut self,
        rows: u64,
        pipeline: &mut tokenizers::Tokenizer,
    ) -> tokenizers::Result<()> {
        let is_spare = |content: &str| {
            let roles = self.0.iter().filter(|(_, token)| token.content == content);
            let roles: Vec<_> = roles.filter_map(|(role, _)| role.as_deref()).collect();
            roles.iter().any(|role| *role == "pad_token" || !ROLES.contains(role))
                && !roles.contains(&"bos_token")
                && !roles.contains(&"eos_token")
                && pipeline.get_model().token_to_id(content).is_none()
        };
        let mut kept: BTreeMap<_, _> = pipeline.get_added_tokens_decoder().into_iter().collect();
        let mut dropped = Vec::new();
        while let Some(last) = kept.last_entry()
            && u64::from(*last.key()) >= rows
            && is_spare(&last.get().content)
        {
            dropped.push(last.remove().content);
        }
        if !dropped.is_empty() {
            self.0.retain(|(_, token)| !dropped.contains(&token.content));
            pipeline
                .with_added_vocabulary(AddedVocabulary::new())
                .add_tokens(kept.into_values())?;
        }
        Ok(())
    }

    fn role(&self, role: &str) -> Option<&str> {
        let found = self.0.iter().find(|(name, _)| name.as_deref() == Some(role));
        found.map(|(_, token)| token.content.as_str())
    }

    /// In the spelling that both transformers 4 and 5 read.
    fn into_keys(self) -> Keys {
        let (mut keys, mut made_up, mut additional) = (Keys::new(), Keys::new(), Vec::new());
        for (role, AddedToken { content, .. }) in self.0 {
            match role {
                Some(role) if ROLES.contains(&role.as_str()) => {
                    keys.extend([(role, content.into())])
                }
                Some(role) => made_up.extend([(role, content.into())]),
                None => additional.push(content),
            }
        }
        keys.extend((!made_up.is_empty()).then(|| (EXTRA.to_owned(), made_up.into())));
        keys.extend((!additional.is_empty()).then(|| (ADDITIONAL.to_owned(), additional.into())));
        keys
    }
}
