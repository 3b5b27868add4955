use serde_json::Value;

use super::{CATEGORIES, bytes, set, total};
use crate::{Project, finish};

const PHASES: [&str; 4] = ["forward", "loss_head", "backward", "optimizer"];

fn run_file(project: &Project, run: &str) -> Value {
    serde_json::from_slice(&project.read(&format!("{run}/run.json"))).unwrap()
}

/// This is what keeps the plan true to the model's code.
#[test]
fn the_plan_is_what_the_allocator_counts_in_every_category_and_phase() {
    let common = "num_layers=4 hidden_size=128 intermediate_size=null seq_length=32 \
                  max_position_embeddings=32 train_micro_batch_size_per_gpu=8 train_iters=2 \
                  gradient_accumulation_steps=1 eval_iters=0 checkpoint_activations=false \
                  hidden_dropout=0 quantization.monitor.interval=0";
    let project = Project::new();
    let pair =
        |n: usize| format!("{{\"prompt\": \"so so {n}?\", \"completion\": \"{}\"}}\n", n * n);
    project.write("pairs.jsonl", (0..200).map(pair).collect::<String>());
    project.run(&format!("train tiny.yml --out base {} --set train_iters=1", set(common)));
    // With more than 65,536 classes, the head takes them a run at a time.
    for (model_type, vocab) in [("gemma3_text", 512), ("llama", 70_000)] {
        let config = serde_json::json!({
            "model_type": model_type, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4,
            "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 48, "max_position_embeddings": 32,
        });
        let weight = |_: &str, at: usize| (at % 7) as f32 / 100.0 - 0.03;
        project.write_model_of(
            &config,
            model_type,
            (&neox_data::Tokenizer::bytes(), vocab),
            weight,
        );
    }
    let published = "finetune=true num_attention_heads=null";
    for (own, run) in [
        &format!("{published} load=gemma3_text"),
        &format!("{published} load=gemma3_text quantization.lora.rank=8 quantization.lora.base=float train_micro_batch_size_per_gpu=16"),
        &format!("{published} load=llama"),
        "",
        "fp16=null use_bnb_optimizer=false gpt_j_residual=true no_weight_tying=true",
        "checkpoint_activations=true quantization.weights=master",
        "checkpoint_activations=true checkpoint_num_layers=2 gradient_accumulation_steps=2",
        "fp16=null precision=bfloat16 gradient_accumulation_steps=2 make_vocab_size_divisible_by=8192",
        "activation=swiglu num_attention_heads=4 num_kv_heads=1 use_qk_layernorm=true norm=rmsnorm",
        "num_attention_heads=8 num_kv_heads=2",
        "gpt_j_residual=true gpt_j_tied=true pos_emb=learned quantization.state=4bit",
        "quantization.update=in_backward",
        "quantization.update=in_backward checkpoint_activations=true gradient_accumulation_steps=5 no_weight_tying=true",
        "quantization.update=in_backward checkpoint_activations=true checkpoint_num_layers=2 gradient_accumulation_steps=2 fp16=null precision=bfloat16 make_vocab_size_divisible_by=8192",
        // With so few tokens, the head keeps their logits' gradients.
        "recipe=lean no_weight_tying=true make_vocab_size_divisible_by=65536 num_layers=1 train_micro_batch_size_per_gpu=2",
        "data_path=pairs.jsonl",
        "data_path=null pos_train_data_paths=pairs.jsonl neg_train_data_paths=pairs.jsonl",
        "data_path=null pos_train_data_paths=pairs.jsonl neg_train_data_paths=pairs.jsonl make_vocab_size_divisible_by=8192",
        "optimizer.type=Muon hidden_size=256 num_layers=1 train_micro_batch_size_per_gpu=1",
        "quantization.matmul=int8",
        "quantization.matmul=int8 make_vocab_size_divisible_by=8192",
        "quantization.weights=int8 quantization.second_moment=factored no_weight_tying=true",
        "quantization.weights=int8 checkpoint_activations=true",
        "recipe=lean no_weight_tying=true",
        "quantization.matmul=int8 checkpoint_activations=true",
        "finetune=true load=base quantization.lora.rank=4",
        "finetune=true load=base quantization.lora.rank=4 quantization.lora.base=nf4",
        // With fewer samples, the 100 KB of the stages' own structs would be a twentieth of this step.
        "finetune=true load=base quantization.lora.rank=16 checkpoint_activations=true train_micro_batch_size_per_gpu=16",
        "finetune=true load=base quantization.lora.rank=4 quantization.lora.targets=query quantization.int8.skip=layers.0.",
    ]
    .into_iter()
    .zip(1..)
    {
        let arguments = format!("tiny.yml --set log_dir=run{run} {} {}", set(common), set(own));
        // A second thread would make its panels whenever it first had work, in any phase.
        let [plan, _] = ["plan --json --device cpu", "train"].map(|command| {
            let mut command = project.command(&format!("{command} {arguments}"));
            finish(command.env("RAYON_NUM_THREADS", "1"), 0).stdout
        });
        let plan: Value = serde_json::from_str(&plan).unwrap();
        let file = run_file(&project, &format!("run{run}"));
        assert_eq!(file["planned"], plan["planned"]);
        let (planned, measured) = (&plan["planned"], &file["measured"]);
        for name in ["weights", "master", "optimizer"] {
            assert_eq!(planned[name], measured[name], "{name} with {own}");
        }
        // Each figure is taken from the optimizer's phase, so what is no tensor drops out.
        let excess = |of: &Value, phase: &str| {
            let peaks = &of["phase_peak_bytes"];
            bytes(&peaks[phase]) as f64 - bytes(&peaks["optimizer"]) as f64
        };
        let by_phase = PHASES.map(|phase| (phase, excess(&plan, phase), excess(&file, phase)));
        let by_category = ["gradients", "activations"]
            .map(|name| (name, bytes(&planned[name]) as f64, bytes(&measured[name]) as f64));
        let step = (bytes(&planned["gradients"]) + bytes(&planned["activations"])) as f64;
        for (name, planned, measured) in by_phase.into_iter().chain(by_category) {
            let is_close = (planned - measured).abs() < 0.05 * step;
            assert!(is_close, "{name} with {own}: {planned} planned, {measured} measured");
        }
    }
}

