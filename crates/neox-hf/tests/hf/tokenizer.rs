//! A model's tokenizer files, against what transformers made of the same ones.

use std::path::{Path, PathBuf};
use std::{env, fs};

use neox_config::Tokenizer as Files;
use neox_data::{CONVENTION_FILES, Tokenizer};
use neox_hf::{Dtype, Error, Tensor};
use serde_json::{Value, json};

use crate::support::*;

fn cases() -> Vec<Value> {
    serde_json::from_value(read_json(&fixture("tokenizers.json"))).unwrap()
}

/// The folder of one of make_tokenizers.py's cases, with `changes` in place of some of its files.
fn folder(name: &str, changes: Value) -> Folder {
    let case = cases().into_iter().find(|case| case["name"] == name).unwrap();
    let mut files = case["files"].as_object().unwrap().clone();
    files.extend(changes.as_object().unwrap().clone());
    let folder = Folder::with_config(files.remove("config.json").unwrap());
    for (name, content) in files {
        fs::create_dir_all(folder.0.path().join(&name).parent().unwrap()).unwrap();
        match content {
            Value::String(text) => folder.write(&name, text),
            Value::Array(_) if name.ends_with(".model") => {
                folder.write(&name, serde_json::from_value::<Vec<u8>>(content).unwrap());
            }
            _ => folder.write(&name, content.to_string()),
        }
    }
    folder
}

fn open(name: &str, changes: Value) -> neox_hf::Result<Tokenizer> {
    folder(name, changes).open()?.tokenizer()
}

/// As `--tokenizer` opens it, which asks nothing of the model.
fn open_alone(name: &str, changes: Value) -> Tokenizer {
    let folder = folder(name, changes);
    match Files::from_arg(folder.0.path().to_str().unwrap()) {
        Files::Json(path) => Tokenizer::from_json_file(&path),
        Files::Gpt2 { vocab, merges } => Tokenizer::from_gpt2_files(&vocab, &merges),
        Files::SentencePieceFolder(folder) => Tokenizer::from_sentencepiece_folder(&folder),
        other => panic!("{other:?} is not in a folder"),
    }
    .unwrap()
}

fn export(tokenizer: &Tokenizer, to: &Path) -> Tokenizer {
    let shape = Folder::with_config(json!({})).open().unwrap();
    let zeros = |neox_config::Parameter { shape, .. }: &_| {
        let values = vec![0.0; shape.iter().product()];
        Ok::<_, Error>(Tensor::from_values(&values, shape, Dtype::F16))
    };
    let export = exporter(shape.model(), 512, tokenizer, Dtype::F16);
    export.write(to, zeros).unwrap();
    neox_hf::HfModel::from_folder(to).unwrap().tokenizer().unwrap()
}

/// As a checkpoint keeps it.
fn stored(tokenizer: &Tokenizer) -> Tokenizer {
    let folder = tempfile::tempdir().unwrap();
    let [definition, config] =
        ["tokenizer.json", CONVENTION_FILES[0]].map(|it| folder.path().join(it));
    fs::write(&definition, tokenizer.to_json().unwrap()).unwrap();
    fs::write(config, Value::Object(tokenizer.conventions()).to_string()).unwrap();
    Tokenizer::from_json_file(&definition).unwrap()
}

fn meaning(tokenizer: &Tokenizer, texts: &Value) -> Value {
    let encode = |text: &Value| tokenizer.encode(text.as_str().unwrap()).unwrap();
    let mut stops = tokenizer.end_tokens().to_vec();
    stops.sort_unstable();
    json!({
        "ids": texts.as_array().unwrap().iter().map(encode).collect::<Vec<_>>(),
        "size": tokenizer.vocab_size(),
        "eos": tokenizer.eod(),
        "pad": tokenizer.id_in_role("pad_token"),
        "stops": stops,
        "template": tokenizer.conventions().get("chat_template"),
    })
}

#[test]
fn a_folder_means_what_it_does_to_transformers_through_a_checkpoint_and_an_export() {
    let scratch = tempfile::tempdir().unwrap();
    let exports = env::var_os("NEOX8_KEEP_TOKENIZERS").map_or(scratch.path().into(), PathBuf::from);
    for mut case in cases() {
        let (mut expected, name) = (case["meaning"].take(), case["name"].as_str().unwrap());
        let imported = open_alone(name, json!({}));
        assert_eq!(meaning(&imported, &case["texts"]), expected, "{name}");

        let kept = stored(&imported);
        assert_eq!(meaning(&kept, &case["texts"]), expected, "{name}, stored");
        assert_eq!(kept.conventions(), imported.conventions(), "{name}");
        assert_eq!(kept.fingerprint(), imported.fingerprint(), "{name}");

        let exported = export(&kept, &exports.join(name));
        if expected["pad"].is_null() {
            expected["pad"] = expected["eos"].clone();
        }
        assert_eq!(meaning(&exported, &case["texts"]), expected, "{name}, exported");
        assert_eq!(exported.fingerprint(), imported.fingerprint(), "{name}");
    }
}

