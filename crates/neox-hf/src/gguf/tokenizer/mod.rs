//! A tokenizer and its chat templates, as the metadata of a GGUF file.

mod merges;
mod scheme;
mod vocabulary;

use std::collections::BTreeMap;

use neox_data::{Tokenizer, byte_alphabet};
use serde_json::{Map, Value, json};

use super::metadata::Metadata;
use crate::{Error, Result};

/// The keys that can name a token at which llama.cpp stops.
const ENDS: [&str; 3] = ["eos", "eot", "eom"];
/// In a model that it takes for Phi-3, llama.cpp drops the whitespace after each added token but
/// the first three of these. It fails to load one that lacks any of them.
const PHI3_TOKENS: [&str; 4] = ["<unk>", "<s>", "<|endoftext|>", "</s>"];

/// Describes `tokenizer` for a token table of `rows`. `notes` gains each way in which llama.cpp
/// will depart from it on some texts.
pub(super) fn describe(
    tokenizer: &Tokenizer,
    rows: usize,
    metadata: &mut Metadata,
    notes: &mut Vec<String>,
) -> Result<()> {
    let lacks = |what| Error::NotInLlamaCpp(vec![what]);
    let definition = match tokenizer.to_json() {
        Some(json) => json.parse().map_err(|error| Error::input("the tokenizer", error))?,
        None => bytes_definition(),
    };
    vocabulary::describe(tokenizer, &definition, rows, metadata, notes).map_err(lacks)?;
    describe_stripping(&definition, metadata, notes);

    let start = match tokenizer.encode_prompt("")?[..] {
        [] => None,
        [only] => Some(only),
        _ => return Err(lacks("way to put several tokens before a text".into())),
    };
    metadata.add("tokenizer.ggml.add_bos_token", start.is_some());
    // llama.cpp would put it after a prompt too.
    metadata.add("tokenizer.ggml.add_eos_token", false);

    let eod = tokenizer.eod();
    let others = tokenizer.end_tokens().iter().copied().filter(|&id| id != eod);
    let ends: Vec<_> = [eod].into_iter().chain(others).collect();
    if let Some(rest) = ends.get(ENDS.len()..).filter(|rest| !rest.is_empty()) {
        notes.push(format!("GGUF names three end tokens, so llama.cpp may not stop at {rest:?}"));
    }
    let roles = [
        // Left to itself, llama.cpp takes a fixed id, which is then a piece of text.
        ("bos", start.or(tokenizer.id_in_role("bos_token")).or(Some(eod))),
        ("unknown", tokenizer.id_in_role("unk_token")),
        ("padding", tokenizer.id_in_role("pad_token")),
    ];
    for (role, id) in roles.into_iter().chain(ENDS.into_iter().zip(ends.into_iter().map(Some))) {
        if let Some(id) = id.filter(|&id| (id as usize) < rows) {
            metadata.add(&format!("tokenizer.ggml.{role}_token_id"), id);
        }
    }
    describe_templates(tokenizer.conventions().get("chat_template"), metadata);
    Ok(())
}

/// The `bytes` tokenizer as a byte-level BPE with no merges.
fn bytes_definition() -> Value {
    let spelt = byte_alphabet().into_iter().map(String::from);
    let vocab: Map<_, _> = spelt.zip((0..).map(|id: u32| id.into())).collect();
    json!({
        "pre_tokenizer": { "type": "ByteLevel", "use_regex": true },
        "model": { "type": "BPE", "vocab": vocab },
    })
}

/// GGUF has no key for an added token that takes the whitespace beside it.
fn describe_stripping(definition: &Value, metadata: &mut Metadata, notes: &mut Vec<String>) {
    let added = || definition["added_tokens"].as_array().into_iter().flatten();
    let is_kept = |token: &Value| PHI3_TOKENS[..3].iter().any(|name| token["content"] == *name);
    let is_phi3 = PHI3_TOKENS.iter().all(|name| added().any(|token| token["content"] == *name))
        && added().all(|token| token["rstrip"] != is_kept(token));
    if is_phi3 {
        metadata.add("general.name", "Phi-3");
    }
    let ignored = ["lstrip", "single_word"].into_iter().chain((!is_phi3).then_some("rstrip"));
    for flag in ignored {
        if let Some(token) = added().find(|token| token[flag] == true) {
            let example = &token["content"];
            notes.push(format!("llama.cpp ignores `{flag}` in added tokens such as {example}"));
        }
    }
}

fn describe_templates(templates: Option<&Value>, metadata: &mut Metadata) {
    const KEY: &str = "tokenizer.chat_template";
    fn named(entry: &Value) -> Option<(String, &str)> {
        // A key is in lower snake case.
        let words = entry["name"].as_str()?.split(|it: char| !it.is_ascii_alphanumeric());
        let name = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_");
        Some((name.to_ascii_lowercase(), entry["template"].as_str()?))
    }
    let mut all: BTreeMap<_, _> = match templates {
        Some(Value::String(only)) => return metadata.add(KEY, only.as_str()),
        Some(Value::Array(entries)) => entries.iter().filter_map(named).collect(),
        _ => return,
    };
    if let Some(default) = all.remove("default") {
        metadata.add(KEY, default);
    }
    all.iter().for_each(|(name, template)| metadata.add(&format!("{KEY}.{name}"), *template));
    if !all.is_empty() {
        metadata.add("tokenizer.chat_templates", all.keys().cloned().collect::<Vec<_>>());
    }
}
