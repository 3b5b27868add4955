use std::fs;

use crate::{Project, assert_names, finish};

/// A scale that overflows at first and doubles often, so that the scaler's state matters.
pub const RESTLESS: &str = "--set fp16.initial_scale_power=18 --set fp16.loss_scale_window=3";

#[test]
fn ten_steps_and_ten_more_equal_twenty_bit_for_bit() {
    let project = Project::new();
    project.run(&format!("train tiny.yml --out whole {RESTLESS}"));
    project.run(&format!("train tiny.yml --out halves {RESTLESS} --set exit_interval=10"));
    assert_eq!(project.read("halves/latest"), b"global_step10");
    // The second half also runs on another number of threads.
    let mut second = project.command(&format!("train tiny.yml --out halves {RESTLESS}"));
    assert_names(
        &finish(second.env("RAYON_NUM_THREADS", "5"), 0).stderr,
        &["resumed from", "global_step10"],
    );

    let metrics = project.metrics("whole");
    assert_eq!(project.metrics("halves"), metrics);
    let late_skips =
        metrics.iter().filter(|row| row["skipped"] == true && row["step"].as_u64() > Some(10));
    assert!((1..8).contains(&late_skips.count()), "the second half has both kinds of step");
    let file = |run: &str, name: &str| project.read(&format!("{run}/global_step20/{name}"));
    for name in ["model.safetensors", "optimizer.safetensors"] {
        assert!(file("whole", name) == file("halves", name), "{name}");
    }
    let counters = |run| {
        serde_json::from_slice::<serde_json::Value>(&file(run, "manifest.json")).unwrap()["optimizer"].take()
    };
    assert!(counters("whole")["scaler"]["scale"].is_number());
    assert_eq!(counters("whole"), counters("halves"));
}

#[test]
fn steps_trained_twice_are_in_the_metrics_once() {
    let project = Project::new();
    let train = "train tiny.yml --out run --set train_iters=7 --set checkpoint_factor=5";
    project.run(train);
    let expected = project.metrics("run");
    // As if killed in the middle of a row, before the last save.
    project.write("run/latest", "global_step5\n");
    project.write(
        "run/metrics.jsonl",
        [&project.read("run/metrics.jsonl")[..], b"{\"step\": 8, \"lo"].concat(),
    );
    project.run(train);
    assert_eq!(project.metrics("run"), expected);
    assert!(project.read("run/metrics.superseded-1.jsonl").starts_with(b"{\"step\":6,"));

    assert!(project.path("run/global_step7.superseded-1/model.safetensors").is_file());

    let again = project.run(train);
    assert_names(&again.stderr, &["all 7 steps are done", "test loss at step 7 is on record"]);
    assert_eq!(again.stdout, "");
    assert_eq!(project.metrics("run"), expected);
}

#[test]
fn a_changed_config_is_refused_by_key_or_reported() {
    let project = Project::new();
    let train = "train tiny.yml --out run --set eval_iters=0 --set exit_interval=1";
    project.run(train);
    let refusals = [
        ("--set hidden_size=32", "hidden_size"),
        ("--set rotary_pct=0.5", "rotary_pct"),
        ("--set num_kv_heads=1", "`num_kv_heads` 1"),
        ("--set use_bnb_optimizer=false", "log_span8"),
        ("--set quantization.state=8bit-bnb", "quantization.state"),
        ("--set quantization.block_size=64", "blocks of 256"),
        ("--set quantization.min_size=0", "state format float32"),
        ("--set quantization.weights=master", "quantization.weights"),
        ("--set quantization.optimizer=lion", "the rule AdamW"),
        ("--set fp16=null", "fp16+corrected"),
        ("--set min_lr=1e-4", "override_lr_scheduler"),
    ];
    for (change, word) in refusals {
        assert_names(&project.error(&format!("{train} {change}"), 2), &[word, "global_step1"]);
    }
    assert_names(&project.run(&format!("{train} --set seed=7")).stderr, &["`seed` changed"]);
    let halved = "--set optimizer.params.lr=5e-3";
    project.run(&format!("{train} {halved} --set use_checkpoint_lr_scheduler=true"));
    project.run(&format!("{train} {halved} --set override_lr_scheduler=true"));
    let rates = project.column("run", "lr");
    assert!(rates[2] == 1e-2 && rates[3] < 5e-3, "{rates:?}");
}

#[test]
fn changed_keys_are_reported() {
    let project = Project::new();
    let train = "train tiny.yml --out run --set exit_interval=1";
    project.run(train);
    assert!(!project.run(train).stderr.contains("changed"));

    let printed = project.run(&format!("{train} --set hidden_dropout=0.2 --set weight_decay=0.5"));
    let changes = "`hidden_dropout` from 0.1 to 0.2, `weight_decay` from unset to 0.5\n";
    assert_names(&printed.stderr, &[changes]);
    let fewer = project.run(&format!("{train} --set split=8,2,0")).stderr;
    assert_names(&fewer, &["the validation data changed"]);
}

#[test]
fn a_run_goes_on_exactly_from_a_chosen_iteration() {
    let project = Project::new();
    let train =
        format!("train tiny.yml --out run {RESTLESS} --set train_iters=12 --set eval_interval=12");
    project.run(&format!("{train} --set checkpoint_factor=4"));
    let weights = || project.read("run/global_step12/model.safetensors");
    let expected = (project.metrics("run"), weights());

    let printed =
        project.run(&format!("{train} --set iteration=4 --set keep_last_n_checkpoints=2"));
    assert_names(&printed.stderr, &["resumed from run/global_step4"]);
    assert!((project.metrics("run"), weights()) == expected);
    // What the run has gone past is from another history, and counts for nothing in pruning.
    for kept in ["global_step4", "global_step8.superseded-1", "global_step12.superseded-1"] {
        assert!(project.path("run").join(kept).is_dir(), "{kept}");
    }
    assert_names(&project.error(&format!("{train} --set iteration=8"), 2), &["[4, 12]"]);
}

#[test]
fn another_runs_checkpoints_are_refused() {
    let project = Project::new();
    let train = "train tiny.yml --out run --set train_iters=1 --set eval_iters=0";
    project.run(train);
    let refusal = project.error(&format!("{train} --set load=null"), 2);
    assert_names(&refusal, &["global_step1 is from another run"]);

    fs::create_dir(project.path("run/global_step9")).unwrap();
    project.write("run/global_step9/mp_rank_00_model_states.pt", "");
    project.write("run/latest", "global_step9");
    assert_names(&project.error(train, 2), &["DeepSpeed"]);
}
