//! The commands on models of other families than GPT-NeoX.

use std::fs;

use neox_data::Tokenizer;
use neox_hf::Safetensors;
use serde_json::{Value, json};

use super::{BYTE_ROWS, random_weight};
use crate::{Printed, Project, assert_names, assert_near};

const SHORT: &str = "--data corpus.jsonl --set train_iters=6 --set seq_length=16 --set eval_iters=1 \
                     --set optimizer.params.lr=1e-2 --set checkpoint_factor=3";

/// With the shipped configs, and a small model that is stored in BF16 as `base`.
fn project(model_type: &str, value: impl Fn(&str, usize) -> f32) -> Project {
    let project = Project::new();
    project.write("finetune.yml", include_str!("../../../configs/finetune.yml"));
    project.write("lora.yml", include_str!("../../../configs/lora.yml"));
    let config = json!({
        "model_type": model_type, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 5,
        "sliding_window_pattern": 2, "max_position_embeddings": 32, "dtype": "bfloat16",
    });
    project.write_model_of(&config, "base", (&Tokenizer::bytes(), BYTE_ROWS), value);
    project
}

fn small(name: &str, at: usize) -> f32 {
    0.3 * random_weight(name, at)
}

impl Project {
    fn loss_of(&self, model: &str) -> f64 {
        self.score(&format!("{model} --data corpus.jsonl --max-samples 8 --seq-length 16"))["loss"]
            .as_f64()
            .unwrap()
    }
}

#[test]
fn a_full_fine_tune_resumes_exactly_and_is_exported_in_its_family_with_a_card() {
    let project = project("gemma3_text", small);
    let train = format!("train finetune.yml --from {} {SHORT}", project.path("base").display());
    assert_names(&project.run(&format!("{train} --out whole")).stderr, &["parameters in BF16"]);
    project.run(&format!("{train} --out run --set exit_interval=3"));
    fs::remove_dir_all(project.path("base")).unwrap();
    project.run(&format!("{train} --out run"));
    let weights = |run| project.read(&format!("{run}/global_step6/model.safetensors"));
    assert!(weights("run") == weights("whole"));
    assert_eq!(project.json("run/global_step6/manifest.json")["format_version"], 2);

    let printed = project.run("export run --to hf --max-shard-size 20KB").stdout;
    assert_names(&printed, &["a Gemma3ForCausalLM in bfloat16"]);
    assert!(project.path("hf/model-00002-of-00002.safetensors").exists());
    assert_eq!(project.loss_of("hf"), project.loss_of("run"));
    let text = |model| project.generate(&format!("{model} --prompt 12 --max-tokens 12"));
    assert_eq!(text("hf"), text("run --set recompute=true"));

    let card = String::from_utf8(project.read("hf/README.md")).unwrap();
    let loss =
        format!("| Validation loss | {:.4} |", project.column("run", "valid_loss").last().unwrap());
    assert_names(
        &card,
        &["fine-tuned from a model named `base`", "| Steps | 6 of 6 |", "1e-2", &loss],
    );
    assert!(
        !card.contains("base_model") && !card.contains(project.path("").to_str().unwrap()),
        "{card}"
    );
}

#[test]
fn lora_goes_by_the_familys_names_over_either_base() {
    let project = project("qwen2", small);
    let train = format!(
        "train lora.yml --from base {SHORT} --set quantization.lora.targets=[q_proj,v_proj,up_proj]"
    );
    // Each of two layers has rank 8 x (24 inputs x 3 + 32 + 16 + 20 outputs).
    let summary =
        project.run(&format!("{train} --out float --set quantization.lora.base=float")).stderr;
    assert_names(&summary, &["frozen parameters: 2,240 parameters"]);
    project.run(&format!("{train} --out int8 --set quantization.int8.skip=o_proj"));
    let is_float = |run: &str, layer: &str| {
        let file =
            Safetensors::open(&project.path(&format!("{run}/global_step6/frozen.safetensors")))
                .unwrap();
        file.dtype(&format!("layers.1.attention.{layer}.weight")).unwrap().is_float()
    };
    assert!(
        is_float("float", "query_key_value")
            && is_float("int8", "dense")
            && !is_float("int8", "query_key_value")
    );
    let changed = project.error(&format!("{train} --out float"), 2);
    assert_names(&changed, &["quantization.lora.base", "a base in int8", "a base in float"]);

    let [base, float, int8, quantised] =
        ["base", "float", "int8", "float --precision int8"].map(|it| project.loss_of(it));
    assert!(float < base - 0.02 && quantised != float, "{base} {float} {quantised}");
    assert_near(&[int8, quantised], &[float; 2], 2e-3);
    project.run("export float --to adapter --adapter");
    let config = project.json("adapter/adapter_config.json");
    assert_eq!(config["target_modules"][1], "model.layers.0.self_attn.v_proj");

    let refusal = project.error(
        "train lora.yml --from base --data corpus.jsonl --set quantization.lora.targets=qproj",
        2,
    );
    assert_names(&refusal, &["qproj", "self_attn.q_proj, self_attn.k_proj"]);
}

