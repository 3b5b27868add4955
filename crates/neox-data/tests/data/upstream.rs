//! Agreement with files that GPT-NeoX and transformers made.

use std::path::PathBuf;
use std::sync::Arc;
use std::{env, fs};

use neox_data::{Corpus, Hub, Preprocess, SampleOrder, Samples, Tokenizer};
use serde_json::{Value, json};

use crate::support::{Scratch, read_json};
use crate::tokenizer::assert_preprocess_agrees;

fn wikitext(name: &str) -> PathBuf {
    let data = env::var_os("NEOX8_SHARED_DATA").expect("NEOX8_SHARED_DATA names the data folder");
    PathBuf::from(data).join("wikitext-2").join(name)
}

#[test]
#[ignore = "needs NEOX8_SHARED_DATA, and downloads from huggingface.co"]
fn preprocess_gives_gpt_neoxs_files_byte_for_byte() {
    let tokenizer =
        Tokenizer::from_hub(&Hub::from_env().unwrap(), "EleutherAI/pythia-14m").unwrap();
    assert_eq!((tokenizer.vocab_size(), tokenizer.eod()), (50_277, 0));
    let scratch = Scratch::new();
    for (part, tokens) in [("test", 295_224), ("valid", 258_119)] {
        let job = Preprocess {
            inputs: vec![wikitext(&format!("{part}.jsonl"))],
            output_prefix: scratch.path(part),
            append_eod: true,
            ..Preprocess::default()
        };
        let written = job.run(&tokenizer).unwrap();
        assert_eq!((written.documents, written.tokens), (60, tokens));
        for name in ["bin", "idx"].map(|extension| format!("{part}_text_document.{extension}")) {
            let [ours, theirs] = [scratch.path(&name), wikitext(&name)].map(fs::read);
            assert!(ours.unwrap() == theirs.unwrap(), "{name} differs");
        }
    }
}

#[test]
#[ignore = "needs NEOX8_SHARED_DATA"]
fn samples_come_in_gpt_neoxs_order() {
    let reference = read_json(&wikitext("test_sample_order.json"));
    let number = |pointer| reference.pointer(pointer).unwrap().as_u64().unwrap();
    let (seq_length, seed) = (number("/seq_length") as usize, number("/seed") as u32);
    let order = SampleOrder::packed(number("/num_samples"), seq_length, seed, 50_277);
    let documents = number("/documents/0") as usize..number("/documents/1") as usize;
    let corpus = Arc::new(Corpus::open(&wikitext("test_text_document")).unwrap());
    let samples = Samples::new(corpus, documents, order).unwrap();
    let expected = reference["samples"].as_object().unwrap();
    assert!(!expected.is_empty());
    for (index, ids) in expected {
        assert_eq!(
            &json!(samples.get(index.parse().unwrap()).unwrap().tokens),
            ids,
            "sample {index}"
        );
    }
}

#[test]
#[ignore = "downloads from huggingface.co"]
fn gpt2_files_agree_with_transformers() {
    let hub = Hub::from_env().unwrap();
    let [vocab, merges] = ["vocab.json", "merges.txt"]
        .map(|name| hub.file("openai-community/gpt2", "main", name).unwrap());
    let tokenizer = Tokenizer::from_gpt2_files(&vocab, &merges).unwrap();
    assert_eq!((tokenizer.vocab_size(), tokenizer.eod()), (50_257, 50_256));

    let cases: Vec<Value> = serde_json::from_str(include_str!("fixtures/gpt2.json")).unwrap();
    assert!(!cases.is_empty());
    for case in cases {
        let text = case["text"].as_str().unwrap();
        let ids = tokenizer.encode(text).unwrap();
        assert_eq!(json!(ids), case["ids"], "{text:?}");
        assert_eq!(tokenizer.decode(&ids).unwrap(), text);
    }
}

#[test]
#[ignore = "downloads from huggingface.co"]
fn pythias_ids_and_byte_counts_hold_around_every_kind_of_space() {
    let tokenizer =
        Tokenizer::from_hub(&Hub::from_env().unwrap(), "EleutherAI/pythia-14m").unwrap();
    let alphabet = ["a", "'s", "語", "\u{301}", " ", "\n", "\t", "\u{a0}", "<|endoftext|>"];
    assert_preprocess_agrees(&tokenizer, &alphabet, 4);
    let latin: Vec<_> = ('\0'..'\u{370}')
        .chain('\u{1ff0}'..'\u{2130}')
        .map(|c| format!("a{c}{c}1 {c}'{c}"))
        .collect();
    assert_preprocess_agrees(&tokenizer, &latin.iter().map(String::as_str).collect::<Vec<_>>(), 1);

    let (text, lengths) = ("naïve    語🙂\n", tokenizer.byte_lengths().unwrap());
    let ids = tokenizer.encode(&format!("{text}<|endoftext|>")).unwrap();
    assert_eq!(ids.iter().map(|&id| lengths[id as usize]).sum::<u32>(), text.len() as u32);
}
