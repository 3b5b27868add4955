//! A model's tokenizer files.

use neox_config::Tokenizer as Files;
use neox_data::{CONVENTION_FILES, Tokenizer};
use serde_json::{Map, Value, json};

use crate::source::{Source, read_json};
use crate::{Error, Result};

const FILE: &str = "tokenizer.json";
/// Far more than the `bytes` tokenizer takes. Larger files are not parsed just to rule it out.
const MAX_BYTES_FILE_LEN: u64 = 1 << 16;

/// The model's tokenizer files, downloaded if need be.
pub(crate) fn locate(source: &Source) -> Result<Option<Files>> {
    let Some((name, path)) = source.first(&[FILE, "vocab.json"])? else {
        return Ok(None);
    };
    if name != FILE {
        return Ok(Some(Files::Gpt2 { vocab: path, merges: source.require("merges.txt")? }));
    }
    for name in CONVENTION_FILES {
        source.first(&[name])?;
    }
    let small = path.metadata().is_ok_and(|file| file.len() <= MAX_BYTES_FILE_LEN);
    Ok(Some(if small && is_bytes(&read_json(&path)?) { Files::Bytes } else { Files::Json(path) }))
}

pub(crate) fn read(source: &Source) -> Result<Tokenizer> {
    let absent =
        || Error::input(source, format!("it has no {FILE}, nor vocab.json and merges.txt"));
    Ok(match locate(source)?.ok_or_else(absent)? {
        Files::Bytes => Tokenizer::bytes(),
        Files::Json(path) => Tokenizer::from_json_file(&path)?,
        Files::Gpt2 { vocab, merges } => Tokenizer::from_gpt2_files(&vocab, &merges)?,
        Files::Hub(name) => Tokenizer::from_hub(&name)?,
    })
}

/// The names and contents of the files from which `AutoTokenizer` makes `tokenizer`.
pub(crate) fn files(
    tokenizer: &Tokenizer,
    max_positions: usize,
) -> Result<[(&'static str, String); 2]> {
    let definition = tokenizer.to_json()?.unwrap_or_else(|| bytes_definition().to_string());
    let eod = tokenizer.decode(&[tokenizer.eod()])?;
    let mut config = json!({
        // This class follows tokenizer.json. Those named after a model put their own rules in.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": eod,
        "eos_token": eod,
        "pad_token": eod,
        "model_max_length": max_positions,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": false,
    });
    for (key, value) in tokenizer.conventions() {
        config[key] = value;
    }
    Ok([(FILE, definition), ("tokenizer_config.json", format!("{config:#}\n"))])
}

/// The `bytes` tokenizer as a BPE with no merges. The token that ends a document is spelt as the
/// NUL that it is, so that no other text is taken for it.
fn bytes_definition() -> Value {
    json!({
        "version": "1.0",
        "added_tokens": [{
            "id": 0, "content": "\0", "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }],
        "decoder": { "type": "Sequence", "decoders": [{ "type": "ByteFallback" }, { "type": "Fuse" }] },
        "model": { "type": "BPE", "byte_fallback": true, "vocab": byte_vocab(), "merges": [] },
    })
}

fn byte_vocab() -> Value {
    let token = |byte: u8| match byte {
        ..0x80 => char::from(byte).to_string(),
        _ => format!("<0x{byte:02X}>"),
    };
    (0..=u8::MAX).map(|byte| (token(byte), byte.into())).collect::<Map<_, _>>().into()
}

/// Looks at the meaning only, since transformers adds defaults when it saves the file again.
fn is_bytes(json: &Value) -> bool {
    json["model"]["vocab"] == byte_vocab()
        && json["model"]["byte_fallback"] == true
        && json["normalizer"].is_null()
        && json["pre_tokenizer"].is_null()
}
