//! The data keys and flags, from the command line to the loss.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use crate::{Project, assert_names, finish};

const TRAIN: &str = "train tiny.yml --set train_iters=2 --set eval_iters=0";
const LISTS: &str = "--set data_path=null --set train_data_paths";

/// Records whose prompts are all `x`, `len` of them, and whose completions are all `y`.
fn prompted(len: usize) -> String {
    format!("{{\"q\": \"{}\", \"a\": \"yyy\"}}\n", "x".repeat(len)).repeat(40)
}

fn sample(project: &Project, flags: &str, index: u32) -> Vec<u8> {
    let printed = project.run(&format!("samples tiny.yml --index {index} {flags}"));
    serde_json::from_str(&printed.stdout).unwrap()
}

#[test]
fn prompts_are_masked_alike_through_data_and_through_preprocessed_labels() {
    let project = Project::new();
    project.write("qa.jsonl", prompted(9));
    project.write("joined.jsonl", "{\"text\": \"xxxxxxxxxyyy\"}\n".repeat(40));
    project.run("preprocess --input qa.jsonl --fields q,a --output-prefix qa --tokenizer bytes --append-eod");
    let train = |out: &str, flags: &str| {
        let stderr = project.run(&format!("{TRAIN} --out {out} {flags}")).stderr;
        (project.column(out, "loss"), stderr)
    };
    let (masked, _) =
        train("a", &format!("{LISTS}=[qa.jsonl] --fields q,a --set pack_impl=packed"));
    let labels = "--set train_label_data_paths=[qa_label_document]";
    assert_eq!(train("b", &format!("{LISTS}=[qa_text_document] {labels}")).0, masked);

    let own = format!("{LISTS}=[qa_text_document] --set pack_impl=packed");
    assert_eq!(train("c", &own).0, masked);

    let (whole, _) = train("d", &format!("{LISTS}=[joined.jsonl]"));
    assert_ne!(whole, masked);
    assert_ne!(train("e", &format!("{LISTS}=[joined.jsonl] --set eod_mask_loss=true")).0, whole);
}

#[test]
fn by_default_a_completion_stays_with_its_prompt() {
    let project = Project::new();
    project.write("qa.jsonl", prompted(9));
    for index in 0..4 {
        let tokens = sample(&project, "--data qa.jsonl --fields q,a", index);
        assert!(tokens.starts_with(b"xxxxxxxxxyyy"), "{tokens:?}");
    }
}

#[test]
fn eval_takes_the_labels_of_a_pair_whether_or_not_they_are_named() {
    let project = Project::new();
    project.write("qa.jsonl", prompted(9));
    let preprocess = "preprocess --output-prefix qa --tokenizer bytes --append-eod --input";
    project.run(&format!("{preprocess} qa.jsonl --fields q,a"));
    project.run(&format!("{TRAIN} --out run"));
    let eval = |data: &str| project.run(&format!("eval run --device cpu --data {data}"));
    let masked = eval("qa_text_document --labels qa_label_document").stdout;
    assert_eq!(masked, eval("qa.jsonl --fields q,a").stdout);
    assert_eq!(masked, eval("qa_text_document").stdout);
    project.run(&format!("{preprocess} corpus.jsonl --overwrite"));
    assert_eq!(eval("qa_text_document").stdout, eval("corpus.jsonl").stdout);
}

#[test]
fn a_run_inside_its_data_folder_resumes() {
    let project = Project::new();
    let train = format!("{TRAIN} --data . --out run");
    project.run(&train);
    assert_names(&project.run(&train).stderr, &["tiny.yml, run", "in 200 documents", "resumed"]);
}

#[test]
fn a_blend_follows_its_weights_and_samples_opens_no_held_out_data() {
    let project = Project::new();
    project.write("a.txt", "a".repeat(400));
    project.write("b.txt", "b".repeat(400));
    let flags = format!(
        "{LISTS}=[a.txt,b.txt] --set train_data_weights=[1,3] --set valid_data_paths=[gone]"
    );
    let letter = |index| char::from(sample(&project, &flags, index).into_iter().max().unwrap());
    assert_eq!((0..8).map(letter).collect::<String>(), "babbabbb");
    assert_names(
        &project.error(&format!("train tiny.yml {flags}"), 2),
        &["valid_data_paths", "gone"],
    );
}

#[test]
fn epochs_over_a_folder_and_a_file_set_the_number_of_steps() {
    let project = Project::new();
    fs::create_dir(project.path("set")).unwrap();
    project.write("set/README.md", "About");
    project.write("set/a.jsonl", "{\"text\": \"one\"}\n".repeat(7));
    project.write("b.jsonl", "{\"text\": \"two\"}\n".repeat(4));
    let flags =
        "--set train_iters=null --set train_epochs=3 --set pack_impl=unpacked --set split=1";
    let printed =
        project.run(&format!("train tiny.yml --out run --data set --data b.jsonl {flags}"));
    assert_names(&printed.stderr, &["not read as data: README.md", "in 11 documents"]);
    // Steps of four, four and three in each epoch.
    assert_eq!(project.column("run", "loss").len(), 9);
}

