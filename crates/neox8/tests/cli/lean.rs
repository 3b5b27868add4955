//! INT8 weights, factored second moments, and the recipe that joins them.

use serde_json::Value;

use crate::{Project, assert_names};

const LEAN: &str = "train tiny.yml --recipe lean --set train_iters=8";

fn json(project: &Project, file: &str) -> Value {
    serde_json::from_slice(&project.read(file)).unwrap()
}

#[test]
fn a_lean_run_learns_in_int8_resumes_exactly_and_scores_as_it_validated() {
    let project = Project::new();
    let train = format!("{LEAN} --set no_weight_tying=true --set eval_interval=8");
    let notes = project.run(&format!("{train} --out whole")).stderr;
    assert_names(&notes, &["8-bit factored AdamW", "int8 weights"]);
    let losses = project.column("whole", "loss");
    assert!(losses.len() == 8 && losses[7] < losses[0] - 0.5, "{losses:?}");

    project.run(&format!("{train} --out halves --set exit_interval=4"));
    let error =
        project.error(&format!("{train} --out halves --set quantization.second_moment=full"), 2);
    assert_names(&error, &["quantization.second_moment", "a factored second moment"]);
    project.run(&format!("{train} --out halves"));
    for file in ["model", "optimizer"] {
        let [whole, halves] = ["whole", "halves"]
            .map(|run| project.read(&format!("{run}/global_step8/{file}.safetensors")));
        assert!(whole == halves, "{file}");
    }

    let manifest = json(&project, "whole/global_step8/manifest.json");
    assert_eq!(manifest["format_version"], 3);
    for (path, saved) in manifest["optimizer"]["parameters"].as_object().unwrap() {
        let is_matrix = saved["shape"].as_array().unwrap().len() == 2;
        assert_eq!(saved["weights"], if is_matrix { "int8" } else { "corrected" }, "{path}");
    }
    let memory = &json(&project, "whole/run.json")["measured"];
    let held: u64 =
        ["weights", "master", "optimizer"].iter().map(|it| memory[it].as_u64().unwrap()).sum();
    let parameters = 2 * 384 * 64 + 2 * 6 * 64 * 64;
    assert!(held < 3 * parameters, "{held} bytes");

    // Its export is the same model, and it can be fine-tuned in floats.
    project.run("export whole --to hf --precision fp32");
    let [ours, exported] = ["whole", "hf"].map(|model| {
        project
            .run(&format!(
                "eval {model} --data corpus.jsonl --max-samples 4 --precision fp32 --device cpu"
            ))
            .stdout
    });
    assert_eq!(ours, exported);
    project.run("train --from whole --data corpus.jsonl --out floats --set train_iters=1 --set eval_iters=0");
    assert!(project.column("floats", "loss")[0] < losses[0] - 0.5);
}

#[test]
fn the_recipe_fine_tunes_and_from_random_weights_sets_only_memory() {
    let project = Project::new();
    project.run(&format!("{LEAN} --out new --set train_iters=1 --set optimizer.type=lion"));
    let config = json(&project, "new/global_step1/neox_config.json");
    assert_eq!(config["quantization"]["weights"], "int8");
    for key in ["early_stopping_patience", "split_shuffle", "train_batch_size"] {
        assert!(config[key].is_null(), "{key}");
    }
    let tune = "train --recipe lean --data corpus.jsonl --out tuned --set train_iters=2";
    project.run(&format!("{tune} --from new --set exit_interval=1"));
    project.run(tune);
    assert_eq!(json(&project, "tuned/global_step2/neox_config.json")["split_shuffle"], true);
}

#[test]
fn what_does_not_go_with_it_is_refused_by_key() {
    let project = Project::new();
    for (settings, words) in [
        ("quantization.lora.rank=4", ["quantization.weights", "quantization.lora.rank"]),
        (
            "optimizer.type=lion --set quantization.second_moment=factored",
            ["quantization.second_moment", "Lion"],
        ),
    ] {
        assert_names(&project.error(&format!("{LEAN} --set {settings}"), 2), &words);
    }
}

#[test]
fn a_comparison_holds_it_against_runs_that_have_none_of_its_savings() {
    let project = Project::new();
    let printed = project.run("compare tiny.yml --recipe lean --set train_iters=2 --json");
    assert!(!printed.stderr.contains("trains just as"), "{}", printed.stderr);
    let comparison: Value = serde_json::from_str(&printed.stdout).unwrap();
    let names: Vec<_> =
        comparison["variants"].as_array().unwrap().iter().map(|it| &it["name"]).collect();
    let lean = "FP16, 8-bit factored Adam, INT8 weights";
    assert_eq!(names, ["FP32", "FP16, 32-bit Adam", "FP16, 8-bit Adam", lean]);
}

#[test]
fn random_weights_take_the_type_that_this_cpu_is_fastest_in_unless_a_key_says_otherwise() {
    let project = Project::new();
    let fastest = if neox_device::DeviceChoice::Cpu.favors_bf16() { "bf16" } else { "fp16" };
    let train = format!("{LEAN} --device cpu --set exit_interval=1");
    let format_of = |line: &str, run: &str, step: u64| {
        project.run(&format!("{line} --out {run}"));
        let manifest = project.read(&format!("{run}/global_step{step}/manifest.json"));
        let manifest = String::from_utf8(manifest).unwrap();
        ["bf16", "fp16"].into_iter().find(|it| manifest.contains(&format!("\"{it}+int8\"")))
    };
    let auto = format!("{train} --set fp16.enabled=auto");
    assert_eq!(format_of(&auto, "auto", 1), Some(fastest));
    assert_eq!(format_of(&train, "explicit", 1), Some("fp16"));
    assert_eq!(format_of(&auto, "explicit", 2), Some("fp16"), "a run keeps its type");
    let tune =
        "train --recipe lean --from explicit --data corpus.jsonl --device cpu --set train_iters=1";
    assert_eq!(format_of(tune, "tuned", 1), Some("fp16"), "so does a trained model");
}
