//! Fine-tuning by a recipe: its automatic choices, its held-out data, and how it stops and resumes.

use std::fs;

use serde_json::{Value, json};

use crate::{Project, assert_names};

const FINETUNE: &str = include_str!("../../configs/finetune.yml");
const TRAIN: &str = "train --from base --data sorted.jsonl --set base_lr=0.008";
/// Validates on the wrong labels, so that every step makes the loss worse.
const OVERFIT: &str = "train --from base --data a.jsonl --valid-data wrong.jsonl --out run \
    --set base_lr=0.008 --set train_iters=40 --set eval_interval=2";

fn examples(numbers: std::ops::Range<u32>, label: impl Fn(u32) -> &'static str) -> String {
    let line = |n| format!("{}\n", json!({ "prompt": format!("{n}?"), "completion": label(n) }));
    numbers.map(line).collect()
}

/// With a model in `base`. The last of the labels in `sorted.jsonl` is its last tenth.
fn project() -> Project {
    let project = Project::new();
    project.run(
        "train tiny.yml --out base --set train_iters=1 --set num_layers=1 --set eval_iters=0 \
         --set hidden_dropout=0 --set attention_dropout=0",
    );
    project.write("sorted.jsonl", examples(0..40, |n| if n < 36 { "a" } else { "z" }));
    project.write("a.jsonl", examples(0..8, |_| "aaaaaaaa"));
    project.write("wrong.jsonl", examples(0..8, |_| "zyxwvuts"));
    project
}

impl Project {
    fn validated_steps(&self, run: &str) -> Vec<u64> {
        let rows = self.metrics(run).into_iter().filter(|row| row.get("valid_loss").is_some());
        rows.map(|row| row["step"].as_u64().unwrap()).collect()
    }

    fn planned(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("plan --json --device cpu {arguments}")).stdout)
            .unwrap()
    }
}

#[test]
fn a_model_and_data_are_enough_and_a_sorted_files_tail_is_trained_on() {
    let project = project();
    let notes = project.run(&format!("{TRAIN} --set early_stopping_patience=0")).stderr;
    let next = "next: neox8 generate runs/finetune-1";
    assert_names(&notes, &["180 steps of 4 examples", "the best checkpoint is", next]);
    assert!(!notes.contains("without effect"), "{notes}");
    assert_eq!(project.validated_steps("runs/finetune-1"), [30, 60, 90, 120, 150, 180]);

    // A step over the whole training set has the loss of the file's head only if it is that.
    let has_the_tail = |flags: &str| {
        let step = format!("{TRAIN} --set train_iters=1 --set train_batch_size=36 {flags}");
        project.run(&format!("{step} --set optimizer.params.lr=0 --set fp16=null --out whole"));
        let loss = project.column("whole", "loss")[0];
        fs::remove_dir_all(project.path("whole")).unwrap();
        project.write("head.jsonl", examples(0..36, |_| "a"));
        let head = project.run("eval base --data head.jsonl --json --device cpu").stdout;
        (serde_json::from_str::<Value>(&head).unwrap()["loss"].as_f64().unwrap() - loss).abs()
            > 1e-4
    };
    assert!(has_the_tail("") && !has_the_tail("--set split_shuffle=false"));
}

#[test]
fn a_task_that_is_learnt_by_heart_gives_no_warning_of_underflow() {
    let project = project();
    project.write("easy.jsonl", examples(0..40, |_| "a"));
    let train = "train --from base --data easy.jsonl --out run --set split=1 --set train_iters=100 \
                 --set optimizer.params.lr=0.05 --set fp16.initial_scale_power=4";
    let notes = project.run(train).stderr;
    let readings = String::from_utf8(project.read("run/precision.jsonl")).unwrap();
    let last: Value = serde_json::from_str(readings.lines().last().unwrap()).unwrap();
    let is_over = |tensor: &Value| tensor["underflow"].as_f64().is_some_and(|share| share > 0.25);
    assert!(last["tensors"].as_array().unwrap().iter().any(is_over), "{last}");
    assert!(!notes.contains("underflow"), "{notes}");
}

#[test]
fn five_examples_and_text_for_less_than_a_batch_train() {
    let project = project();
    project.write("five.jsonl", examples(0..5, |_| "a"));
    project.write("short.txt", "one two three four five six seven");
    for (data, steps, note) in
        [("five.jsonl", 40, "20 epochs"), ("short.txt", 2, "--set train_epochs=")]
    {
        let notes =
            project.run(&format!("train --from base --data {data} --out run-{steps}")).stderr;
        assert_names(&notes, &["no validation loss", note]);
        assert_eq!(project.column(&format!("run-{steps}"), "loss").len(), steps);
    }
}