#[test]
fn skipped_documents_are_counted_on_every_run_and_by_preprocess() {
    let project = Project::new();
    let gaps = b"{\"text\": \"\"}\n\n{\"text\": null}\n{\"id\": 7}";
    project.write("gaps.jsonl", [&project.read("corpus.jsonl")[..], &gaps[..]].concat());
    let samples = "samples tiny.yml --index 0 --data gaps.jsonl";
    let preprocess = "preprocess --input gaps.jsonl --output-prefix gaps --tokenizer bytes";
    for line in [samples, samples, preprocess] {
        assert_names(&project.run(line).stderr, &["skipped 3 empty documents"]);
    }
    assert_eq!(sample(&project, "--data gaps.jsonl", 0), sample(&project, "", 0));
}

#[test]
fn paths_may_have_a_tilde_spaces_accents_and_commas() {
    let project = Project::new();
    let home = project.path("chez moi");
    fs::create_dir(&home).unwrap();
    project.write("chez moi/a.txt", "a".repeat(20));
    project.write("été, 1999.txt", "b".repeat(20));
    let run = |line: &str, last: &str| {
        let mut command = project.command(line);
        command.arg(last).env("HOME", &home).env("USERPROFILE", &home);
        finish(command.env("NEOX8_CACHE", "~/cache"), 0).stdout
    };
    let preprocess = "preprocess --tokenizer bytes --output-prefix=~/c --input ~/a.txt,~/a.txt";
    assert_names(&run(preprocess, "été, 1999.txt"), &["60 tokens in 3 documents"]);
    for data in ["--data=~/c_text_document.bin", "--data=~/a.txt"] {
        run("samples tiny.yml --index 0", data);
    }
    assert!(home.join("cache/tokenized").is_dir() && !project.path("~").exists());
}

#[test]
fn a_killed_preprocess_leaves_the_earlier_pair_and_nothing_that_passes_for_one() {
    let project = Project::new();
    let preprocess = "preprocess --output-prefix out/c --tokenizer bytes --input";
    project.run(&format!("{preprocess} corpus.jsonl"));
    let pair = || ["bin", "idx"].map(|kind| project.read(&format!("out/c_text_document.{kind}")));
    let earlier = pair();
    let partial_files = || -> Vec<_> {
        let paths = fs::read_dir(project.path("out")).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.extension().unwrap() == "partial").collect()
    };

    // 10 GB in all, so that it cannot finish first.
    project.write("big.jsonl", project.read("corpus.jsonl").repeat(1000));
    let line = format!("{preprocess} {}", "big.jsonl ".repeat(1000)) + "--overwrite";
    let mut job = project.command(&line).spawn().unwrap();
    while !partial_files().iter().any(|path| path.metadata().unwrap().len() > 0) {
        assert_eq!(job.try_wait().unwrap(), None);
        sleep(Duration::from_millis(5));
    }
    job.kill().unwrap();
    job.wait().unwrap();

    assert!(pair() == earlier);
    assert_eq!(fs::read_dir(project.path("out")).unwrap().count(), 5);
    for path in partial_files() {
        let name = path.file_name().unwrap().to_str().unwrap();
        let error = project.error(&format!("samples tiny.yml --index 0 --data out/{name}"), 2);
        assert_names(&error, &[name, "unfinished"]);
    }
    project.run(&format!("{preprocess} corpus.jsonl"));
    assert!(partial_files().is_empty() && pair() == earlier);
}

#[test]
fn each_kind_of_unusable_data_has_its_own_error() {
    let project = Project::new();
    project.run("preprocess --input corpus.jsonl --output-prefix c --tokenizer bytes");
    let tokens = project.read("c_text_document.bin");
    for (name, data) in [("cut", tokens[1..].to_vec()), ("foreign", vec![0x7f; tokens.len()])] {
        project.write(&format!("{name}.bin"), data);
        project.write(&format!("{name}.idx"), project.read("c_text_document.idx"));
    }
    project.write("short.txt", "Too short.");
    let cases: [(&str, &[&str]); 4] = [
        ("--data cut", &["cut.bin: truncated"]),
        ("--data foreign", &["foreign.bin", "token id 32639", "use the tokenizer that made"]),
        ("--set split='1,999,0'", &["split", "none of the 200 documents for training"]),
        ("--data short.txt", &["short.txt", "11 tokens are less than one sample of 17"]),
    ];
    for (flags, words) in cases {
        let output = project.command(&format!("{TRAIN} --out run {flags}")).output().unwrap();
        assert!(!output.status.success(), "{flags}");
        assert_names(&String::from_utf8(output.stderr).unwrap(), words);
    }
}
