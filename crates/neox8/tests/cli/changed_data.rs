//! A run never passes for one on other data.

use std::fs;

use crate::{Project, assert_names};

fn edit(project: &Project) {
    let corpus = String::from_utf8(project.read("corpus.jsonl")).unwrap();
    project.write("corpus.jsonl", corpus.replacen("times", "TIMES", 1));
}

#[test]
fn a_finished_run_refuses_other_data_and_its_advice_works() {
    let project = Project::new();
    let train = "train tiny.yml --set train_iters=2 --out";
    project.run(&format!("{train} run"));
    let before = project.tensors("run");
    edit(&project);
    for flags in ["", "--set allow_changed_data=true"] {
        let refusal = project.error(&format!("{train} run {flags}"), 2);
        assert_names(&refusal, &["other data", "another --out", "--from run/global_step2"]);
    }
    assert!(project.tensors("run") == before);
    project.run(&format!("{train} further --from run/global_step2"));
}

#[test]
fn a_finished_run_refuses_other_fields_of_its_file() {
    let project = Project::new();
    project.write("two.jsonl", "{\"a\": \"one one\", \"b\": \"two two\"}\n".repeat(30));
    let train = "train tiny.yml --set train_iters=1 --out run --data two.jsonl --fields";
    project.run(&format!("{train} a"));
    assert_names(&project.error(&format!("{train} b"), 2), &["other data"]);
}

#[test]
fn an_unfinished_run_takes_other_data_only_when_asked() {
    let project = Project::new();
    let train = "train tiny.yml --out run --set exit_interval=1";
    project.run(train);
    edit(&project);
    assert_names(&project.error(train, 2), &["files have changed", "allow_changed_data=true"]);
    let notes = project.run(&format!("{train} --set allow_changed_data=true")).stderr;
    assert_names(&notes, &["the training data of `data_path` in tiny.yml changed"]);
    assert!(!project.run(train).stderr.contains("changed"));
    assert_eq!(project.column("run", "step"), [1.0, 2.0, 3.0]);
}

#[test]
fn moved_files_an_empty_cache_and_another_split_are_the_same_data() {
    let project = Project::new();
    let train = "train tiny.yml --out run --set exit_interval=1";
    project.run(train);
    fs::rename(project.path("corpus.jsonl"), project.path("moved.jsonl")).unwrap();
    fs::remove_dir_all(project.path("cache")).unwrap();
    let notes = project.run(&format!("{train} --data moved.jsonl")).stderr;
    assert!(!notes.contains("another order"), "{notes}");
    project.run(&format!("{train} --data moved.jsonl --set split=7,2,1"));
}

#[test]
fn epochs_over_other_data_do_not_decide_whether_a_run_has_finished() {
    let project = Project::new();
    let records = |count| "{\"prompt\": \"a\", \"completion\": \"b\"}\n".repeat(count);
    let train = "train tiny.yml --data qa.jsonl --set split=1 --set pack_impl=unpacked \
        --set train_iters=null --set train_epochs=1 --out";
    project.write("qa.jsonl", records(16));
    project.run(&format!("{train} whole"));
    project.run(&format!("{train} part --set exit_interval=3"));
    project.write("qa.jsonl", records(32));
    assert_names(&project.error(&format!("{train} whole"), 2), &["has finished"]);
    project.write("qa.jsonl", records(8));
    let refusal = project.error(&format!("{train} part --set allow_changed_data=true"), 2);
    assert_names(&refusal, &["the run has 2 steps", "has taken 3"]);
}