#[test]
fn a_blend_with_weights_takes_as_many_samples_as_its_epochs_would() {
    let project = project();
    project.write(
        "blend.yml",
        "{train_data_paths: [a.jsonl, wrong.jsonl], train_data_weights: [3, 1]}",
    );
    project.run("train blend.yml --recipe finetune --from base --out run");
    assert_eq!(project.column("run", "loss").len(), 3 * 16 / 4);
}

#[test]
fn validation_data_inside_a_folder_of_training_data_is_not_trained_on() {
    let project = project();
    fs::create_dir(project.path("set")).unwrap();
    project.write("set/a.jsonl", examples(0..8, |_| "a"));
    project.write("set/check.jsonl", examples(8..12, |_| "a"));
    let train = "train --from base --data set --valid-data set/check.jsonl --set train_iters=1";
    assert_names(&project.run(train).stderr, &["in 8 documents"]);
}

#[test]
fn the_micro_batch_is_the_fastest_that_fits() {
    let project = Project::new();
    let shape =
        "{num_layers: 8, hidden_size: 512, num_attention_heads: 8, max_position_embeddings: 2048}";
    project.write("shape.yml", shape);
    let line =
        |length| json!({ "prompt": "x".repeat(length), "completion": "y" }).to_string() + "\n";
    project.write("even.jsonl", line(8).repeat(80));
    project.write("uneven.jsonl", (line(8).repeat(7) + &line(1000)).repeat(10));
    let plan = |data: &str, flags: &str| {
        project.planned(&format!(
            "--recipe finetune shape.yml --tokenizer bytes --set train_batch_size=8 --data {data} {flags}"
        ))
    };
    let micro = |data, flags| plan(data, flags)["micro_batch"].take();
    assert_eq!(micro("even.jsonl", "--memory unlimited"), 8);
    assert_eq!(micro("uneven.jsonl", "--memory unlimited"), 1);

    let peak = |flags: &str| plan("uneven.jsonl", flags)["peak_bytes"].as_u64().unwrap();
    let kept = peak("--memory unlimited");
    assert_eq!(kept, peak("--memory unlimited --set checkpoint_activations=false"));
    let tight = plan("uneven.jsonl", &format!("--memory {}", kept - 1));
    assert_eq!((&tight["fits"], &tight["global_batch"]), (&json!(true), &json!(8)));
}

#[test]
fn only_the_layers_that_memory_requires_are_recomputed() {
    let project = Project::new();
    let job = "tiny.yml --set checkpoint_activations=auto --set num_layers=4 --set train_iters=2 \
               --set seq_length=128 --set max_position_embeddings=128";
    let peak =
        |flags: &str| project.planned(&format!("{job} {flags}"))["peak_bytes"].as_u64().unwrap();
    // In which such a peak just fails to leave a tenth free.
    let below = |peak: u64| format!("--memory {}", (peak - (1 << 16)) * 10 / 9);
    let memory = below(peak("--memory unlimited"));
    for (memory, count) in [(&memory, 1), (&below(peak(&memory)), 2)] {
        let printed = project.run(&format!("plan {job} {memory} --device cpu")).stdout;
        assert_names(&printed, &[&format!("with recomputation of {count} of 4 layers")]);
    }
    project.run(&format!("train {job} --device cpu --out some {memory}"));
    project.run(&format!("train {job} --device cpu --out none --memory unlimited"));
    assert!(project.tensors("some") == project.tensors("none"));

    let resumed = |flags: &str| {
        project.run(&format!("plan {job} --device cpu --set load=some {flags}")).stdout
    };
    assert_names(&resumed("--memory unlimited"), &["with recomputation of 1 of 4 layers"]);
    assert_names(&resumed(&format!("--memory {}", peak(&memory))), &["with recomputation"]);
    assert!(!resumed("--set checkpoint_activations=false").contains("with recomputation"));
}

#[test]
fn a_run_resumes_exactly_with_other_memory() {
    let project = project();
    let train =
        "train --from base --data corpus.jsonl --set train_iters=6 --set train_batch_size=8";
    let plan = train.strip_prefix("train").unwrap();
    let roomy = project.planned(plan);
    let memory = format!("--memory {}", roomy["peak_bytes"].as_u64().unwrap() + (1 << 20));
    assert_ne!(project.planned(&format!("{plan} {memory}"))["micro_batch"], roomy["micro_batch"]);
    project.run(&format!("{train} --out whole {memory}"));
    project.run(&format!("{train} --out run {memory} --set exit_interval=4"));
    let notes = project.run(&format!("{train} --out run")).stderr;
    assert!(!notes.contains("changed"), "{notes}");
    assert!(project.tensors("run") == project.tensors("whole"));
}

