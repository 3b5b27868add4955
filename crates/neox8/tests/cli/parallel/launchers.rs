//! What `mpirun` does with signals, and what it is given no folder for.

use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use super::failures::signal;
use super::{TRAIN, WHOLE, stage};
use crate::{Project, assert_names};

/// Starts `command`, and waits until its run has `steps` rows of metrics.
fn start(project: &Project, mut command: Command, steps: usize) -> Child {
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let rows = || std::fs::read_to_string(project.path("run/metrics.jsonl"));
    while !rows().is_ok_and(|rows| rows.matches('\n').count() >= steps) {
        assert!(child.try_wait().unwrap().is_none());
        sleep(Duration::from_millis(5));
    }
    child
}

#[test]
fn ctrl_c_leaves_a_checkpoint_though_a_step_outlasts_mpiruns_patience() {
    let project = Project::new();
    let train =
        format!("{TRAIN} {WHOLE} {} --set gradient_accumulation_steps=500 --out run", stage(1));
    let mut mpirun = start(&project, project.mpirun(2, &train), 2);
    signal("INT", mpirun.id());
    mpirun.wait().unwrap();
    let next = project.saved_steps("run").pop().unwrap() + 1;
    let printed = project.run_on(2, &format!("{train} --set exit_interval={next}"));
    assert_names(&printed.stderr, &["resumed from"]);
}

/// Slurm signals the batch script's own process, which `exec` has made `mpirun`.
#[test]
fn the_early_signal_of_the_documented_batch_script_saves_and_stops() {
    let manual = include_str!("../../../../../docs/parallel.md");
    let scripts = manual.split("```").filter(|block| block.contains("#SBATCH"));
    let with_mpirun: Vec<_> = scripts.filter(|script| script.contains("mpirun")).collect();
    assert_eq!(with_mpirun.len(), 1);
    assert_names(with_mpirun[0], &["--signal=B:USR1@600", "\nexec mpirun "]);

    let project = Project::new();
    let mpirun = project.mpirun(2, &format!("{TRAIN} --set train_iters=100000 --out run"));
    let mut script = Command::new("sh");
    script.args(["-c", "exec mpirun \"$@\"", "sh"]).args(mpirun.get_args());
    script.env("NEOX8_CACHE", project.path("cache"));
    let mut script = start(&project, script, 1);
    signal("USR1", script.id());
    assert!(script.wait().unwrap().success());
    let step = project.column("run", "step").pop().unwrap();
    assert_eq!(project.latest("run").unwrap(), format!("global_step{step}"));
}

#[test]
fn ranks_share_one_new_folder_and_keep_the_best_there() {
    let project = Project::new();
    let train = format!("{TRAIN} {WHOLE} {} --set no_save_optim=true", stage(1));
    let printed = project.run_on(2, &train);
    assert_names(&printed.stderr, &["the best checkpoint is runs/tiny-1/global_step"]);
    assert_eq!(project.path("runs").read_dir().unwrap().count(), 1);
    assert!(!project.path("runs/tiny-1/global_step12/optimizer.safetensors").exists());
}

#[test]
fn ranks_go_on_together_when_their_folder_is_moved() {
    let project = Project::new();
    let train = format!("{TRAIN} {WHOLE} {} --set train_iters=100000 --out run", stage(1));
    let mut mpirun = start(&project, project.mpirun(2, &train), 3);
    std::fs::rename(project.path("run"), project.path("moved")).unwrap();
    signal("USR1", mpirun.id());
    assert!(mpirun.wait().unwrap().success());
    let step = project.column("run", "step").pop().unwrap();
    assert_eq!(project.latest("run").unwrap(), format!("global_step{step}"));
}

#[test]
fn ranks_refuse_piped_data() {
    let project = Project::new();
    let refusal = crate::finish(&mut project.mpirun(2, "train tiny.yml --data -"), 2).stderr;
    assert_names(&refusal, &["--data", "each of the ranks"]);
}
