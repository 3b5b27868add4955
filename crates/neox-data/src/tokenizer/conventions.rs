//! What a model's files say of its tokenizer that a `tokenizer.json` has no room for.

use serde_json::{Map, Value};

use super::folder::{self, Folder, Keys};
use crate::{Error, Result};

/// A `tokenizer_config.json`: special tokens by role, chat templates and the like, under
/// transformers' keys. Beside [`to_json`](super::Tokenizer::to_json), it restores the tokenizer.
///
/// Among neox8's own keys are [`GENERATION_CONFIG`] and [`MODEL_CONFIG`].
pub type Conventions = Map<String, Value>;

/// The key of the [`Conventions`] that holds the model's `generation_config.json`.
pub const GENERATION_CONFIG: &str = "generation_config";
/// The key of the [`Conventions`] that holds the token ids of the model's `config.json`.
pub const MODEL_CONFIG: &str = "model_config";

/// The key under which an export records its model's [`PromptForm`](crate::PromptForm).
pub(crate) const PROMPT_FORM: &str = "neox8_prompt_form";
pub(crate) const CHAT_TEMPLATE: &str = "chat_template";
const END_IDS: &str = "eos_token_id";
const TOKEN_IDS: [&str; 3] = ["bos_token_id", END_IDS, "pad_token_id"];
/// The keys of `tokenizer_config.json` that are passed on as they are.
const KEPT: [&str; 10] = [
    PROMPT_FORM,
    CHAT_TEMPLATE,
    "response_template",
    "chat_control_tokens",
    "sanitize_control_tokens",
    "split_special_tokens",
    "padding_side",
    "truncation_side",
    GENERATION_CONFIG,
    MODEL_CONFIG,
];
/// These say how a `generation_config.json` was written, which an export's was not.
const PROVENANCE: [&str; 2] = ["_from_model_config", "transformers_version"];

/// All but the special tokens, from `folder` and its two configs.
pub(super) fn read(folder: &Folder, mut config: Keys, model: Option<Keys>) -> Result<Conventions> {
    config.retain(|key, value| KEPT.contains(&key.as_str()) && !value.is_null());
    if let Some(template) = folder.chat_template()? {
        config.insert(CHAT_TEMPLATE.into(), template);
    } else if !config.contains_key(CHAT_TEMPLATE)
        && let Some(mut file) = folder.keys(folder::TEMPLATE_AS_JSON)?
    {
        config.extend(file.remove_entry(CHAT_TEMPLATE));
    }

    let ids = model.map(|keys| only(keys, |key| TOKEN_IDS.contains(&key)));
    let generation = folder.keys(folder::GENERATION_CONFIG)?;
    let generation = generation.map(|keys| only(keys, |key| !PROVENANCE.contains(&key)));
    for (key, file, keys) in [
        (MODEL_CONFIG, folder::MODEL_CONFIG, ids),
        (GENERATION_CONFIG, folder::GENERATION_CONFIG, generation),
    ] {
        let Some(keys) = keys else { continue };
        if let Some(ids) = keys.get(END_IDS).filter(|ids| !listed(ids).iter().all(Value::is_i64)) {
            let cause = format!("`{END_IDS}` is {ids}, not a token id or a list of them");
            return Err(Error::file(&folder.path(file), cause));
        }
        config.insert(key.into(), keys.into());
    }
    Ok(config)
}

/// The ids at which transformers' `generate` stops, less any that no token has.
pub(super) fn end_ids(conventions: &Conventions, vocab_size: usize) -> Vec<u32> {
    let ids = [GENERATION_CONFIG, MODEL_CONFIG]
        .into_iter()
        .find_map(|key| conventions.get(key)?.get(END_IDS));
    let ids = ids.map_or(&[][..], listed).iter().filter_map(Value::as_u64);
    ids.filter(|&id| id < vocab_size as u64).map(|id| id as u32).collect()
}

fn listed(ids: &Value) -> &[Value] {
    ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice)
}

fn only(mut keys: Keys, is_wanted: impl Fn(&str) -> bool) -> Keys {
    keys.retain(|key, value| is_wanted(key) && !value.is_null());
    keys
}
