//! Losses that grow huge and stay finite, and those that only seem to.

use crate::{Project, assert_names, finish};

/// BF16 has the range to overflow nowhere.
const TRAIN: &str = "train tiny.yml --out run --set fp16=null --set precision=bfloat16";
/// The loss of guessing among the 512 rows of the token table.
const UNTRAINED: f64 = 6.24;

fn loss_of(project: &Project, model: &str) -> f64 {
    let printed = project.run(&format!("eval {model} --data corpus.jsonl --device cpu --json"));
    serde_json::from_str::<serde_json::Value>(&printed.stdout).unwrap()["loss"].as_f64().unwrap()
}

#[test]
fn a_blow_up_fails_the_run_and_leaves_the_last_healthy_checkpoint_as_its_model() {
    let saves = "--set checkpoint_factor=2 --set keep_last_n_checkpoints=2";
    let blow_up = "--set optimizer.params.lr=30 --set override_lr_scheduler=true";
    let variants = ["", "--set eval_iters=0", "--set precision=fp32", "--set exit_interval=7"];
    for variant in variants {
        let project = Project::new();
        let train = format!("{TRAIN} {saves} {variant}");
        project.run(&format!("{train} --set exit_interval=6"));
        let healthy = project.tensors("run");
        if variant.contains("exit_interval") {
            // A run that is stopped in the middle of it knows of it when it resumes.
            project.run(&format!("{train} {blow_up} --set exit_interval=18"));
        }
        let printed =
            finish(&mut project.command(&format!("{train} {blow_up} --set exit_interval=0")), 1);
        assert_names(&printed.stderr, &["diverged: from step 8 to step 20", "is that of step 6"]);
        assert!(project.tensors("run") == healthy && loss_of(&project, "run") < 4.0, "{variant}");
        assert_eq!(project.saved_steps("run").pop(), Some(6));

        let printed = project.run(&format!("{train} --set exit_interval=0"));
        assert_names(&printed.stderr, &["resumed from run/global_step6"]);
    }
}

#[test]
fn a_blow_up_in_the_first_or_the_last_update_leaves_no_model() {
    for steps in [1, 6] {
        let project = Project::new();
        let train = format!("{TRAIN} --set optimizer.params.lr=30 --set train_iters={steps}");
        for _ in 0..2 {
            let printed = finish(&mut project.command(&train), 1);
            assert_names(&printed.stderr, &["error: training diverged", "nothing has been saved"]);
        }
        assert_names(&project.error("export run --to hf", 2), &["no checkpoint"]);
    }
}

#[test]
fn a_long_blow_up_ends_the_run_early_or_is_rolled_back() {
    let project = Project::new();
    let train = format!(
        "{TRAIN} --set optimizer.params.lr=30 --set train_iters=100000 \
         --set quantization.divergence.max_spike_steps=5 --set quantization.divergence.rollbacks=1"
    );
    let printed = finish(&mut project.command(&train), 1);
    let words = ["from step 2 to step 6", "to pass over steps 1 to 2", "from step 4 to step 8"];
    assert_names(&printed.stderr, &words);
}

#[test]
fn a_spike_that_passes_is_no_failure() {
    let project = Project::new();
    project.run(&format!(
        "{TRAIN} --set optimizer.params.lr=1 --set train_iters=100 --set lr_decay_iters=100 \
         --set checkpoint_factor=10 --set keep_last_n_checkpoints=2 --set eval_iters=0"
    ));
    let losses = project.column("run", "loss");
    let high = losses.iter().filter(|&&loss| loss > 2.0 * UNTRAINED).count();
    assert!(high >= 10 && losses[99] < UNTRAINED, "{losses:?}");
    assert_eq!(project.saved_steps("run"), [90, 100]);
}

#[test]
fn a_noisy_fine_tune_is_no_failure_though_it_ends_on_a_high_loss() {
    let project = Project::new();
    project.run("train tiny.yml --out base");
    // One example in three has an answer that the model has never seen.
    let example = |n: u32| {
        let completion = if n.is_multiple_of(3) { "QZXJQZXJ" } else { " so on." };
        format!("{{\"prompt\": \"{} and\", \"completion\": \"{completion}\"}}\n", n % 10)
    };
    project.write("noisy.jsonl", (0..30).map(example).collect::<String>());
    let train = "train tiny.yml --from base --data noisy.jsonl --set optimizer.params.lr=1e-5 \
                 --set train_micro_batch_size_per_gpu=1 --set gradient_accumulation_steps=1 \
                 --set split=1,0,0 --set eval_iters=0";
    project.run(&format!("{train} --out all"));
    let losses = project.column("all", "loss");
    let is_high = |step: &usize| losses[step - 1] > 1.1 * UNTRAINED;
    let step = (2..=20).rfind(is_high).unwrap_or_else(|| panic!("{losses:?}"));
    assert!(losses.iter().any(|&loss| loss < 3.0), "{losses:?}");
    project.run(&format!("{train} --out cut --set train_iters={step}"));
    assert_eq!(project.saved_steps("cut"), [step as u64]);
}

#[test]
fn a_run_in_which_every_step_is_skipped_fails() {
    let project = Project::new();
    let train = "train tiny.yml --out run --set train_iters=4 --set checkpoint_factor=2";
    let message = project.error(&format!("{train} --set fp16.initial_scale_power=30"), 1);
    assert_names(&message, &["every step was skipped", "fp16.initial_scale_power"]);
    project.run(train);
    assert!(project.metrics("run").iter().all(|row| row["skipped"] != true));
}

#[test]
fn a_rollback_does_not_bring_back_the_state_that_no_load_optim_has_dropped() {
    let project = Project::new();
    project.run(&format!("{TRAIN} --set exit_interval=4"));
    // A state of the old format would not even load.
    let train = format!(
        "{TRAIN} --set no_load_optim=true --set quantization.state=32bit \
         --set optimizer.params.lr=30 --set quantization.divergence.max_spike_steps=3 \
         --set quantization.divergence.rollbacks=1"
    );
    let printed = finish(&mut project.command(&train), 1);
    assert_names(&printed.stderr, &["going back to run/global_step4", "error: training diverged"]);
    assert_eq!(project.column("run", "lr")[4..6], [15.0, 15.0], "the warm-up starts again");
}