#[test]
fn a_bf16_model_whose_activations_overflow_fp16_trains_under_the_shipped_configs() {
    let project = project("mistral", |name, at| match name {
        "layers.0.post_attention_layernorm.weight" => 2000.0,
        _ => small(name, at),
    });
    let error = project.error("eval base --data corpus.jsonl --precision fp16 --device cpu", 1);
    assert_names(&error, &["not finite"]);
    assert!(project.loss_of("base --precision int8").is_finite());
    for config in ["finetune", "lora"] {
        project.run(&format!("train {config}.yml --from base {SHORT} --out {config}"));
        let norms = project.column(config, "grad_norm");
        assert!(norms.len() == 6 && norms.iter().all(|norm| norm.is_finite()), "{norms:?}");
    }

    // A run in FP32 hands the need on.
    project.run(&format!("train finetune.yml --from base {SHORT} --out wide --set precision=fp32"));
    assert!(project.loss_of("wide --precision int8").is_finite());
    let plan =
        |flags| project.run(&format!("plan finetune.yml --from wide --json --device cpu {flags}"));
    let printed = plan("--set fp16.loss_scale=128");
    let label =
        |printed: &Printed| serde_json::from_str::<Value>(&printed.stdout).unwrap()["label"].take();
    assert_eq!(label(&printed), "BF16, 8-bit Adam");
    assert_names(&printed.stderr, &["without effect on this run", "loss_scale"]);
    assert_eq!(label(&plan("--set bf16.enabled=false")), "FP16, 8-bit Adam");
}

#[test]
fn adapters_far_under_a_step_of_bf16_survive_being_merged() {
    let project = project("llama", small);
    let gentle = "--set quantization.lora.base=float --set optimizer.params.lr=1e-4";
    project.run(&format!("train lora.yml --from base {SHORT} {gentle} --out run"));
    project.run("export run --to narrow");
    project.run("export run --to wide --precision fp32");
    let [base, narrow, wide] = ["base", "narrow", "wide"].map(|folder| {
        let file =
            Safetensors::open(&project.path(&format!("{folder}/model.safetensors"))).unwrap();
        file.names().iter().flat_map(|name| file.read(name).unwrap().values()).collect::<Vec<_>>()
    });
    // How far each export has moved along the change that training made.
    let along = |merged: &[f32]| -> f32 {
        (base.iter().zip(&wide).zip(merged))
            .map(|((base, wide), merged)| (wide - base) * (merged - base))
            .sum()
    };
    let kept = along(&narrow) / along(&wide);
    assert!((kept - 1.0).abs() < 0.15, "{kept}");
}

#[cfg(feature = "cube-cpu")]
#[test]
fn where_bf16_is_lacking_such_a_model_trains_in_fp32_and_resumes_so_anywhere() {
    let project = project("llama", small);
    let train = format!("train finetune.yml --from base {SHORT} --out run --set eval_iters=0");
    let first = project.run(&format!("{train} --device cube-cpu --set exit_interval=1")).stderr;
    assert_names(&first, &["cannot compute in BF16, so this run takes FP32"]);
    assert_names(&project.run(&train).stderr, &["parameters in FP32"]);
}

#[test]
fn a_plan_needs_only_the_config() {
    let project = project("qwen3", small);
    fs::create_dir(project.path("bare")).unwrap();
    project.write("bare/config.json", project.read("base/config.json"));
    let plan = |model| {
        let printed =
            project.run(&format!("plan finetune.yml --from {model} --json --device cpu")).stdout;
        serde_json::from_str::<Value>(&printed).unwrap()
    };
    assert_eq!(plan("bare"), plan("base"));
    assert_names(plan("bare")["label"].as_str().unwrap(), &["BF16"]);
    assert_names(&project.error("eval bare --data corpus.jsonl", 2), &["bare", "tokenizer.json"]);
}