#[test]
fn an_export_keeps_the_settings_for_generation_and_the_special_tokens() {
    let written = |name: &str, file: &str| {
        let scratch = tempfile::tempdir().unwrap();
        export(&stored(&open(name, json!({})).unwrap()), scratch.path());
        read_json(&scratch.path().join(file))
    };
    let generation = json!({
        "eos_token_id": [0, 6], "do_sample": true, "top_p": 0.5, "bos_token_id": 0, "pad_token_id": 1,
    });
    assert_eq!(written("ends_in_generation_config", "generation_config.json"), generation);
    assert_eq!(written("ends_in_config", "config.json")["eos_token_id"], json!([6, 0]));
    // Training ends its examples with 17, so the export has to stop there too.
    for file in ["config.json", "generation_config.json"] {
        assert_eq!(written("added_tokens_file", file)["eos_token_id"], json!([17, 0]));
    }
    let config = written("extra_tokens", "tokenizer_config.json");
    assert_eq!(config["additional_special_tokens"], json!(["<tool>"]));
    assert_eq!(config["extra_special_tokens"], json!({ "image_token": "<img>" }));
    let config = written("prefix_space_in_the_definition", "tokenizer_config.json");
    assert_eq!(config["add_prefix_space"], true);
}

#[test]
fn a_template_in_the_file_of_a_processor_serves_if_there_is_no_other() {
    let file = json!({ "chat_template.json": { "chat_template": "json" } });
    for (name, expected) in [("nothing_beside", "json"), ("template_file", "a\nb\n")] {
        assert_eq!(open(name, file.clone()).unwrap().conventions()["chat_template"], expected);
    }
}

#[test]
fn a_class_is_not_imposed_on_a_vocabulary_of_another_kind() {
    let tokenizer = open("metaspace", json!({ "tokenizer_config.json": {} })).unwrap();
    assert_eq!(tokenizer.encode("ab ab").unwrap(), [1, 8, 8, 0]);
}

#[test]
fn a_token_without_a_row_is_refused_unless_no_text_needs_it() {
    let with = |role: &str| {
        let files = json!({ "config.json": { "vocab_size": 16 }, "tokenizer_config.json": { role: "<x>" } });
        open("nothing_beside", files)
    };
    let padded = with("pad_token").unwrap();
    assert_eq!((padded.vocab_size(), padded.id_in_role("pad_token")), (16, None));
    assert_refused(with("eos_token"), &["has 17 ids", "`vocab_size` is 16"]);

    // As in Gemma 3, the token is in tokenizer.json as well.
    let definition = open_alone("extra_roles", json!({})).to_json();
    let files = json!({ "config.json": { "vocab_size": 16 }, "tokenizer.json": definition });
    let (text_only, plain) =
        (open("extra_roles", files).unwrap(), open_alone("nothing_beside", json!({})));
    assert_eq!(stored(&text_only).fingerprint(), plain.fingerprint());
}

#[test]
fn a_model_of_bytes_keeps_what_its_folder_adds() {
    let scratch = tempfile::tempdir().unwrap();
    assert_eq!(export(&Tokenizer::bytes(), scratch.path()).vocab_size(), 512);
    fs::write(scratch.path().join("generation_config.json"), r#"{"eos_token_id": [0, 10]}"#)
        .unwrap();
    let tokenizer = neox_hf::HfModel::from_folder(scratch.path()).unwrap().tokenizer().unwrap();
    assert_eq!(tokenizer.end_tokens(), [0, 10]);
    assert_eq!(tokenizer.vocabulary_fingerprint(), Tokenizer::bytes().vocabulary_fingerprint());
}

#[test]
fn a_damaged_file_is_named_with_its_cause() {
    let cases = [
        ("added_tokens.json", json!({ "<x>": "16" }), "not a whole number"),
        ("added_tokens.json", json!([]), "not a JSON object"),
        ("special_tokens_map.json", json!({ "eos_token": 3 }), "3 in `eos_token` is not a token"),
        ("tokenizer_config.json", json!({ "added_tokens_decoder": { "x": "y" } }), "not an id"),
        ("tokenizer_config.json", json!({ "tokenizer_class": "BloomTokenizer" }), "tokenizer.json"),
        ("generation_config.json", json!({ "eos_token_id": [0, "</s>"] }), "not a token id"),
        ("generation_config.json", json!("{"), "not a JSON object"),
    ];
    for (file, content, cause) in cases {
        assert_refused(open("bare_vocabulary", json!({ file: content })), &[file, cause]);
    }
}

#[test]
fn tokenizers_are_compared_by_vocabulary_by_rules_and_as_corrections() {
    let [plain, bare, spaced, added, pieces] =
        ["nothing_beside", "bare_vocabulary", "prefix_space_in_the_config", "decoder", "llama"]
            .map(|name| open(name, json!({})).unwrap());
    let config = json!({ "tokenizer_config.json": { "eos_token": "<|padding|>" } });
    let ending = open("nothing_beside", config).unwrap();
    assert_eq!(bare.vocabulary_fingerprint(), plain.vocabulary_fingerprint());
    for (other, has_same_ids) in [(&spaced, true), (&ending, true), (&added, false)] {
        assert_eq!(other.vocabulary_fingerprint() == plain.vocabulary_fingerprint(), has_same_ids);
        assert_ne!(other.fingerprint(), plain.fingerprint());
        assert!(other.corrects(&plain));
    }
    let unmerged = open("bare_vocabulary", json!({ "merges.txt": "a b" })).unwrap();
    for other in [&added, &pieces, &unmerged, &Tokenizer::bytes()] {
        assert!(!plain.corrects(other));
    }
}
