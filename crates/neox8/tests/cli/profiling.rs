use serde_json::Value;

use crate::{Project, assert_names};

const STEP: [&str; 5] = ["data", "forward", "loss_head", "backward", "optimizer"];

fn phases(row: &Value) -> Vec<&str> {
    let times = row["phase_ms"].as_object();
    times.into_iter().flat_map(|times| times.keys().map(String::as_str)).collect()
}

/// The phases that each line of the breakdown names.
fn lines(stdout: &str) -> Vec<Vec<&str>> {
    let lines = stdout.lines().filter_map(|line| line.strip_prefix("time (ms) | "));
    lines.map(|line| line.split(" | ").filter_map(|it| it.split(':').next()).collect()).collect()
}

fn slices(project: &Project, file: &str) -> Vec<Value> {
    let trace: Value = serde_json::from_slice(&project.read(file)).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    events.iter().filter(|event| event["ph"] == "X").cloned().collect()
}

#[test]
fn the_breakdown_is_logged_and_recorded_and_changes_no_loss() {
    let project = Project::new();
    let train = "train tiny.yml --set train_iters=7 --set checkpoint_factor=2";
    let plain = project.run(&format!("{train} --out plain"));
    assert!(lines(&plain.stdout).is_empty());
    assert!(project.metrics("plain").iter().all(|row| row.get("phase_ms").is_none()));

    let timed = project.run(&format!("{train} --out timed --set wall_clock_breakdown=true"));
    assert_eq!(project.column("timed", "loss"), project.column("plain", "loss"));
    let all = [&STEP[..], &["evaluation", "saving"]].concat();
    assert_eq!(lines(&timed.stdout), [all.clone(), all]);

    let rows = project.metrics("timed");
    let after_saving = [&STEP[..], &["saving"]].concat();
    let (step, saved, evaluation) = (&STEP[..], &after_saving[..], &["evaluation"][..]);
    // Step 5 is saved after its validation, as the best so far.
    let expected = [step, step, saved, step, saved, evaluation, saved, saved];
    let at_end = [&["evaluation", "saving"][..], evaluation];
    assert_eq!(rows.iter().map(phases).collect::<Vec<_>>(), [&expected[..], &at_end].concat());
}

#[test]
fn a_trace_nests_the_phases_in_the_steps_asked_for() {
    let project = Project::new();
    let printed = project.run(
        "train tiny.yml --out run --set train_iters=7 --set profile=true \
         --set profile_step_start=4 --set profile_step_stop=5",
    );
    assert_names(&printed.stderr, &["trace-4-5.json"]);
    assert_eq!(lines(&printed.stdout).len(), 1);
    let rows = project.metrics("run");
    let timed = rows.iter().filter(|row| !phases(row).is_empty()).map(|row| &row["step"]);
    assert_eq!(
        timed.collect::<Vec<_>>(),
        [4, 5, 5, 6],
        "a save has no row, so its time is in the next"
    );

    let slices = slices(&project, "run/trace-4-5.json");
    let names: Vec<_> = slices.iter().map(|slice| slice["name"].as_str().unwrap()).collect();
    let step = [&["step"], &STEP[..4], &STEP[1..]].concat();
    assert_eq!(names, [&step[..], &step, &["evaluation", "saving"]].concat());
    let start = |slice: &Value| slice["ts"].as_u64().unwrap();
    let end = |slice: &Value| start(slice) + slice["dur"].as_u64().unwrap();
    for slices in slices.chunk_by(|a, b| a["args"] == b["args"]) {
        let (step, phases) = slices.split_first().unwrap();
        assert!(phases.is_sorted_by(|a, b| end(a) <= start(b)), "{phases:?}");
        assert_eq!([start(step), end(step)], [start(&phases[0]), end(phases.last().unwrap())]);
    }
}

#[test]
fn a_run_that_ends_early_keeps_its_part_of_the_trace() {
    let project = Project::new();
    let train = "train tiny.yml --out run --set profile=true --set exit_interval=11";
    project.run(train);
    project.run(train);
    for (file, steps) in [("run/trace-10-11.json", 2), ("run/trace-12-12.json", 1)] {
        let slices = slices(&project, file);
        assert_eq!(slices.iter().filter(|slice| slice["name"] == "step").count(), steps);
    }
    assert_names(&project.run(train).stderr, &["no trace", "`profile_step_stop` (12)"]);
}

#[test]
fn a_trace_needs_steps_and_a_writable_folder() {
    let project = Project::new();
    for (settings, words) in [
        ("--set save=null", ["--set profile:", "--out"]),
        ("--set tensorboard_dir=tiny.yml/traces", ["tensorboard_dir", "cannot write"]),
        ("--out run --set profile_step_start=13", ["profile_step_stop", "13"]),
    ] {
        let error = project.error(&format!("train tiny.yml --set profile=true {settings}"), 2);
        assert_names(&error, &words);
    }
}
