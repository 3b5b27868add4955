//! A model's tokenizer files.

use std::path::Path;

use neox_config::Tokenizer as Files;
use neox_data::{GENERATION_CONFIG, MODEL_CONFIG, Tokenizer};
use serde_json::{Map, Value, json};

use crate::source::Source;
use crate::{Error, Result};

const FILE: &str = "tokenizer.json";
const VOCAB_FILE: &str = "vocab.json";
const PIECES_FILE: &str = "tokenizer.model";
/// Far more than the `bytes` tokenizer takes. Larger files are not parsed just to rule it out.
const MAX_BYTES_FILE_LEN: u64 = 1 << 16;

/// The model's tokenizer files, downloaded if need be.
pub(crate) fn locate(source: &Source) -> Result<Option<Files>> {
    let folder = match source {
        Source::Folder(folder) => folder.clone(),
        Source::Hub { hub, repo, revision } => match hub.tokenizer_folder(repo, revision) {
            Err(neox_data::Error::NotOnHub { .. })
                if source.first(&[FILE, VOCAB_FILE, PIECES_FILE])?.is_none() =>
            {
                return Ok(None);
            }
            folder => folder?,
        },
    };
    let [path, vocab] = [FILE, VOCAB_FILE].map(|name| folder.join(name));
    Ok(match (path.is_file(), vocab.is_file()) {
        (true, _) if is_bytes(&path)? => Some(Files::Bytes),
        (true, _) => Some(Files::Json(path)),
        (false, true) => Some(Files::Gpt2 { vocab, merges: source.require("merges.txt")? }),
        (false, false) => {
            folder.join(PIECES_FILE).is_file().then_some(Files::SentencePieceFolder(folder))
        }
    })
}

pub(crate) fn read(source: &Source) -> Result<Tokenizer> {
    let absent = || {
        Error::input(
            source,
            format!("it has no {FILE}, nor {PIECES_FILE}, nor vocab.json and merges.txt"),
        )
    };
    Ok(match locate(source)?.ok_or_else(absent)? {
        Files::Bytes => Tokenizer::bytes(),
        Files::Json(path) => Tokenizer::from_json_file(&path)?,
        Files::Gpt2 { vocab, merges } => Tokenizer::from_gpt2_files(&vocab, &merges)?,
        Files::SentencePiece(path) => Tokenizer::from_sentencepiece_file(&path)?,
        Files::SentencePieceFolder(folder) => Tokenizer::from_sentencepiece_folder(&folder)?,
        Files::Tiktoken(name) => Tokenizer::from_tiktoken(&name)?,
        Files::Hub(name) => Tokenizer::from_hub(&neox_data::Hub::from_env()?, &name)?,
    })
}

/// The names and contents of the files from which `AutoTokenizer` makes `tokenizer`.
pub(crate) fn files(
    tokenizer: &Tokenizer,
    max_positions: usize,
) -> Result<[(&'static str, String); 2]> {
    let definition = tokenizer.to_json().unwrap_or_else(|| bytes_definition().to_string());
    let eod = tokenizer.token(tokenizer.eod());
    let mut config = json!({
        "bos_token": eod,
        "eos_token": eod,
        "pad_token": eod,
        "model_max_length": max_positions,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": false,
    });
    for (key, value) in tokenizer.conventions() {
        if ![GENERATION_CONFIG, MODEL_CONFIG].contains(&key.as_str()) {
            config[key] = value;
        }
    }
    Ok([(FILE, definition), ("tokenizer_config.json", format!("{config:#}\n"))])
}

/// The token ids that belong in `config.json`, and the whole of `generation_config.json`. Both keep
/// what the model came with, and gain the end token that training has taught it.
pub(crate) fn configs(tokenizer: &Tokenizer) -> [Map<String, Value>; 2] {
    let (eod, conventions) = (tokenizer.eod(), tokenizer.conventions());
    let [mut model, mut generation] = [MODEL_CONFIG, GENERATION_CONFIG]
        .map(|key| conventions.get(key).and_then(Value::as_object).cloned().unwrap_or_default());
    let in_role = |role| tokenizer.id_in_role(role).unwrap_or(eod).into();
    let ends = match tokenizer.end_tokens() {
        [only] => json!(only),
        several => json!(several),
    };

    let bos = model.entry("bos_token_id").or_insert_with(|| in_role("bos_token")).clone();
    let pad = model.get("pad_token_id").cloned().unwrap_or_else(|| in_role("pad_token"));
    let stated = model.entry("eos_token_id").or_insert(eod.into());
    if *stated != eod && !stated.as_array().is_some_and(|ids| ids.contains(&eod.into())) {
        *stated = ends.clone();
    }
    generation.entry("bos_token_id").or_insert(bos);
    generation.insert("eos_token_id".into(), ends);
    generation.entry("pad_token_id").or_insert(pad);
    [model, generation]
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
    let entry = |id: u32| Some((Tokenizer::bytes().token(id)?, id.into()));
    (0..).map_while(entry).collect::<Map<_, _>>().into()
}

/// Whether the file is the `bytes` tokenizer, to which the folder adds nothing. Only the meaning is
/// looked at, since transformers adds defaults when it saves the files again.
fn is_bytes(path: &Path) -> Result<bool> {
    if !path.metadata().is_ok_and(|file| file.len() <= MAX_BYTES_FILE_LEN) {
        return Ok(false);
    }
    let (tokenizer, bytes) = (Tokenizer::from_json_file(path)?, Tokenizer::bytes());
    let json: Value = tokenizer.to_json().and_then(|json| json.parse().ok()).unwrap_or_default();
    let [[_, mut generation], [_, plain]] = [&tokenizer, &bytes].map(configs);
    generation.retain(|key, _| key != "use_cache" && !key.starts_with("output_"));
    Ok(tokenizer.vocabulary_fingerprint() == bytes.vocabulary_fingerprint()
        && json["model"]["byte_fallback"] == true
        && json["normalizer"].is_null()
        && json["pre_tokenizer"].is_null()
        && tokenizer.encode("")?.is_empty()
        && !tokenizer.conventions().contains_key("chat_template")
        && generation == plain)
}
