//! The tokens of a `tokenizer.json`, with their kinds and the rule that joins them.

use std::collections::HashSet;

use neox_data::Tokenizer;
use serde_json::Value;

use super::merges::Merges;
use super::scheme::{SPACE, Scheme};
use crate::gguf::metadata::Metadata;

/// GGUF's numbers for the kinds of token.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Normal = 1,
    /// Found in a text before it is split, and left out of generated text.
    Control = 3,
    /// Found likewise, and printed as it is spelt.
    UserDefined = 4,
    /// A row of the table that no token has.
    Unused = 5,
    Byte = 6,
}

/// Describes one token for each of `rows`, from `tokenizer`'s `definition`. The error is what
/// llama.cpp lacks.
pub(super) fn describe(
    tokenizer: &Tokenizer,
    definition: &Value,
    rows: usize,
    metadata: &mut Metadata,
    notes: &mut Vec<String>,
) -> Result<(), String> {
    let (scheme, model) = (Scheme::of(definition, notes)?, &definition["model"]);
    let (tokens, merges) = (tokens(definition, scheme, rows), Merges::new(model));
    // llama.cpp reads a token up to its first NUL, and aborts if two are then the same.
    let mut seen = HashSet::new();
    if let Some((text, _)) = tokens.iter().find(|(text, _)| !seen.insert(text.split('\0').next())) {
        return Err(format!("way to tell the token {text:?} from an earlier one"));
    }
    let ours = model["ignore_merges"] == true;
    let theirs = matches!(scheme, Scheme::ByteLevel { ignores_merges: true, .. });
    // Skipping the merges matters for a token that they miss, if a text can give it whole.
    let comes_whole = |id| {
        let ids = tokenizer.decode(&[id]).and_then(|text| tokenizer.encode_prompt(&text));
        ids.is_ok_and(|ids| ids.ends_with(&[id]))
    };
    let matters = |((text, kind), id): &(&(String, Kind), u32)| {
        *kind == Kind::Normal && merges.apply(text).pieces > 1 && (theirs || comes_whole(*id))
    };
    if ours != theirs
        && let Some(((text, _), _)) = tokens.iter().zip(0..).find(matters)
    {
        return Err(format!("such BPE with this `ignore_merges`, which matters for {text:?}"));
    }

    match scheme {
        Scheme::ByteLevel { name, .. } => {
            metadata.add("tokenizer.ggml.model", "gpt2");
            metadata.add("tokenizer.ggml.pre", name);
            metadata.add("tokenizer.ggml.merges", merges.lines());
        }
        Scheme::SentencePiece { space_prefix } => {
            let has = |text: &str| seen.contains(&Some(text));
            let is_spelt = |byte: u8| byte.is_ascii() && has(&char::from(byte).to_string());
            if let Some(byte) = (0..=u8::MAX).find(|&it| !has(&byte_token(it)) && !is_spelt(it)) {
                return Err(format!("`byte_fallback` without the token {}", byte_token(byte)));
            }
            let score = |(text, kind): &(String, Kind)| match merges.apply(text) {
                merged if merged.pieces == 2 && *kind == Kind::Normal => {
                    Err(format!("way to keep apart the halves of {text:?}, which no merge joins"))
                }
                merged => Ok(merged.score()),
            };
            let scores = tokens.iter().map(score).collect::<Result<Vec<_>, _>>()?;
            metadata.add("tokenizer.ggml.model", "llama");
            metadata.add("tokenizer.ggml.scores", scores);
            metadata.add("tokenizer.ggml.add_space_prefix", space_prefix);
        }
    }
    let (texts, kinds): (Vec<_>, Vec<_>) =
        tokens.iter().map(|(text, kind)| (text.as_str(), *kind as i32)).unzip();
    metadata.add("tokenizer.ggml.tokens", texts);
    metadata.add("tokenizer.ggml.token_type", kinds);
    Ok(())
}

fn tokens(definition: &Value, scheme: Scheme, rows: usize) -> Vec<(String, Kind)> {
    let is_sentencepiece = matches!(scheme, Scheme::SentencePiece { .. });
    let bytes: HashSet<_> = (0..=u8::MAX).filter(|_| is_sentencepiece).map(byte_token).collect();
    let mut tokens: Vec<_> = (0..rows).map(|id| (format!("[PAD{id}]"), Kind::Unused)).collect();
    let mut put = |id: &Value, text: &str, kind| {
        if let Some(token) = id.as_u64().and_then(|id| tokens.get_mut(id as usize)) {
            *token = (text.to_owned(), if bytes.contains(text) { Kind::Byte } else { kind });
        }
    };
    let vocab = &definition["model"]["vocab"];
    vocab.as_object().into_iter().flatten().for_each(|(text, id)| put(id, text, Kind::Normal));
    for token in definition["added_tokens"].as_array().into_iter().flatten() {
        let text = token["content"].as_str().unwrap_or_default();
        match token["special"] == true {
            true => put(&token["id"], text, Kind::Control),
            // Gemma adds its runs of spaces, which a text reaches by the merges alone.
            false if is_sentencepiece && text.contains(SPACE) && vocab.get(text).is_some() => {}
            false => put(&token["id"], text, Kind::UserDefined),
        }
    }
    tokens
}

fn byte_token(byte: u8) -> String {
    format!("<0x{byte:02X}>")
}
