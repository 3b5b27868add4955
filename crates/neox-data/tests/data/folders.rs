//! Which files of a folder are data, and of which split.

use neox_data::{Corpus, Fields, Inputs, Preprocess, Split, Tokenizer};

use crate::support::{Scratch, assert_refused, fixture, texts};

const SAMPLE: &str = r#"{"context":"a","text":"b","length":1,"finished":false,"message":null,"duration_seconds":0.1}"#;

/// The folder `set`, with files that each hold one document: their own name.
fn folder(names: &str) -> Scratch {
    let scratch = Scratch::new();
    for name in names.split_whitespace() {
        let content =
            if name.contains(".json") { format!(r#"{{"text": "{name}"}}"#) } else { name.into() };
        scratch.write(&format!("set/{name}"), content);
    }
    scratch
}

fn joined(documents: &[String]) -> String {
    documents.join(" ").replace('\0', "")
}

fn training(scratch: &Scratch) -> String {
    joined(&texts(&scratch.load(&["set"], &Fields::default()).unwrap()))
}

/// The documents of each part of a run.
fn parts(scratch: &Scratch, shares: [f64; 3]) -> [String; 3] {
    let inputs = Inputs::list(&[scratch.path("set")], &Fields::default()).unwrap();
    Split::ALL.map(|split| {
        let part = inputs.part(split, shares, &Tokenizer::bytes(), Some(&scratch.path("cache")));
        let (corpus, range) = part.unwrap();
        assert_eq!(inputs.has(split, shares), !range.is_empty());
        joined(&texts(&corpus)[range])
    })
}

#[test]
fn the_splits_are_what_their_names_say() {
    for splits in [
        [
            "data/train-00000-of-00002.jsonl data/train-00001-of-00002.jsonl",
            "data/validation-00000-of-00001.jsonl",
            "data/test-00000-of-00001.jsonl",
        ],
        ["train.jsonl", "valid.jsonl", "test.jsonl"],
        ["Train.JSON.json", "DEV.json", "TestSet.json"],
        ["qa_train_v2.jsonl", "qa_val_v2.jsonl", "qa_test_v2.jsonl"],
        ["train_sft-0.jsonl", "qaEval.jsonl", "held-out.jsonl"],
        ["train/a.jsonl train/unit_test.jsonl", "val/a.jsonl", "test/a.jsonl"],
        ["train_test/train.jsonl", "training_data/dev.jsonl", "train_test/test.jsonl"],
        ["wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"],
        ["train/a.md", "split=validation/a.md", "testing/a.md"],
        ["corpus.txt", "valid.txt", "test.txt"],
        ["qa.jsonl", "dev_qa.jsonl", "qa.test.jsonl"],
        ["chat_log_train.txt", "chat_log_valid.txt", "test_prompts.txt"],
        ["train/captains_log.txt train/credit_card.txt", "val/log_1.txt", "test/log_2.txt"],
        ["train/dev.jsonl", "val/test.jsonl", "test/train.jsonl"],
    ] {
        let scratch = folder(&format!("README.md {}", splits.join(" ")));
        assert_eq!(parts(&scratch, [8.0, 1.0, 1.0]), splits);
        assert_eq!(training(&scratch), splits[0]);
    }
}

#[test]
fn a_hub_data_set_in_parquet_trains_on_its_training_split_alone() {
    let scratch = Scratch::new();
    for (split, file) in [("train", "zstd"), ("validation", "joined"), ("test", "joined")] {
        let name = format!("set/data/{split}-00000-of-00001.parquet");
        scratch.write(&name, fixture(&format!("{file}.parquet")));
    }
    assert_eq!(parts(&scratch, [1.0; 3]), ["one café one five", "note Q:A", "note Q:A"]);
}

#[test]
fn only_validation_keeps_its_share_beside_a_named_split() {
    let scratch = folder("train-1.jsonl train-2.jsonl test.jsonl");
    assert_eq!(parts(&scratch, [1.0; 3]), ["train-1.jsonl", "train-2.jsonl", "test.jsonl"]);
    let scratch = folder("train-1.jsonl train-2.jsonl dev.jsonl");
    assert_eq!(parts(&scratch, [1.0; 3]), ["train-1.jsonl train-2.jsonl", "dev.jsonl", ""]);
    let scratch = folder("more.jsonl train-1.jsonl train-2.jsonl");
    assert_eq!(parts(&scratch, [1.0; 3]), ["more.jsonl", "train-1.jsonl", "train-2.jsonl"]);
}

#[test]
fn a_title_is_not_a_split() {
    for names in [
        "README.md dev/setup.md models.md testing.md training.md",
        "a.txt b.txt c.txt dev-notes.txt driving-test.txt e.txt night-train.txt",
        "contest.jsonl latest.jsonl unit_test_cases.jsonl",
        "cooking.jsonl dog_training.jsonl unit_testing.jsonl",
        "dev_to_articles.jsonl",
        "a.jsonl chat_log_1.txt log_2.txt",
    ] {
        assert_eq!(training(&folder(names)), names);
    }
    assert_eq!(training(&folder("README.md test/a.md train/a.md")), "train/a.md");
    assert_eq!(
        training(&folder("a.txt b.txt c.txt test.txt train.txt")),
        "a.txt b.txt c.txt train.txt"
    );
}

#[test]
fn a_file_that_may_or_may_not_be_held_out_is_refused() {
    for (names, words) in [
        ("train.jsonl test.jsonl all.jsonl", ["all.jsonl", "the whole that they were cut from"]),
        ("train.jsonl test.jsonl more/a.jsonl", ["more/a.jsonl", "into a folder `train`"]),
        ("cooking.jsonl web_dev.jsonl", ["web_dev.jsonl", "validation split or one more topic"]),
    ] {
        assert_refused(folder(names).load(&["set"], &Fields::default()), &words);
    }
}

#[test]
fn held_out_files_are_trained_on_only_when_they_are_named_directly() {
    let scratch = folder("test.jsonl");
    assert_refused(scratch.load(&["set"], &Fields::default()), &["set", "name the file itself"]);
    assert_eq!(
        texts(&scratch.load(&["set/test.jsonl"], &Fields::default()).unwrap()),
        ["test.jsonl\0"]
    );
}

#[test]
fn a_folder_is_scored_on_what_it_holds_out() {
    for (names, split, expected) in [
        ("train.jsonl dev.jsonl test.jsonl", Split::Test, "test.jsonl"),
        ("train.jsonl dev.jsonl test.jsonl", Split::Validation, "dev.jsonl"),
        ("train.jsonl dev.jsonl", Split::Test, "dev.jsonl"),
        ("a.jsonl b.jsonl", Split::Test, "a.jsonl b.jsonl"),
    ] {
        let scratch = folder(names);
        let inputs = Inputs::list(&[scratch.path("set")], &Fields::default()).unwrap();
        let corpus = inputs.load(split, &Tokenizer::bytes(), Some(&scratch.path("cache")));
        assert_eq!(joined(&texts(&corpus.unwrap())), expected);
    }
}

#[test]
fn preprocess_gives_each_split_a_pair_of_its_own() {
    let scratch = folder("train.jsonl dev.jsonl test.jsonl");
    let (inputs, output_prefix) = (vec![scratch.path("set")], scratch.path("c"));
    let job = Preprocess { inputs, output_prefix, ..Preprocess::default() };
    assert_eq!(job.run(&Tokenizer::bytes()).unwrap().held_out.len(), 2);
    for (start, file) in [("c", "train"), ("c_validation", "dev"), ("c_test", "test")] {
        let corpus = Corpus::open(&scratch.path(&format!("{start}_text_document"))).unwrap();
        assert_eq!(texts(&corpus), [format!("{file}.jsonl")]);
    }
}

#[test]
fn stray_json_does_not_hide_the_text_beside_it() {
    for meta in ["{\"title\": \"Notes\"}", "{\n  \"title\": \"Notes\"\n}\n", "[\"a.md\"]", ""] {
        let scratch = folder("README.md a.md b.txt");
        scratch.write("set/meta.json", meta);
        assert_eq!(training(&scratch), "README.md a.md b.txt");
    }
    let scratch = folder(
        "CODE_OF_CONDUCT.md LICENSE-MIT.txt SHA256SUMS.txt README.md a.jsonl b.json c.md train_log.txt",
    );
    assert_eq!(training(&scratch), "a.jsonl b.json c.md");
}

#[test]
fn data_that_cannot_be_read_is_not_passed_over_for_the_text_beside_it() {
    let scratch = folder("a.md");
    scratch.write("set/qa.json", r#"[{"question": "a", "answer": "b"}]"#);
    assert_refused(
        scratch.load(&["set"], &Fields::default()),
        &[".json and .md", "no field \"text\""],
    );
    let scratch = folder("README.md");
    scratch.write("set/squad.json", "{\"data\": []}");
    assert_refused(
        scratch.load(&["set"], &Fields::default()),
        &["squad.json", "no field \"text\""],
    );
    let scratch = folder("README.md rows.xlsx");
    assert_refused(scratch.load(&["set"], &Fields::default()), &["no .jsonl", "rows.xlsx"]);
}

#[test]
fn what_neox8_writes_is_never_data() {
    for data in ["a.txt", "a.json", "a.jsonl", "usage.jsonl"] {
        let scratch = folder(data);
        let fingerprint =
            || scratch.load(&["set"], &Fields::default()).unwrap().input_fingerprint();
        let before = fingerprint();
        for (name, content) in [
            ("samples.txt", ""),
            ("samples.txt.1", SAMPLE),
            ("answers.jsonl", SAMPLE),
            ("metrics.jsonl", "{\"step\": 1}\n"),
            ("metrics.superseded-1.jsonl", "{\"ste"),
            ("precision.jsonl", "{\"step\": 1}\n"),
            ("run.json", "{\n\"version\": 1}"),
            ("trace-1-2.json", "{\"traceEvents\": []}"),
            ("c_text_document.neox8.json", "{\n\"tokens\": \"\"}"),
            ("d_text_document.neox8.json", "{\n\"tokens\": \"\"}"),
            ("e_text_document.neox8.json", "{\n\"tokens\": \"\"}"),
            ("global_step1/neox_config.json", "{}"),
            ("checkpoint.partial/manifest.json", "{"),
            ("export/model.safetensors", ""),
            ("export/merges.txt", "a b"),
            ("run/metrics.jsonl", ""),
            ("run/printed.txt", "step 1"),
        ] {
            scratch.write(&format!("set/{name}"), content);
        }
        assert_eq!((training(&scratch), fingerprint()), (data.to_owned(), before));
    }
    assert_eq!(training(&folder("a/metrics.jsonl samples.txt")), "a/metrics.jsonl samples.txt");
}
