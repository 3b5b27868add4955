//! `neox8 eval`, on models whose loss can be worked out by hand.

use std::f64::consts::LN_2;

use neox_data::Tokenizer;
use serde_json::json;

use super::{BYTE_ROWS, assert_figure};
use crate::{Project, assert_names};

/// What the model below spends on an `a`, and on any other token.
const A_NATS: f64 = LN_2;
const OTHER_NATS: f64 = 6.929_516_770_763_65;

/// `half` gives `a` half of the probability, and each of the other 511 ids 1/1022.
fn project() -> Project {
    let project = Project::new();
    let logit = |id| if id == usize::from(b'a') { 511f32.ln() } else { 0.0 };
    project.write_constant_model("half", (&Tokenizer::bytes(), BYTE_ROWS), logit);
    project
}

#[test]
fn every_token_but_the_first_is_scored_once_whatever_the_window() {
    let project = project();
    project.write("data.jsonl", json!({ "text": "-".to_owned() + &"aé".repeat(1000) }).to_string());
    // Each `é` is two tokens and two bytes. The end of the document is a token and no byte.
    let nats = 1000.0 * A_NATS + 2001.0 * OTHER_NATS;
    for length in ["", "--seq-length 7", "--seq-length 30"] {
        let score = project.score(&format!("half --data data.jsonl {length}"));
        assert_eq!([&score["tokens"], &score["bytes"]], [3001, 3000]);
        assert_figure(&score["loss"], nats / 3001.0, 2e-5);
        assert_figure(&score["perplexity"], (nats / 3001.0).exp(), 2e-3);
        assert_figure(&score["bits_per_byte"], nats / LN_2 / 3000.0, 2e-5);
    }
}

#[test]
fn max_samples_takes_windows_from_the_start() {
    let project = project();
    project.write("data.jsonl", r#"{"body": "-aaaaaabbbbbb"}"#);
    let line = "eval half --data data.jsonl --field body --seq-length 3 --max-samples 2";
    let printed = project.run(&format!("{line} --device cpu")).stdout;
    let words: Vec<_> = printed.split_whitespace().collect();
    assert_eq!(words.join(" "), "loss 0.69315 perplexity 2.000 bits per byte 1.00000 tokens 6");
}

#[test]
fn only_completions_are_scored() {
    let project = project();
    project
        .write("data.jsonl", "{\"prompt\": \"xxxxxxxxxxx\", \"completion\": \"aaa\"}\n".repeat(2));
    let score = project.score("half --data data.jsonl --seq-length 4");
    assert_eq!([&score["tokens"], &score["bytes"]], [8, 6]);
    assert_figure(&score["loss"], (3.0 * A_NATS + OTHER_NATS) / 4.0, 2e-6);

    let first = project.score("half --data data.jsonl --seq-length 4 --max-samples 1");
    assert_eq!(first["tokens"], 4);
}

#[test]
fn bad_input_is_named_and_overflow_fails_the_run() {
    let project = project();
    let eval = |rest: &str, code| project.error(&format!("eval {rest} --device cpu"), code);
    assert_names(
        &eval("half --data corpus.jsonl --seq-length 33", 2),
        &["--seq-length", "33", "32"],
    );
    assert_names(&eval("half --data absent.jsonl", 2), &["absent.jsonl"]);
    assert_names(&eval("./absent --data corpus.jsonl", 2), &["absent"]);

    project.write_constant_model("huge", (&Tokenizer::bytes(), BYTE_ROWS), |_| 1e5);
    assert_names(&eval("huge --data corpus.jsonl --precision fp16", 1), &["not finite"]);
    let generate = "generate huge --prompt a --precision fp16 --device cpu";
    assert_names(&project.error(generate, 1), &["not finite"]);
}
