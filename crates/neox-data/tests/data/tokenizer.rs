use neox_data::{Corpus, Preprocess, Result, Tokenizer};
use serde_json::{Value, json};

use crate::support::{Scratch, assert_refused, documents};

const VOCAB: &str = r#"{"a": 0, "b": 1, "Ġ": 2, "Ċ": 3, "ab": 4, "Ġab": 5, "<|endoftext|>": 6}"#;
const MERGES: &str = "#version: 0.2\na b\nĠ ab\n";

fn gpt2(vocab: &str, merges: &str) -> Result<Tokenizer> {
    let scratch = Scratch::new();
    Tokenizer::from_gpt2_files(&scratch.write("vocab.json", vocab), &scratch.write("m.txt", merges))
}

pub fn tiny_gpt2() -> Tokenizer {
    gpt2(VOCAB, MERGES).unwrap()
}

/// Checks that `Preprocess`, which may go word by word, gives each text the ids of the whole.
#[track_caller]
pub fn assert_preprocess_agrees(tokenizer: &Tokenizer, alphabet: &[&str], len: usize) {
    let longer = |texts: Vec<String>| {
        let extended = |text: String| alphabet.iter().map(move |next| format!("{text}{next}"));
        texts.into_iter().flat_map(extended).collect()
    };
    let texts = (0..len).fold(vec![String::new()], |texts, _| longer(texts));
    let lines: String = texts.iter().map(|text| format!("{}\n", json!({ "text": text }))).collect();
    let scratch = Scratch::new();
    let (inputs, output_prefix) = (vec![scratch.write("a.jsonl", lines)], scratch.path("c"));
    let written = Preprocess { inputs, output_prefix, ..Preprocess::default() }.run(tokenizer);
    let ours = documents(&Corpus::open(&written.unwrap().prefix).unwrap());
    let whole = texts.iter().map(|text| (text, tokenizer.encode(text).unwrap()));
    let expected: Vec<_> = whole.filter(|(_, ids)| !ids.is_empty()).collect();
    assert_eq!(ours.len(), expected.len());
    for (ours, (text, ids)) in ours.iter().zip(&expected) {
        assert_eq!(ours, ids, "{text:?}");
    }
}

/// `tokenizer` as a checkpoint keeps it, which must have its fingerprint.
pub fn stored(tokenizer: &Tokenizer) -> Tokenizer {
    let scratch = Scratch::new();
    scratch.write("tokenizer_config.json", Value::Object(tokenizer.conventions()).to_string());
    let definition = scratch.write("tokenizer.json", tokenizer.to_json().unwrap());
    let stored = Tokenizer::from_json_file(&definition).unwrap();
    assert_eq!(stored.fingerprint(), tokenizer.fingerprint());
    stored
}

fn load(json: &str) -> Result<Tokenizer> {
    Tokenizer::from_json_file(&Scratch::new().write("t.json", json))
}

/// The tiny tokenizer's JSON, changed and loaded again.
fn edited(edit: impl FnOnce(&mut Value)) -> Result<Tokenizer> {
    let mut json = serde_json::from_str(&tiny_gpt2().to_json().unwrap()).unwrap();
    edit(&mut json);
    load(&format!("{json:#}"))
}

#[test]
fn bytes_are_their_own_ids() {
    let bytes = Tokenizer::bytes();
    assert_eq!((bytes.vocab_size(), bytes.eod(), bytes.to_json()), (512, 0, None));
    assert_eq!(bytes.encode("é\n").unwrap(), [0xc3, 0xa9, 10]);
    assert_eq!(bytes.decode(&[0xc3, 0xa9, 10]).unwrap(), "é\n");
    assert_eq!(bytes.decode(&[0xc3, 97, 256 + 97]).unwrap(), "\u{fffd}a\u{fffd}");
    assert_refused(bytes.decode(&[512]), &["token id 512"]);
}

#[test]
fn gpt2_files_merge_bytes_and_decode_back() {
    let tokenizer = tiny_gpt2();
    assert_eq!((tokenizer.vocab_size(), tokenizer.eod()), (7, 6));
    let (text, ids) = ("ab ab\nba<|endoftext|>", [4, 5, 3, 1, 0, 6]);
    assert_eq!(tokenizer.encode(text).unwrap(), ids);
    assert_eq!(tokenizer.decode(&ids).unwrap(), text);
    assert_refused(tokenizer.decode(&[7]), &["token id 7"]);
}

