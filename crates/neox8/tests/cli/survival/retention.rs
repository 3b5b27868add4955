//! Which checkpoints a run keeps: the rolling one, the best, and finished models.

use std::fs;

use serde_json::Value;

use crate::{Project, assert_names};

/// Validation is on other text than training, so its loss falls and then rises.
const OVERFIT: &str = "train tiny.yml --set data_path=null --set split=null \
    --set train_data_paths=[corpus.jsonl] --set valid_data_paths=[other.txt] \
    --set test_data_paths=[other.txt] --set eval_interval=1 --set checkpoint_factor=10 \
    --set keep_last_n_checkpoints=1";

fn project() -> Project {
    let project = Project::new();
    project.write("other.txt", "Wholly Other Words and so on. ".repeat(40));
    project
}

/// The step with the lowest validation loss in a run's metrics.
fn lowest(project: &Project, run: &str) -> u64 {
    let rows = project.metrics(run);
    let losses = rows.iter().filter_map(|row| Some((row["valid_loss"].as_f64()?, &row["step"])));
    losses.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap().1.as_u64().unwrap()
}

/// Makes a run's manifests as the first release wrote them, with no retention and no loss.
fn age(project: &Project, run: &str) {
    for step in project.saved_steps(run) {
        let path = format!("{run}/global_step{step}/manifest.json");
        let mut manifest: Value = serde_json::from_slice(&project.read(&path)).unwrap();
        for key in ["retention", "valid_loss", "first_loss", "crc32"] {
            manifest.as_object_mut().unwrap().shift_remove(key);
        }
        let text = format!("{manifest:#}");
        let fields = text.strip_suffix("\n}").unwrap();
        let seal = crc32fast::hash(fields.as_bytes());
        project.write(&path, format!("{fields},\n  \"crc32\": {seal}\n}}\n"));
    }
}

#[test]
fn a_rolling_checkpoint_replaces_the_last_and_displaces_no_other() {
    let project = Project::new();
    let train = "train tiny.yml --set eval_iters=0 --set checkpoint_factor=8";
    let printed = project.run(&format!("{train} --out default"));
    assert_eq!(printed.stderr.matches("saved ").count(), 3, "ten minutes have not passed");

    let timed = format!("{train} --set checkpoint_seconds=1e-9");
    for (run, keep, kept) in [("all", "null", &[8, 16, 20][..]), ("two", "2", &[16, 20])] {
        let printed =
            project.run(&format!("{timed} --out {run} --set keep_last_n_checkpoints={keep}"));
        assert_names(&printed.stderr, &[&format!("saved {run}/global_step1\n")]);
        assert_eq!(project.saved_steps(run), kept);
        assert!(project.tensors(run) == project.tensors("default"));
    }
}

#[test]
fn the_best_checkpoint_is_kept_named_and_chosen() {
    let project = project();
    let printed = project.run(&format!("{OVERFIT} --out run"));
    let best = lowest(&project, "run");
    assert!((2..20).contains(&best) && best != 10, "step {best} is off the schedule");
    assert_eq!(project.saved_steps("run"), [best, 20]);
    assert_names(&printed.stderr, &[&format!("the best checkpoint is run/global_step{best},")]);

    let choices = ["best".to_owned(), best.to_string(), "20".to_owned()];
    let [chosen, expected, last] = choices.map(|step| {
        project.run(&format!("export run --step {step} --to hf-{step}"));
        let tune = "train tiny.yml --set train_iters=1 --set eval_iters=0";
        project.run(&format!("{tune} --from run --step {step} --out from-{step}"));
        project.run(&format!("{tune} --from run --step {step} --out from-{step}"));
        let load = format!("--set finetune=true --set load=run --set iteration={step}");
        project.run(&format!("{tune} {load} --set save=load-{step}"));
        let generate = "--prompt 7 --max-tokens 30 --seed 1 --temperature 1";
        [
            project
                .run(&format!("eval run --step {step} --data other.txt --device cpu"))
                .stdout
                .into(),
            project
                .run(&format!("generate run --step {step} {generate} --device cpu"))
                .stdout
                .into(),
            project.read(&format!("hf-{step}/model.safetensors")),
            project.tensors(&format!("from-{step}")).concat(),
            project.tensors(&format!("load-{step}")).concat(),
        ]
    });
    assert!(chosen == expected && chosen.iter().zip(&last).all(|(best, last)| best != last));

    // A run that is stopped on the way keeps the same.
    for exit in [best, best + 1, 0] {
        project.run(&format!("{OVERFIT} --out parts --set exit_interval={exit}"));
    }
    assert_eq!(project.saved_steps("parts"), [best, 20]);
    assert_names(&project.error("export from-best --step best --to hf", 2), &["validation loss"]);
    assert_names(&project.error("export run --step worst --to hf", 2), &["`best`"]);
}

