//! The fingerprints that neox8 0.1.0 gave, beside those in checkpoints that it wrote.

use neox_data::{Fields, Preprocess, Tokenizer, earlier_corpora};
use serde_json::Value;

use crate::support::{Scratch, fixture};

fn cases() -> serde_json::Map<String, Value> {
    serde_json::from_slice(&fixture("earlier_fingerprints.json")).unwrap()
}

/// Whether the files of `case` give its fingerprint, once `change` has had them.
fn is_recognised(case: &Value, change: impl Fn(&Scratch)) -> bool {
    let scratch = Scratch::new();
    for (name, content) in case["files"].as_object().unwrap() {
        scratch.write(name, content.as_str().unwrap());
    }
    change(&scratch);
    let path = |key: &str| case[key].as_str().map(|name| scratch.path(name));
    if let Some(input) = path("preprocess") {
        let (inputs, output_prefix) = (vec![input], scratch.path("qa"));
        let job = Preprocess { inputs, output_prefix, append_eod: true, ..Preprocess::default() };
        job.run(&Tokenizer::bytes()).unwrap();
    }
    let fields = case["fields"].as_str().map_or(Fields::default(), |names| names.parse().unwrap());
    let [labels, tokenizer] = ["labels", "tokenizer"].map(path);
    let (data, cache) = ([path("data").unwrap()], scratch.path("cache"));
    let found =
        earlier_corpora(&data, &fields, labels.as_deref(), tokenizer.as_deref(), Some(&cache));
    found.unwrap().iter().any(|corpus| case["fingerprint"] == corpus.fingerprint())
}

#[test]
fn unchanged_files_give_the_checkpoints_fingerprint() {
    assert_eq!(cases().len(), 11);
    for (name, case) in cases() {
        assert!(is_recognised(&case, |_| {}), "{name}");
    }
}

#[test]
fn edited_files_do_not() {
    for (name, case) in cases() {
        let edit = |scratch: &Scratch| {
            let files = case["files"].as_object().unwrap();
            for (file, content) in files.iter().filter(|(file, _)| case["tokenizer"] != **file) {
                let edited = [("side", "bed"), ("tea", "gin"), ("mood", "tone"), ("them", "us")]
                    .into_iter()
                    .chain([(" text", " tale"), ("records", "tapes"), ("some", "no")])
                    .fold(content.as_str().unwrap().to_owned(), |text, (a, b)| text.replace(a, b));
                scratch.write(file, edited);
            }
        };
        assert!(!is_recognised(&case, edit), "{name}");
    }
}

#[test]
fn what_neox8_has_written_in_the_folder_since_is_no_edit() {
    let cases = cases();
    let sample = cases["samples"]["files"]["set/samples.txt"].as_str().unwrap();
    let add_run = |scratch: &Scratch| {
        scratch.write("set/metrics.jsonl", "{\"step\": 1}\n");
        scratch.write("set/global_step1/neox_config.json", "{\n}");
    };
    assert!(is_recognised(&cases["samples"], add_run));
    assert!(is_recognised(&cases["splits"], |scratch| {
        add_run(scratch);
        scratch.write("set/out.jsonl", sample);
    }));
}
