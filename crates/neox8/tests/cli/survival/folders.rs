//! Where a run saves: a folder that is not named, is taken away, or holds the user's files.

use std::fs;

use super::files;
use super::signals::{ENDLESS, Running};
use crate::{Project, assert_names, finish};

const SHORT: &str = "train tiny.yml --set train_iters=2 --set eval_iters=0";

#[test]
fn a_run_with_no_folder_gets_a_new_one_unless_told_not_to_save() {
    let project = Project::new();
    assert_names(&project.run(&format!("{SHORT} --set save=null")).stderr, &["will not be saved"]);
    project.error(&format!("{SHORT} --data absent.jsonl"), 2);
    assert!(!project.path("runs").exists());

    project.run(&format!("{SHORT} --out whole"));
    assert_names(&project.run(SHORT).stderr, &["--out runs/tiny-1"]);
    project.run(&format!("{SHORT} --set exit_interval=1"));
    let printed = project.run(&format!("{SHORT} --out runs/tiny-2"));
    assert_names(&printed.stderr, &["resumed from runs/tiny-2/global_step1"]);
    for run in ["runs/tiny-1", "runs/tiny-2"] {
        assert!(project.tensors(run) == project.tensors("whole"), "{run}");
        assert_eq!(project.metrics(run), project.metrics("whole"));
    }

    let blocked = Project::new();
    blocked.write("runs", "");
    assert_names(&blocked.error(SHORT, 2), &["runs/", "--out"]);
}

#[test]
fn a_folder_that_is_taken_away_is_made_anew_with_its_metrics() {
    let harms: [fn(&Project); 2] = [
        |project| fs::rename(project.path("runs/a"), project.path("moved")).unwrap(),
        |project| {
            fs::rename(project.path("runs"), project.path("gone")).unwrap();
            fs::remove_dir_all(project.path("gone")).unwrap();
        },
    ];
    for harm in harms {
        let project = Project::new();
        let train = format!("{ENDLESS} --set eval_iters=0");
        let mut running = Running::start(&project, &format!("{train} --out runs/a"));
        running.wait_for("saved");
        harm(&project);
        running.wait_for("runs/a was moved or emptied");
        running.wait_for("saved runs/a/");
        assert_names(&project.error(&format!("{train} --out runs/a"), 2), &["another trainer"]);
        running.send("TERM");
        assert_eq!(running.final_signal(), Some(15));

        let end = project.column("runs/a", "step").pop().unwrap() + 1.0;
        for run in ["runs/a", "whole"] {
            project.run(&format!("{train} --out {run} --set exit_interval={end}"));
        }
        assert!(project.tensors("runs/a") == project.tensors("whole"));
        assert_eq!(project.metrics("runs/a"), project.metrics("whole"));
    }
}

#[test]
fn files_of_the_users_in_its_place_stay() {
    let project = Project::new();
    let train = format!("{ENDLESS} --out run --set eval_iters=0 --set checkpoint_factor=10");
    let mut running = Running::start(&project, &train);
    // By then it has stopped writing to `run.json` after each step.
    running.wait_for("saved run/global_step10");
    running.send("STOP");
    fs::rename(project.path("run"), project.path("moved")).unwrap();
    fs::create_dir(project.path("run")).unwrap();
    project.write("run/run.json", "{}");
    running.send("CONT");
    running.wait_for("saved run.continued-1/");
    running.send("TERM");
    assert_eq!(running.final_signal(), Some(15));
    assert_eq!(project.read("run/run.json"), b"{}");
}

#[test]
fn a_run_whose_place_is_taken_saves_beside_it() {
    let project = Project::new();
    project.run(&format!("{SHORT} --out other"));
    let before = files(&project.path("other"));
    let mut running = Running::start(&project, &format!("{ENDLESS} --out run --set eval_iters=0"));
    running.wait_for("saved");
    running.send("STOP");
    fs::rename(project.path("run"), project.path("moved")).unwrap();
    fs::rename(project.path("other"), project.path("run")).unwrap();
    running.send("CONT");
    running.wait_for("saved run.continued-1/");
    while project.read("run.continued-1/metrics.jsonl").is_empty() {
        std::thread::yield_now();
    }
    running.send("TERM");
    assert_eq!(running.final_signal(), Some(15));

    let step = project.column("run.continued-1", "step").pop().unwrap();
    assert_eq!(project.latest("run.continued-1").unwrap(), format!("global_step{step}"));
    let after = files(&project.path("run"));
    assert!(
        before.iter().all(|(name, bytes)| name.starts_with("run.json") || after[name] == *bytes)
    );
    assert_eq!(project.saved_steps("run"), [2]);
}

#[test]
fn no_file_of_the_users_is_replaced() {
    let project = Project::new();
    let theirs = [
        ("run.json", "{\"version\": 1, \"accuracy\": 0.9}"),
        ("run.json", "not JSON"),
        ("metrics.jsonl", "{\"step\": 5, \"accuracy\": 0.9}\n"),
        ("precision.jsonl", "{\"precision\": 0.9}\n"),
        ("latest", "the latest news"),
        (".lock", "held by another tool"),
    ];
    for (index, (name, text)) in theirs.into_iter().enumerate() {
        let (out, file) = (format!("out{index}"), format!("out{index}/{name}"));
        fs::create_dir(project.path(&out)).unwrap();
        project.write(&file, text);
        for folder in [format!("--out {out}"), format!("--set save={out}")] {
            assert_names(&project.error(&format!("{SHORT} {folder}"), 2), &[&file]);
            assert_eq!(project.read(&file), text.as_bytes());
        }
    }
    // Other files are no obstacle, and nor is a run that died before its first checkpoint.
    fs::create_dir(project.path("run")).unwrap();
    project.write("run/notes.txt", "");
    project.run(&format!("{SHORT} --out run --set save=null --set load=null"));
    project.run(&format!("{SHORT} --out run"));
}

#[test]
fn processes_that_torchrun_has_started_are_refused() {
    let project = Project::new();
    let printed = finish(project.command(SHORT).env("WORLD_SIZE", "2"), 2);
    assert_names(&printed.stderr, &["one of 2 processes (WORLD_SIZE)", "mpirun -n 2"]);
    finish(project.command(SHORT).env("WORLD_SIZE", "1"), 0);
}