#[test]
fn a_longer_run_keeps_the_finished_model_and_the_listed_steps() {
    let lengths = [("train_iters", [5, 12]), ("train_epochs", [1, 2])];
    for (is_old, (key, [short, long])) in
        [false, true].into_iter().flat_map(|it| lengths.map(|l| (it, l)))
    {
        let project = Project::new();
        let train = "train tiny.yml --out run --set eval_iters=0 --set split=1,0,19 \
            --set checkpoint_factor=1 --set keep_last_n_checkpoints=1 \
            --set override_lr_scheduler=true --set train_iters=null";
        project.run(&format!("{train} --set {key}={short} --set extra_save_iters=[2]"));
        let finished = project.saved_steps("run").pop().unwrap();
        if is_old {
            age(&project, "run");
        }
        project.run(&format!("{train} --set {key}={long}"));
        let last = project.column("run", "step").pop().unwrap() as u64;
        assert_eq!(project.saved_steps("run"), [2, finished, last], "{key}, {is_old}");
    }
}

#[test]
fn the_metrics_of_an_older_run_tell_its_best() {
    let project = project();
    let all = "--set checkpoint_factor=1 --set keep_last_n_checkpoints=null";
    project.run(&format!("{OVERFIT} --out run {all} --set exit_interval=18"));
    age(&project, "run");
    let best = lowest(&project, "run");
    let printed = project.run(&format!("{OVERFIT} --out run"));
    assert_names(&printed.stderr, &[&format!("the best checkpoint is run/global_step{best},")]);
    assert_eq!(project.saved_steps("run"), [best, 20]);
}

#[test]
fn no_save_optim_keeps_the_state_only_for_as_long_as_a_resume_needs_it() {
    let project = Project::new();
    let plain = "train tiny.yml --set train_iters=6 --set checkpoint_factor=2 --set eval_iters=0";
    let train = format!("{plain} --out run --set no_save_optim=true");
    let with_state = || {
        let has = |step: &u64| {
            project.path(&format!("run/global_step{step}/optimizer.safetensors")).exists()
        };
        project.saved_steps("run").into_iter().filter(has).collect::<Vec<_>>()
    };
    project.run(&format!("{train} --set exit_interval=4"));
    assert_eq!(with_state(), [4]);
    project.run(&train);
    assert_eq!((project.saved_steps("run"), with_state()), (vec![2, 4, 6], vec![]));
    project.run(&format!("{plain} --out whole"));
    let weights = |run: &str| project.read(&format!("{run}/global_step6/model.safetensors"));
    assert!(weights("run") == weights("whole"));

    assert_names(&project.run(&train).stderr, &["all 6 steps are done"]);
    let longer = format!("{train} --set train_iters=7");
    assert_names(&project.error(&longer, 2), &["no_save_optim", "no_load_optim"]);
    project.run(&format!("{longer} --set no_load_optim=true"));
}

#[test]
fn a_finished_run_goes_on_at_its_full_rate_as_advised() {
    let project = Project::new();
    let train = "train tiny.yml --set lr_decay_iters=null --set eval_iters=0";
    project.run(&format!("{train} --out run"));
    let advice = "give --from run/global_step20 and another --out";
    assert_names(&project.run(&format!("{train} --out run")).stderr, &[advice]);
    project.run(&format!("{train} --from run/global_step20 --out more"));
    assert_eq!(project.column("more", "lr"), project.column("run", "lr"));

    let longer = "--set train_iters=21 --set override_lr_scheduler=true";
    let printed = project.run(&format!("{train} --out run {longer}"));
    assert_names(&printed.stderr, &["learning rate of 6.89e-5, 0.7% of the peak", advice]);
}

/// Linux counts the bytes that a shell's children have read, once they have ended.
#[cfg(target_os = "linux")]
#[test]
fn a_save_reads_no_more_for_the_checkpoints_before_it() {
    let project = Project::new();
    let bytes_read = |saves: u64| -> u64 {
        let neox8 = project.command(&format!(
            "train tiny.yml --out run{saves} --set train_iters={saves} --set eval_iters=0 \
             --set hidden_size=8 --set intermediate_size=8 --set checkpoint_factor=1 \
             --set keep_last_n_checkpoints=1000"
        ));
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", "\"$@\" >/dev/null && grep rchar /proc/$$/io", "sh"]);
        shell.arg(neox8.get_program()).args(neox8.get_args()).current_dir(project.0.path());
        let printed = crate::finish(shell.env("NEOX8_CACHE", project.path("cache")), 0);
        fs::remove_dir_all(project.path("cache")).unwrap();
        printed.stdout["rchar:".len()..].trim().parse().unwrap()
    };
    let [few, many] = [10, 100].map(bytes_read);
    assert!(many < 10 * few, "{few} bytes for 10 checkpoints, and {many} for 100");
}
