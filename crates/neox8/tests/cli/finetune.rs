//! `--from`, and the keys that say what is loaded.

use std::fs;

use crate::{Project, assert_names, assert_near};

/// No shape and no tokenizer.
const TUNE: &str = "
seq_length: 16
use_bnb_optimizer: true
optimizer: {type: Adam, params: {lr: 1.0e-3}}
fp16: {enabled: true, initial_scale_power: 10}
train_micro_batch_size_per_gpu: 2
train_iters: 4
eval_iters: 0
data_path: corpus.jsonl
";

const TRAIN_BASE: &str =
    "train tiny.yml --out base --set train_iters=6 --set checkpoint_factor=3 --set eval_iters=0";

/// `base` holds checkpoints of steps 3 and 6.
fn project() -> Project {
    let project = Project::new();
    project.write("tune.yml", TUNE);
    project.run(TRAIN_BASE);
    project
}

impl Project {
    fn weights(&self, run: &str, step: u64) -> Vec<u8> {
        self.read(&format!("{run}/global_step{step}/model.safetensors"))
    }
}

#[test]
fn a_step_at_rate_zero_leaves_the_weights_of_the_base() {
    let project = project();
    // Fine-tuning has no use for it.
    fs::remove_file(project.path("base/global_step3/optimizer.safetensors")).unwrap();
    let still = "train tune.yml --set train_iters=1 --set optimizer.params.lr=0";
    for (run, start, step) in [
        ("newest", "--from base", 6),
        ("named", "--from base/global_step3", 3),
        ("keys", "--set finetune=true --set load=base --set iteration=3", 3),
    ] {
        project.run(&format!("{still} --out {run} {start}"));
        assert_eq!(project.column(run, "grad_norm").len(), 1, "{start}");
        assert!(project.weights(run, 1) == project.weights("base", step), "{start}");
    }
}

#[test]
fn a_fine_tune_resumes_bit_for_bit_without_its_base() {
    let project = project();
    project.run("train tune.yml --from base --out whole");
    let halves = "train tune.yml --from base --out halves --set exit_interval=2";
    project.run(halves);
    fs::remove_dir_all(project.path("base")).unwrap();
    assert_names(&project.run(halves).stderr, &["resumed from", "global_step2"]);
    assert_eq!(project.metrics("halves"), project.metrics("whole"));
    assert!(project.weights("halves", 4) == project.weights("whole", 4));
    assert!(project.column("whole", "loss")[0] < 5.0, "random weights give 6.2");
}

#[test]
fn an_exported_base_trains_as_its_checkpoint_does() {
    let project = project();
    project.run("export base --to hf");
    project.run("train tune.yml --from base --out direct");
    project.run("train tune.yml --from hf --out exported");
    assert!(project.weights("exported", 4) == project.weights("direct", 4));
    let step = "train tune.yml --set finetune=true --set load=hf --set iteration=6";
    assert_names(&project.error(step, 2), &["hf", "only a run folder has steps"]);
}

#[test]
fn a_base_in_another_precision_gives_the_same_loss() {
    let project = project();
    let loss = |run: &str, settings: &str| {
        project
            .run(&format!("train tune.yml --from base --out {run} --set train_iters=1 {settings}"));
        project.column(run, "loss")[0]
    };
    let expected = loss("fp16", "");
    for precision in ["fp32", "bfloat16"] {
        let actual = loss(precision, &format!("--set fp16=null --set precision={precision}"));
        assert_near(&[actual], &[expected], 4e-3);
    }
}

#[test]
fn samples_take_the_tokenizer_of_the_base() {
    let project = project();
    let from_base = project.run("samples tune.yml --from base --index 2").stdout;
    let same = "--set train_iters=4 --set gradient_accumulation_steps=1 --set split=null";
    assert_eq!(from_base, project.run(&format!("samples tiny.yml --index 2 {same}")).stdout);
}

