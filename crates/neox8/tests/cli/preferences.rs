//! DPO, from GPT-NeoX's keys and from records.

use std::f64::consts::LN_2;
use std::fs;

use serde_json::{Value, json};

use crate::{Project, assert_names, assert_near};

/// An epoch's last step has a short micro batch and an empty one.
pub const DPO: &str = "train tiny.yml --set data_path=null --set split=null --set train_iters=8 \
    --set pos_train_data_paths=chosen.jsonl --set neg_train_data_paths=rejected.jsonl \
    --set pos_valid_data_paths=chosen.jsonl --set neg_valid_data_paths=rejected.jsonl \
    --set optimizer.params.lr=1e-3 --set dpo_beta=0.5";
const FP32: &str = "--set fp16=null --set use_bnb_optimizer=false";

/// A prompt, its chosen answer and its rejected one.
fn pair(n: usize) -> [String; 3] {
    [format!("{n}?"), format!(" yes{}", "!".repeat(n % 4)), format!(" no {}", n * n)]
}

impl Project {
    /// With 13 pairs, each side in a file of its own.
    pub fn with_pairs() -> Self {
        let project = Self::new();
        project.write_sides(0..13);
        project
    }

    pub fn write_sides(&self, numbers: impl Iterator<Item = usize> + Clone) {
        for (name, side) in [("chosen.jsonl", 1), ("rejected.jsonl", 2)] {
            let line =
                |it: [String; 3]| format!("{}\n", json!({"prompt": it[0], "completion": it[side]}));
            self.write(name, numbers.clone().map(pair).map(line).collect::<String>());
        }
    }
}

#[test]
fn a_run_starts_at_ln_2_learns_the_preference_and_resumes_from_a_checkpoint_alone() {
    let project = Project::with_pairs();
    project.run("train tiny.yml --out base --set train_iters=2");
    let train = format!("{DPO} --from base");
    let printed = project.run(&format!("{train} --out whole"));
    assert_names(&printed.stderr, &["DPO with beta 0.5", "13 preference pairs", "dropout off"]);
    assert_names(&printed.stdout, &["reward_acc: ", "margins: ", "reward_acc value: 1.0"]);
    let losses = project.column("whole", "loss");
    assert_near(&losses[..1], &[LN_2], 1e-4);
    let last = project.metrics("whole").pop().unwrap();
    assert!(last["valid_loss"].as_f64() < Some(0.3) && last["reward_margin"].as_f64() > Some(1.0));
    assert_eq!(project.column("whole", "reward_accuracy").len(), project.metrics("whole").len());

    project.run(&format!("{train} --out half --set exit_interval=3"));
    fs::create_dir(project.path("moved")).unwrap();
    fs::rename(project.path("half/global_step3"), project.path("moved/global_step3")).unwrap();
    fs::remove_dir_all(project.path("base")).unwrap();
    let resume = format!("{train} --out moved");
    let refusal = |setting: &str| project.error(&format!("{resume} --set {setting}"), 2);
    assert_names(&refusal("dpo_reference_free=true"), &["no reference"]);
    project.write_sides(1..14);
    assert_names(&refusal("allow_changed_data=true"), &["1 of the 13 training pairs are new"]);
    project.write_sides(0..13);
    assert!(!project.run(&resume).stderr.contains("scoring"));
    assert_eq!(project.metrics("moved"), project.metrics("whole")[3..]);
    let weights = |run: &str| project.read(&format!("{run}/global_step8/model.safetensors"));
    assert!(weights("moved") == weights("whole"));
}

#[test]
fn micro_batches_and_recomputation_change_no_maths() {
    let project = Project::with_pairs();
    project.run(&format!("{DPO} {FP32} --out small"));
    project.run(&format!(
        "{DPO} {FP32} --out large --set train_micro_batch_size_per_gpu=4 \
         --set gradient_accumulation_steps=1 --set checkpoint_activations=false"
    ));
    for key in ["loss", "valid_loss", "grad_norm", "reward_margin"] {
        assert_near(&project.column("small", key), &project.column("large", key), 2e-5);
    }
}

#[test]
fn lora_over_a_quantised_base_starts_at_ln_2_and_no_reference_does_not() {
    let project = Project::with_pairs();
    project.run("train tiny.yml --out base --set train_iters=2");
    let lora = "--set quantization.lora.rank=4 --set optimizer.params.lr=1e-2";
    for form in ["int8", "nf4"] {
        let base = format!("--from base --set quantization.lora.base={form}");
        project.run(&format!("{DPO} {base} --out {form} {lora}"));
        assert_near(&project.column(form, "loss")[..1], &[LN_2], 1e-4);
        assert!(project.column(form, "valid_loss")[1] < 0.5);
    }

    project.run(&format!("{DPO} --from base --out free --set dpo_reference_free=true"));
    assert!((project.column("free", "loss")[0] - LN_2).abs() > 0.1);
    assert!(!project.path("free/global_step8/reference.bin").exists());
}

