//! SentencePiece's models, against what its own library made of them.

use neox_data::{Result, Tokenizer};
use serde_json::{Value, json};

use crate::support::{Scratch, assert_refused, fixture};
use crate::tokenizer::stored;

fn model(name: &str) -> Vec<u8> {
    fixture(&format!("spm/{name}.model"))
}

fn load(bytes: &[u8]) -> Result<Tokenizer> {
    Tokenizer::from_sentencepiece_file(&Scratch::new().write("pieces.model", bytes))
}

#[test]
fn a_model_and_its_stored_copy_give_sentencepieces_ids() {
    let rows: Vec<Value> = serde_json::from_slice(&fixture("spm/expected.json")).unwrap();
    for rows in rows.chunk_by(|a, b| a["model"] == b["model"]) {
        let original = load(&model(rows[0]["model"].as_str().unwrap())).unwrap();
        for tokenizer in [stored(&original), original] {
            for row in rows {
                let ids = tokenizer.encode(row["text"].as_str().unwrap()).unwrap();
                assert_eq!(json!(ids), row["ids"], "{row}");
                if !row["decoded"].is_null() {
                    assert_eq!(tokenizer.decode(&ids).unwrap(), row["decoded"], "{row}");
                }
            }
        }
    }
}

#[test]
fn a_document_ends_with_endoftext_or_else_the_models_end_piece() {
    for (name, end) in [("unigram", "<|endoftext|>"), ("llama", "</s>")] {
        let tokenizer = load(&model(name)).unwrap();
        assert_eq!(tokenizer.token(tokenizer.eod()).unwrap(), end);
    }
}

#[test]
fn only_a_models_folder_gives_it_a_start_token() {
    let scratch = Scratch::new();
    let path = scratch.write("tokenizer.model", model("llama"));
    scratch.write("tokenizer_config.json", r#"{"add_bos_token": true}"#);
    let alone = Tokenizer::from_sentencepiece_file(&path).unwrap().encode("the").unwrap();
    let in_folder = Tokenizer::from_sentencepiece_folder(&scratch.path("")).unwrap();
    assert_eq!(in_folder.encode("the").unwrap(), [&[1], &alone[..]].concat());
}

#[test]
fn a_wrong_or_unsupported_file_is_named_with_its_cause() {
    // A field that comes again is merged into the first.
    let with = |field: &[u8]| [&model("llama"), field].concat();
    let cases = [
        (Vec::new(), "empty or cut short"),
        (br#"{"model": {}}"#.into(), "HFTokenizer"),
        (b"IQ== 0\nIg== 1\n".into(), "tiktoken's ranks"),
        (b"version https://git-lfs.github.com/spec/v1\n".into(), "git lfs pull"),
        (with(b"\x0a\x05\x0a\x03<s>"), "the piece \"<s>\" twice"),
        (with(b"\x0a\x00"), "has 0 bytes"),
        (with(b"\x0a\x08\x0a\x01~\x15\0\0\xc0\x7f"), "the score NaN"),
        (with(b"\x0a\x06\x0a\x02tt\x18\x05"), "unused pieces, such as \"tt\""),
        (with(b"\x12\x02\x18\x03"), "`model_type` word"),
        (with(b"\x12\x03\xc0\x01\x01"), "`treat_whitespace_as_suffix`"),
        (with(b"\x1a\x06\x12\x04\xff\xff\xff\xff"), "normalising text is damaged"),
    ];
    for (bytes, cause) in cases {
        assert_refused(load(&bytes), &["pieces.model", cause]);
    }
}

#[test]
fn a_damaged_model_is_refused_or_works() {
    let whole = model("unigram");
    let text: String = (1..=0xff_u8).map(char::from).chain("e\u{301}\u{fb01}".chars()).collect();
    let mut refused = 0;
    for at in (0..whole.len()).step_by(7) {
        assert_refused(load(&whole[..at]), &["pieces.model"]);
        let mut flipped = whole.clone();
        flipped[at] ^= 0x55;
        match load(&flipped) {
            Ok(tokenizer) => assert!(!tokenizer.encode(&text).unwrap().is_empty()),
            Err(error) => refused += usize::from(error.to_string().contains("is damaged")),
        }
    }
    assert!(refused > 0);
}