#[test]
fn a_wrong_base_is_named_and_nothing_is_written() {
    let project = project();
    fs::create_dir(project.path("empty")).unwrap();
    project.write(
        "words.json",
        r#"{"model": {"type": "WordLevel", "vocab": {"<|endoftext|>": 0, "a": 1}, "unk_token": "a"}}"#,
    );
    let cases: [(&str, &[&str]); 12] = [
        ("", &["no model in tune.yml", "--from"]),
        ("--set finetune=true --set load=./bsae", &["--set load", "./bsae", "no such folder"]),
        ("--from base --set hidden_size=48", &["--set hidden_size", "48", "global_step6 has 64"]),
        ("--from base --set pos_emb=alibi", &["--set pos_emb", "alibi", "has rotary"]),
        ("--from base --set seq_length=17", &["17", "16", "`max_position_embeddings` of base"]),
        ("--from base --tokenizer words.json", &["--tokenizer", "2 entries", "512 entries"]),
        ("--from base/global_step7", &["--from", "base/global_step7", "no such folder"]),
        ("--from ./bsae", &["--from", "./bsae", "no such folder"]),
        ("--from empty", &["empty", "no checkpoint"]),
        ("--from tune.yml", &["tune.yml", "is a file"]),
        ("--from base --revision v2", &["base", "revisions"]),
        ("--set finetune=true --set load=base --set iteration=4", &["step 4", "[3, 6]"]),
    ];
    for (arguments, words) in cases {
        assert_names(&project.error(&format!("train tune.yml --out run {arguments}"), 2), words);
        assert!(!project.path("run").exists(), "{arguments} left a run folder");
    }
}

#[test]
fn a_folder_with_another_run_is_not_taken_for_this_one() {
    let project = project();
    project.run("train tune.yml --from base/global_step3 --out run --set train_iters=1");
    for (arguments, began) in [
        ("--from base --out run", "from base/global_step3"),
        ("--from base --out base", "from random weights"),
        ("--set finetune=true --out base", "from random weights"),
    ] {
        assert_names(&project.error(&format!("train tune.yml {arguments}"), 2), &[began, "--out"]);
    }
}

#[test]
fn finetune_with_nothing_to_load_is_refused() {
    let project = Project::new();
    for folders in ["--out run", "--set save=run", "--set save=run --set load=run"] {
        let refusal = project.error(&format!("train tiny.yml --set finetune=true {folders}"), 2);
        assert_names(&refusal, &["--set finetune", "--from", "finetune=false"]);
        assert!(!project.path("run").exists());
    }
}

#[test]
fn iteration_picks_the_checkpoint_and_no_load_optim_restarts_the_optimizer() {
    let project = project();
    let from_3 = "--set train_iters=6 --set eval_iters=0 --set load=base --set iteration=3";
    project.run(&format!("train tiny.yml --out same {from_3}"));
    assert!(project.weights("same", 6) == project.weights("base", 6));

    fs::remove_file(project.path("base/global_step3/optimizer.safetensors")).unwrap();
    let fresh = "--set no_load_optim=true --set quantization.state=32bit";
    project.run(&format!("train tiny.yml --out fresh {from_3} {fresh}"));
    assert_eq!(project.column("fresh", "step"), [4.0, 5.0, 6.0]);
    assert_eq!(project.column("fresh", "loss")[0], project.column("base", "loss")[3]);
    assert_eq!(project.column("fresh", "lr"), project.column("base", "lr")[..3]);
}

#[test]
#[ignore = "downloads from huggingface.co"]
fn our_config_fine_tunes_pythia_and_resumes_without_the_hub() {
    let project = Project::new();
    project.write("finetune.yml", include_str!("../../configs/finetune.yml"));
    let train = "train finetune.yml --from EleutherAI/pythia-14m --data corpus.jsonl --out run \
                 --set seq_length=32 --set train_iters=4 --set exit_interval=2 --set eval_iters=0";
    let notes = project.run(train).stderr;
    assert!(!notes.contains("without effect"), "{notes}");
    let mut offline = project.command(train);
    offline.env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", project.path("empty"));
    let notes = crate::finish(&mut offline, 0).stderr;
    assert!(notes.contains("resumed from") && !notes.contains("changed"), "{notes}");
    let losses = project.column("run", "loss");
    assert!(losses.len() == 4 && losses.iter().all(|&loss| loss < 6.0), "{losses:?}");
}