#[test]
fn keys_and_data_that_do_not_go_with_dpo_are_refused_by_name() {
    let project = Project::with_pairs();
    project.write("few.jsonl", "{\"prompt\": \"a\", \"completion\": \"b\"}\n");
    for (settings, words) in [
        ("train_impl=normal", &["pos_train_data_paths", "because of --set train_impl"][..]),
        ("train_impl=dpo --set dataset_impl=gpt2", &["dataset_impl", "train_impl"]),
        ("train_impl=kto", &["train_impl", "kto"]),
        ("precompute_model_name=llama", &["precompute_model_name", "remove"]),
        ("neg_train_data_paths=null", &["neg_train_data_paths", "lists 0"]),
        ("neg_train_data_paths=few.jsonl", &["1 rejected answers", "13 chosen"]),
        ("test_data_paths=corpus.jsonl", &["test_data_paths", "must be preferences"]),
        ("train_data_paths=corpus.jsonl", &["pos_train_data_paths", "other data"]),
        ("seq_length=8", &["longer than 8 tokens", "allow_chopped"]),
    ] {
        assert_names(&project.error(&format!("{DPO} --out run --set {settings}"), 2), words);
    }
    let plain = project.error("train tiny.yml --out run --set train_impl=dpo", 2);
    assert_names(&plain, &["data_path", "must be preferences"]);
}

#[test]
fn a_held_out_loss_far_above_ln_2_is_a_divergence() {
    let project = Project::with_pairs();
    let swapped =
        "--set pos_valid_data_paths=rejected.jsonl --set neg_valid_data_paths=chosen.jsonl";
    let error = project
        .error(&format!("{DPO} {FP32} {swapped} --out run --set optimizer.params.lr=0.1"), 1);
    assert_names(&error, &["diverged", "untrained model has 0.69"]);
}

#[test]
fn records_take_the_dpo_recipe_and_a_split_keeps_their_answers_together() {
    let project = Project::new();
    let line = |[prompt, chosen, rejected]: [String; 3]| {
        format!("{}\n", json!({"prompt": prompt, "chosen": chosen, "rejected": rejected}))
    };
    project.write("records.jsonl", (0..30).map(pair).map(line).collect::<String>());
    let rows = (0..30).map(|n| pair(n).join(",") + "\n");
    project.write("records.csv", format!("prompt,chosen,rejected\n{}", String::from_iter(rows)));
    project.run("train tiny.yml --out base --set train_iters=2");
    let flags = "--from base --data records.jsonl --set base_lr=0.003";

    let printed = project.run(&format!("train {flags} --out run"));
    assert_names(&printed.stderr, &["dpo recipe", "by DPO", "scoring 30 pairs"]);
    assert_near(&project.column("run", "loss")[..1], &[LN_2], 1e-4);
    let again = project.run(&format!("train {flags} --out run")).stderr;
    assert!(again.contains("steps are done") && !again.contains("not the recipe's"), "{again}");
    project.run("report run");
    let page = String::from_utf8(project.read("run/report.html")).unwrap();
    assert!(page.contains(">Reward accuracy<") && !page.contains(">Perplexity<"));
    for index in 0..8 {
        let shown = project.run(&format!("samples {flags} --text --index {index}")).stdout;
        let [prompt, chosen, rejected] = pair(shown.split('?').next().unwrap().parse().unwrap());
        let starts = [chosen, rejected].map(|answer| format!("{prompt}⟦{answer}"));
        assert!(
            shown.starts_with(&starts[0]) && shown.contains(&format!("\n{}", starts[1])),
            "{shown}"
        );
    }

    let score = |line: &str| -> Value {
        serde_json::from_str(&project.run(&format!("eval {line} --json --device cpu")).stdout)
            .unwrap()
    };
    let [before, after] = ["base", "run"].map(|run| score(&format!("{run} --data records.jsonl")));
    assert_eq!((&after["pairs"], &after["accuracy"]), (&json!(30), &json!(1.0)));
    assert!(before["margin"].as_f64() < after["margin"].as_f64());
    assert_eq!(score("run --data records.csv"), after);
    for (side, key) in [("chosen", "loss"), ("rejected", "rejected_loss")] {
        let alone = score(&format!("run --data records.jsonl --fields prompt,{side}"));
        assert_near(&[alone["loss"].as_f64().unwrap()], &[after[key].as_f64().unwrap()], 1e-4);
    }

    let refusal = project.error(&format!("train {flags} --out no --set train_impl=normal"), 2);
    assert_names(&refusal, &["--data", "preferences", "--set train_impl"]);
    let refusal = project.error(&format!("train {flags} --out no --valid-data corpus.jsonl"), 2);
    assert_names(&refusal, &["--valid-data", "must be preferences"]);
}