/// In FP32, the model alone would be twice what a lean run holds.
#[test]
fn a_lean_run_loads_and_saves_in_little_more_than_it_keeps() {
    let project = Project::new();
    let shape =
        set("num_layers=8 hidden_size=256 intermediate_size=null train_iters=1 eval_iters=0");
    project.run(&format!("train tiny.yml {shape} --out fp32 --set fp16=null"));
    for (run, flags) in [("drawn", ""), ("read", "--from fp32")] {
        project.run(&format!("train tiny.yml --recipe lean {shape} {flags} --out {run}"));
        let file = run_file(&project, run);
        for phase in ["loading", "saving"] {
            let each =
                bytes(&file["phase_peak_bytes"][phase]) as f64 / bytes(&file["parameters"]) as f64;
            assert!(each < 2.6, "{run}, {phase}: {each} bytes a parameter");
        }
    }
}

#[test]
fn profiling_records_every_step_and_changes_no_loss() {
    let project = Project::new();
    let train = "train tiny.yml --set train_iters=5";
    project.run(&format!("{train} --out plain"));
    project.run(&format!("{train} --out run --set memory_profiling=true"));
    assert_eq!(project.column("run", "loss"), project.column("plain", "loss"));
    assert!(project.metrics("plain").iter().all(|row| row.get("memory").is_none()));

    let text = String::from_utf8(project.read("run/metrics.jsonl")).unwrap();
    let rows = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let rows: Vec<_> = rows.filter(|row| row.get("loss").is_some()).collect();
    assert_eq!(rows.len(), 5);
    for row in rows {
        assert_eq!(total(&row["memory"]), bytes(&row["peak_bytes"]));
        assert!(CATEGORIES.iter().all(|name| bytes(&row["memory"][name]) > 0), "{row}");
        let [forward, head, _, optimizer] =
            PHASES.map(|phase| bytes(&row["phase_peak_bytes"][phase]));
        assert!(head > forward && forward > bytes(&row["memory"]["weights"]) && optimizer > 0);
    }
}

#[test]
fn the_run_file_describes_the_run_and_outlives_a_resume_without_steps() {
    let project = Project::new();
    let train = "train tiny.yml --set train_iters=3 --out run";
    project.run(train);
    let file = run_file(&project, "run");
    let expected = serde_json::json!({
        "version": 1, "label": "FP16, 8-bit Adam", "device": "cpu", "train_iters": 3,
        "tokens_per_step": 64,
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&file[key], value, "{key}");
    }
    assert_eq!(bytes(&file["measured"]["weights"]), 2 * bytes(&file["parameters"]));
    assert_eq!(file["alternatives"][0]["label"], "FP32");
    for phase in ["loading", "evaluation", "saving"] {
        assert!(bytes(&file["phase_peak_bytes"][phase]) > bytes(&file["measured"]["weights"]));
    }
    project.run(train);
    assert_eq!(run_file(&project, "run"), file);
}
