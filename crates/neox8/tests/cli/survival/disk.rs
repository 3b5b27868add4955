use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};

use serde_json::Value;

use super::{copy, files};
use crate::{Project, assert_names, finish};

const TRAIN: &str = "train tiny.yml --set train_iters=4 --set eval_iters=0";

#[test]
fn a_write_that_fails_part_way_costs_no_checkpoint() {
    let project = Project::new();
    project.run(&format!("{TRAIN} --out whole"));
    let train = format!("{TRAIN} --out run --set keep_last_n_checkpoints=1");
    project.run(&format!("{train} --set exit_interval=2"));
    let before = files(&project.path("run/global_step2"));

    // In the weights, and then in the optimizer's state.
    for size in project.tensors("run").map(|file| file.len()) {
        let neox8 = project.command(&train);
        let mut limited = Command::new("sh");
        limited.args(["-c", &format!("ulimit -f {}; exec \"$@\"", size / 512 - 1), "sh"]);
        limited.arg(neox8.get_program()).args(neox8.get_args()).current_dir(project.0.path());
        let printed = finish(limited.env("NEOX8_CACHE", project.path("cache")), 1);
        let words = ["error: cannot write run/global_step4", "too large", "is that of step 2"];
        assert_names(&printed.stderr, &words);
        assert!(files(&project.path("run/global_step2")) == before);
        assert!(!project.path("run/checkpoint.partial").exists());
    }
    project.run(&train);
    assert!(project.tensors("run") == project.tensors("whole"));
}

#[test]
fn a_run_that_cannot_write_its_logs_saves_before_it_stops() {
    let project = Project::new();
    fs::create_dir_all(project.path("run/trace-2-3.json")).unwrap();
    let profile = "--set profile=true --set profile_step_start=2 --set profile_step_stop=3";
    assert_names(&project.error(&format!("{TRAIN} --out run {profile}"), 1), &["trace-2-3.json"]);
    assert_eq!(project.latest("run").unwrap(), "global_step3");
}

#[test]
fn pruning_removes_only_what_we_wrote() {
    let project = Project::new();
    let train = "train tiny.yml --out run --set eval_iters=0 --set checkpoint_factor=1";
    project.run(&format!("{train} --set exit_interval=6"));
    let path = |name: &str| project.path("run").join(name);
    project.write("run/global_step1/notes.txt", "the best so far");
    fs::rename(path("global_step2"), project.path("elsewhere")).unwrap();
    symlink(project.path("elsewhere"), path("global_step2")).unwrap();
    project.write("run/global_step3/manifest.json", "{}");
    project.write("run/global_step4/.DS_Store", "");
    for name in ["global_step05", "global_step0", "global_step5-best"] {
        copy(&path("global_step5"), &path(name));
    }

    project.run(&format!("{train} --set exit_interval=7 --set keep_last_n_checkpoints=2"));
    for kept in ["0", "05", "1", "2", "3", "5-best", "6", "7"] {
        assert!(path(&format!("global_step{kept}/model.safetensors")).is_file(), "{kept}");
    }
    assert!(!path("global_step4").exists() && !path("global_step5").exists());
}

#[test]
fn saving_holds_no_copy_of_the_state() {
    let project = Project::new();
    let unwatched = "--set quantization.monitor.interval=0";
    let wide = "--set hidden_size=256 --set train_iters=1 --set gradient_accumulation_steps=1";
    project.run(&format!("train tiny.yml --out run --set eval_iters=0 {wide} {unwatched}"));
    let file: Value = serde_json::from_slice(&project.read("run/run.json")).unwrap();
    let peak = |phase: &str| file["phase_peak_bytes"][phase].as_u64().unwrap();
    assert!(peak("saving") <= peak("optimizer"), "{}", file["phase_peak_bytes"]);
}

#[test]
fn a_closed_standard_output_does_not_end_a_run() {
    let project = Project::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = project.command(&format!("{TRAIN} --out run --set log_interval=1"));
    command.stdout(writer.try_clone().unwrap()).stderr(writer).stdin(Stdio::null());
    assert!(command.status().unwrap().success());
    assert_eq!(project.latest("run").unwrap(), "global_step4");
}

#[cfg(target_os = "linux")]
#[test]
fn results_lost_to_a_full_disk_fail_the_command_once_its_work_is_done() {
    let project = Project::new();
    let mut command = project.command(&format!("{TRAIN} --out run --set log_interval=1"));
    let printed = finish(command.stdout(File::create("/dev/full").unwrap()), 1);
    assert_names(&printed.stderr, &["standard output: No space left"]);
    assert_eq!(project.latest("run").unwrap(), "global_step4");
}