#[test]
fn a_run_of_the_file_that_preceded_the_recipe_resumes_by_its_command() {
    let project = project();
    project.write("finetune.yml", include_str!("../fixtures/finetune-0.1.0.yml"));
    let train = "train finetune.yml --from base --data corpus.jsonl --set seq_length=16 \
                 --set train_iters=4 --set quantization.optimizer=lion";
    project.run(&format!("{train} --out whole"));
    project.run(&format!("{train} --out run --set exit_interval=2"));
    project.write("finetune.yml", FINETUNE);
    for flags in ["--set exit_interval=3", ""] {
        let notes = project.run(&format!("{train} --out run {flags}")).stderr;
        assert!(notes.contains("keeps the settings") && !notes.contains("changed"), "{notes}");
    }
    assert!(project.tensors("run") == project.tensors("whole"));
    let refusal = project.error(&format!("{train} --out run --recipe lora"), 2);
    assert_names(&refusal, &["run/global_step4 has"]);
}

#[test]
fn a_stored_fine_tune_resumes_under_a_recipe_with_its_own_settings() {
    let project = Project::with_stored_runs();
    // What v1.yml has, and lora.yml never had.
    let own = "{hidden_dropout: 0.1, make_vocab_size_divisible_by: 8, quantization: {min_size: 256}, \
               gradient_accumulation_steps: 2, min_lr: 1.0e-2, data_path: v1.jsonl}";
    project.write("own.yml", own);
    let train = "train --recipe lora own.yml --from run --out lora --set quantization.lora.rank=2";
    project.resume_stored("lora", |_| project.run(train));
    project.assert_as_unbroken("lora", &["step", "loss"], crate::survival::format::ROUNDING);
}

#[test]
fn a_run_stops_early_stays_stopped_and_stands_for_its_best_checkpoint() {
    let project = project();
    project.run(&format!("{OVERFIT} --set exit_interval=6"));
    let stop = "stopped early at step 8 of 40";
    for _ in 0..2 {
        let notes = project.run(OVERFIT).stderr;
        assert_names(&notes, &[stop, "early_stopping_patience=0"]);
        assert_eq!(project.validated_steps("run"), [2, 4, 6, 8]);
    }
    assert_eq!(project.saved_steps("run"), [2, 6, 8]);

    let losses = project.column("run", "valid_loss");
    let eval =
        |flags| project.run(&format!("eval run --data wrong.jsonl --json --device cpu {flags}"));
    for (flags, loss) in [("", losses[0]), ("--step last", losses[3])] {
        let score: Value = serde_json::from_str(&eval(flags).stdout).unwrap();
        crate::assert_near(&[score["loss"].as_f64().unwrap()], &[loss], 2e-3);
    }
    let which = ["best checkpoint: step 2", "--step last takes the newest, step 8"];
    assert_names(&project.run("export run --to hf").stderr, &which);
    assert_names(&project.run("plan --from run --device cpu").stderr, &which);

    project.run(&format!("{OVERFIT} --set early_stopping_patience=0 --set exit_interval=10"));
    assert_eq!(project.validated_steps("run").last(), Some(&10));
    project.write("run/global_step2/model.safetensors", "damaged");
    assert_names(
        &eval("").stderr,
        &["of the best checkpoint, is damaged", "using run/global_step10"],
    );
}

#[test]
fn a_run_that_stopped_early_needs_no_optimizer_to_say_so() {
    let project = project();
    for _ in 0..2 {
        let notes = project.run(&format!("{OVERFIT} --set no_save_optim=true")).stderr;
        assert_names(&notes, &["stopped early at step 8"]);
    }
}

#[test]
fn a_comparison_trains_every_variant_to_the_end() {
    let project = project();
    let compare = OVERFIT.replacen("train", "compare", 1).replace("=40", "=10");
    project.run(&format!("{compare} --variant fp32 --variant fp16"));
    assert_eq!(project.validated_steps("run/fp32").last(), Some(&10));
}

#[cfg(feature = "mpi")]
#[test]
fn ranks_with_different_memory_agree_on_the_micro_batch_and_stop_together() {
    let project = project();
    let train = format!("{OVERFIT} --device cpu");
    let plan = format!("{} --ranks 2", OVERFIT.strip_prefix("train").unwrap());
    let peak = project.planned(&plan)["peak_bytes"].as_u64().unwrap();
    let tight = format!("{train} --memory {}", peak + (1 << 20));
    let notes = crate::finish(&mut project.mpirun_each(&[(".", &train), (".", &tight)]), 0).stderr;
    assert_names(&notes, &["micro batches of 1", "stopped early at step 8"]);
}
