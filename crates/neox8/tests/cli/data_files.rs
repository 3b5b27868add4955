//! Data files as their owner keeps them, among what neox8 writes.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;

use crate::{Project, assert_names, finish};

const TRAIN: &str = "train tiny.yml --set train_iters=2 --set eval_iters=0";
const SAMPLES: &str = "samples tiny.yml --index 0";
const PREPROCESS: &str = "preprocess --output-prefix c --tokenizer bytes --input corpus.jsonl";

fn cache_entries(project: &Project) -> Vec<String> {
    let entries = fs::read_dir(project.path("cache/tokenized")).into_iter().flatten();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn a_folder_trains_and_scores_as_its_splits_do_when_each_is_named() {
    let project = Project::new();
    fs::create_dir(project.path("set")).unwrap();
    for split in ["train", "valid", "test"] {
        let line = format!("{{\"text\": \"This is the {split} split.\"}}\n");
        project.write(&format!("set/{split}.jsonl"), line.repeat(20));
    }
    let train = "train tiny.yml --set train_iters=2";
    project.run(&format!("{train} --data set --out folder"));
    let lists =
        ["train", "valid", "test"].map(|it| format!("--set {it}_data_paths=[set/{it}.jsonl]"));
    project.run(&format!("{train} --set data_path=null {} --out files", lists.join(" ")));
    assert_eq!(project.metrics("folder"), project.metrics("files"));
    assert_eq!(project.column("folder", "test_loss").len(), 1);

    let eval = |data: &str| project.run(&format!("eval folder --device cpu --data {data}"));
    let scored = eval("set");
    assert_names(&scored.stderr, &["the test split is test.jsonl"]);
    assert_eq!(scored.stdout, eval("set/test.jsonl").stdout);
    assert_ne!(scored.stdout, eval("set/train.jsonl").stdout);
}

#[test]
fn a_run_in_its_data_folder_resumes_beside_all_that_neox8_writes_there() {
    let project = Project::new();
    fs::create_dir(project.path("p")).unwrap();
    project.write("p/book.txt", "All work and no play.\n".repeat(100));
    let train = format!("{TRAIN} --data p --out p --set exit_interval=1");
    assert_names(&project.run(&train).stderr, &["2,205 tokens in 5 documents"]);
    for _ in 0..2 {
        let mut generate = project.command("generate . --max-tokens 2 --device cpu");
        finish(generate.current_dir(project.path("p")), 0);
    }
    project.run("generate p --max-tokens 2 --device cpu --output p/texts.jsonl");
    project.run("report p");
    project.run("preprocess --input p --output-prefix p/c --tokenizer bytes");
    assert_names(&project.run(&train).stderr, &["2,205 tokens in 5 documents", "resumed"]);
    assert_eq!(project.column("p", "loss").len(), 2);
}

#[test]
fn prompts_and_the_name_of_a_checkpoint_are_read_as_any_text_is() {
    let project = Project::new();
    project.run(&format!("{TRAIN} --out run"));
    let utf16 = |text: &str| -> Vec<u8> {
        format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
    };
    project.write("run/latest", utf16("global_step2\r\n"));
    let generate = "generate run --max-tokens 1 --device cpu --output out.jsonl";
    let contexts = || -> Vec<_> {
        let lines = String::from_utf8(project.read("out.jsonl")).unwrap();
        let context = |line| serde_json::from_str::<Value>(line).unwrap()["context"].take();
        lines.lines().map(context).collect()
    };
    for saved in [b"one\rtwo\rthr\xc3\xa9e\r".to_vec(), utf16("one\r\ntwo\r\nthrée")] {
        project.write("prompts.txt", saved);
        let printed = project.run(&format!("{generate} --prompts prompts.txt"));
        assert!(!printed.stderr.contains("latest"), "{}", printed.stderr);
        assert_eq!(contexts(), ["one", "two", "thrée"]);
        let piped = fs::File::open(project.path("prompts.txt")).unwrap();
        finish(project.command(&format!("{generate} --interactive")).stdin(piped), 0);
        assert_eq!(contexts(), ["one", "two", "thrée"]);
    }
    project.write("prompts.txt", b"one\nthr\xe9e");
    let error = project.error(&format!("{generate} --prompts prompts.txt"), 2);
    assert_names(&error, &["prompts.txt, line 2", "0xe9 is not UTF-8"]);
}

#[test]
fn what_is_doubtful_in_a_table_is_pointed_out() {
    let project = Project::new();
    project.write("a.csv", "Title\nq,a\nx , 1\n\"y,2\nz\", 3\ncut\n");
    let said = project.run(&format!("{SAMPLES} --data a.csv --fields q,a")).stderr;
    assert_names(&said, &["header is line 2", "\"a\" start with a space", "line 3: spaces around"]);
    assert_names(&said, &["line 4: the quotes", "line 6: this row ends before \"a\""]);
}

#[test]
fn a_pair_without_end_tokens_is_pointed_out_and_replaced_only_when_asked() {
    let project = Project::new();
    let said = || project.run(&format!("{SAMPLES} --data c_text_document")).stderr;
    project.run(PREPROCESS);
    assert_names(&said(), &["c_text_document", "no end-of-document token", "--append-eod"]);
    let error = project.error(&format!("{PREPROCESS} --append-eod"), 2);
    assert_names(&error, &["c_text_document", "--overwrite"]);
    project.run(&format!("{PREPROCESS} --append-eod --overwrite"));
    assert_eq!(said(), "");
}

#[cfg(unix)]
#[test]
fn the_cache_keeps_a_live_draft_and_drops_a_killed_one_and_what_is_past_its_limit() {
    let project = Project::new();
    let drafts = || cache_entries(&project).iter().filter(|it| it.ends_with(".partial")).count();
    // A Zstandard frame of 128 KiB of one letter. That makes 10 GB, so it cannot finish first.
    let frame = [0x28, 0xb5, 0x2f, 0xfd, 0, 0x38, 3, 0, 0x10, b'a'];
    project.write("big.txt.zst", frame.repeat(80_000));
    let mut job = project.command(&format!("{SAMPLES} --data big.txt.zst")).spawn().unwrap();
    while drafts() == 0 {
        assert_eq!(job.try_wait().unwrap(), None);
        sleep(Duration::from_millis(5));
    }
    let limited = |data: &str, limit: &str| {
        let mut command = project.command(&format!("{SAMPLES} --data {data}"));
        command.env("NEOX8_CACHE_LIMIT", limit).output().unwrap().status.code()
    };
    let beside_it = (limited("corpus.jsonl", "0"), drafts());
    job.kill().unwrap();
    job.wait().unwrap();
    assert_eq!(beside_it, (Some(0), 1));

    project.write("a.txt", "a".repeat(400));
    project.write("b.txt", "b".repeat(400));
    assert_eq!(limited("a.txt", "1MiB"), Some(0));
    assert_eq!((cache_entries(&project).len(), drafts()), (2, 0));
    assert_eq!(limited("b.txt", "3kB"), Some(0));
    assert_eq!(cache_entries(&project).len(), 2);
    assert_eq!(limited("b.txt", "lots"), Some(2));
}

#[test]
fn a_run_that_would_hide_data_in_an_inner_folder_is_refused() {
    let project = Project::new();
    std::fs::create_dir_all(project.path("set/a")).unwrap();
    project.write("set/a/corpus.jsonl", project.read("corpus.jsonl"));
    let refusal = project.error("train tiny.yml --data set --out set/a", 2);
    assert_names(&refusal, &["set/a/corpus.jsonl", "another --out"]);
}
