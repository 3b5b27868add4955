//! Data that comes through a pipe.

use std::fs;
use std::io::Write;
use std::process::Command;

use crate::{Printed, Project, assert_names, finish};

const TRAIN: &str = "train tiny.yml --set train_iters=2";
const SAMPLES: &str = "samples tiny.yml --index 0 --set split=1";

/// Runs `line` with `content`, which fits a pipe's buffer, as its standard input.
#[track_caller]
fn piped(project: &Project, line: &str, content: impl AsRef<[u8]>, code: i32) -> Printed {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(content.as_ref()).unwrap();
    drop(writer);
    finish(project.command(line).stdin(reader), code)
}

#[test]
fn each_format_is_told_by_its_content() {
    let project = Project::new();
    let parquet = include_bytes!("../../../neox-data/tests/data/fixtures/joined.parquet");
    let prose = "Well, then.\nA list has a head, text, and a tail.\nNo more.\n".repeat(5);
    for (name, content, fields) in [
        ("a.jsonl", &br#"{"prompt": "Q", "completion": "A"}"#[..], ""),
        ("a.json", br#"[{"q": "Q", "a": "A"}]"#, "--fields q,a"),
        ("a.parquet", parquet, ""),
        ("a.csv", b"Prompt;Completion\nQ;A\n", ""),
        ("a.csv", b"Title\nq,a\nx,y\n", "--fields q,a"),
        ("a.txt", prose.as_bytes(), ""),
    ] {
        project.write(name, content);
        let expected = project.run(&format!("{SAMPLES} {fields} --data {name}")).stdout;
        let printed = piped(&project, &format!("{SAMPLES} {fields} --data -"), content, 0);
        assert_eq!(printed.stdout, expected, "{name}");
    }
    let refusal = piped(&project, &format!("{SAMPLES} --data -"), "q,a\nx,y\n", 2).stderr;
    assert_names(&refusal, &["-, line 1", "[\"q\", \"a\"]", "--fields"]);
}

#[test]
fn a_run_on_a_pipe_resumes_on_the_same_bytes_and_is_the_run_on_their_file() {
    let project = Project::new();
    let rows: String = (0..40).map(|n| format!("Is {n}?,It is.\n")).collect();
    let table = format!("prompt,completion\n{rows}");
    project.write("a.csv", &table);
    project.run(&format!("{TRAIN} --data a.csv --out file"));
    let train = format!("{TRAIN} --data - --out pipe --set exit_interval=1");
    piped(&project, &train, &table, 0);
    assert_names(&piped(&project, &train, table.replace('7', "8"), 2).stderr, &["other data"]);
    assert_names(&piped(&project, &train, &table, 0).stderr, &["resumed"]);
    assert_eq!(project.column("pipe", "loss"), project.column("file", "loss"));

    let twice = project.run("eval file --device cpu --data a.csv --data a.csv").stdout;
    let eval = "eval file --device cpu --data - --data /dev/stdin";
    assert_eq!(piped(&project, eval, &table, 0).stdout, twice);
    let generate = "generate file --device cpu --max-tokens 1 --prompts - --output out.jsonl";
    for (content, first) in [(&*table, "Is 0?"), ("Yes, sir\nNo, sir\n", "Yes, sir")] {
        piped(&project, generate, content, 0);
        let answers = String::from_utf8(project.read("out.jsonl")).unwrap();
        assert!(answers.starts_with(&format!("{{\"context\":\"{first}\"")), "{answers}");
    }
    let refusal = piped(&project, "compare tiny.yml --data -", &table, 2).stderr;
    assert_names(&refusal, &["--data", "each of the variants", "save it as a file"]);
}

#[cfg(unix)]
#[test]
fn a_named_pipe_is_read_once_and_leaves_no_copy() {
    let project = Project::new();
    let pipe = project.path("rows");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let writer = std::thread::spawn(move || fs::write(pipe, "a,b\nxx,yyy\n").unwrap());
    fs::create_dir(project.path("tmp")).unwrap();
    let line = "preprocess --input rows --output-prefix c --tokenizer bytes --jsonl-keys a b";
    let printed = finish(project.command(line).env("TMPDIR", project.path("tmp")), 0);
    writer.join().unwrap();
    assert_names(&printed.stdout, &["c_a_document: 2 tokens", "c_b_document: 3 tokens"]);
    assert_eq!(fs::read_dir(project.path("tmp")).unwrap().count(), 0);
}