#[test]
fn the_fingerprint_follows_the_rules_and_not_the_way_they_were_saved() {
    let original = tiny_gpt2().fingerprint();
    let from_windows = format!("\u{feff}{}\r\n", MERGES.replace('\n', "\r\n"));
    assert_eq!(gpt2(&format!("\u{feff}{VOCAB}"), &from_windows).unwrap().fingerprint(), original);
    assert_eq!(edited(|_| {}).unwrap().fingerprint(), original);
    assert_ne!(gpt2(VOCAB, "a b").unwrap().fingerprint(), original);
    assert_ne!(Tokenizer::bytes().fingerprint(), original);
}

#[test]
fn truncation_and_padding_do_not_touch_documents() {
    let tokenizer = edited(|json| {
        json["truncation"] =
            json!({"max_length": 2, "stride": 0, "strategy": "LongestFirst", "direction": "Right"});
        json["padding"] = json!({
            "strategy": {"Fixed": 8}, "direction": "Right",
            "pad_id": 6, "pad_type_id": 0, "pad_token": "<|endoftext|>",
        });
    });
    assert_eq!(tokenizer.unwrap().encode("ab ab ab").unwrap(), [4, 5, 5]);
}

#[test]
fn tokenizers_that_look_past_a_word_are_given_whole_texts() {
    let edits: [fn(&mut Value); 6] = [
        |_| {},
        |json| json["pre_tokenizer"]["add_prefix_space"] = json!(true),
        |json| json["normalizer"] = json!({"type": "Prepend", "prepend": "b"}),
        |json| json["added_tokens"][0]["rstrip"] = json!(true),
        |json| json["added_tokens"][0]["content"] = json!("a b"),
        |json| {
            json["post_processor"] =
                json!({"type": "BertProcessing", "sep": ["a", 0], "cls": ["b", 1]})
        },
    ];
    for edit in edits {
        assert_preprocess_agrees(
            &edited(edit).unwrap(),
            &["a", "b", " ", "\n", "<|endoftext|>"],
            4,
        );
    }
}

#[test]
fn a_token_is_as_long_as_the_bytes_that_it_stands_for() {
    assert_eq!(tiny_gpt2().byte_lengths().unwrap(), [1, 1, 1, 1, 2, 3, 0]);
    let bytes = Tokenizer::bytes().byte_lengths().unwrap();
    assert_eq!([0, 1, 255, 256].map(|id| bytes[id]), [0, 1, 1, 0]);
    let spaces = json!({
        "id": 4, "content": "▁▁", "special": false,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    });
    let pieces = json!({
        "added_tokens": [spaces],
        "model": {"type": "BPE", "vocab": {"</s>": 0, "▁é": 1, "<0xC3>": 2, "a": 3}, "merges": []},
        "decoder": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"},
    });
    assert_eq!(load(&pieces.to_string()).unwrap().byte_lengths().unwrap(), [0, 3, 1, 1, 2]);
}

#[test]
fn bad_gpt2_files_are_named_with_their_cause() {
    assert_refused(gpt2(MERGES, VOCAB), &["vocab.json", "not a GPT-2 vocabulary"]);
    assert_refused(gpt2(r#"{"a": 0, "b": 1, "ab": 2}"#, "a b"), &["vocab.json", "<|endoftext|>"]);
    assert_refused(gpt2(VOCAB, "#version: 0.2\na b\nb\n"), &["m.txt, line 3", "two tokens"]);
    assert_refused(gpt2(VOCAB, "a b\nb a\n"), &["m.txt, line 2", "\"ba\" is not in"]);
    assert_refused(gpt2(VOCAB, ""), &["m.txt", "no merges"]);
}

#[test]
fn a_bad_tokenizer_json_is_named_with_its_cause() {
    assert_refused(load("{"), &["t.json", "not JSON"]);
    assert_refused(load(VOCAB), &["t.json", "merges.txt"]);
    assert_refused(load(r#"{"model": {"type": "Other"}}"#), &["t.json", "not a usable"]);
    let unending = r#"{"model": {"type": "BPE", "vocab": {"a": 0}, "merges": []}}"#;
    assert_refused(load(unending), &["t.json", "no end-of-document token"]);
    let long_merge = edited(|json| json["model"]["merges"] = json!([["<|endoftext|>", "a"]]));
    assert_refused(long_merge, &["t.json", "not in the vocabulary"]);
    let odd_merge = edited(|json| json["model"]["merges"] = json!([["a", 1]]));
    assert_refused(odd_merge, &["t.json", "a pair of tokens"]);
    let huge_id = edited(|json| json["model"]["vocab"]["z"] = json!(u32::MAX));
    assert_refused(huge_id, &["t.json", "over the limit"]);
}
