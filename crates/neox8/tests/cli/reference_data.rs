//! Against files that GPT-NeoX itself wrote. These download a tokenizer.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use crate::{Project, finish};

const TOKENIZER: &str = "--tokenizer EleutherAI/pythia-14m";

pub fn reference(name: &str) -> PathBuf {
    let root =
        std::env::var_os("NEOX8_SHARED_DATA").expect("NEOX8_SHARED_DATA names the reference data");
    PathBuf::from(root).join(name)
}

#[test]
#[ignore = "needs NEOX8_SHARED_DATA"]
fn preprocess_reproduces_upstreams_files() {
    let project = Project::new();
    for part in ["test", "valid"] {
        let mut command = project.command(&format!(
            "preprocess --output-prefix {part} {TOKENIZER} --append-eod --input"
        ));
        finish(command.arg(reference(&format!("wikitext-2/{part}.jsonl"))), 0);
        for name in ["bin", "idx"].map(|extension| format!("{part}_text_document.{extension}")) {
            assert!(
                project.read(&name) == fs::read(reference("wikitext-2").join(&name)).unwrap(),
                "{name}"
            );
        }
    }
}

#[test]
#[ignore = "needs NEOX8_SHARED_DATA"]
fn samples_come_in_upstreams_order() {
    let project = Project::new();
    let order: Value =
        serde_json::from_slice(&fs::read(reference("wikitext-2/test_sample_order.json")).unwrap())
            .unwrap();
    let samples = order["samples"].as_object().unwrap();
    assert_eq!(samples.len(), 6);
    for (index, expected) in samples {
        // 5000 steps of 4 samples, from 50 of the 60 documents.
        let settings = "--set seq_length=32 --set train_iters=5000 --set split=50,10,0";
        let mut command =
            project.command(&format!("samples --index {index} {TOKENIZER} {settings}"));
        command
            .arg(reference("neox-configs/bnb_125M.yml"))
            .arg("--data")
            .arg(reference("wikitext-2/test_text_document"));
        assert_eq!(
            serde_json::from_str::<Value>(&finish(&mut command, 0).stdout).unwrap(),
            *expected,
            "sample {index}"
        );
    }
}
