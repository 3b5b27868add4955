//! ZeRO 3, offload, pipelines and tensor parallelism, alone and together.

use neox_data::Tokenizer;
use serde_json::json;

use super::{FP16_BOUNDS, FP32, TRAIN};
use crate::models::random_weight;
use crate::tensorboard::curves;
use crate::{Project, assert_names};

pub const ZERO_3: &str = "zero_optimization.stage=3";
pub const ON_HOST: &str =
    "zero_optimization.offload_optimizer.device=cpu zero_optimization.offload_param.device=cpu";
pub const IN_FILES: &str = "zero_optimization.offload_optimizer.device=nvme \
    zero_optimization.offload_optimizer.nvme_path=nvme zero_optimization.offload_param.device=nvme \
    zero_optimization.offload_param.nvme_path=nvme";
/// On the relative gaps in loss and in gradient norm.
pub const BOUNDS: [f64; 2] = [1e-5; 2];

/// Pipeline stages, tensor-parallel ranks, replicas, and other settings.
pub type Layout<'a> = ([usize; 3], &'a str);

const LAYOUTS: [Layout; 9] = [
    ([1, 1, 4], ZERO_3),
    ([1, 1, 1], ON_HOST),
    ([4, 1, 1], "pipe_partition_method=type:transformer|mlp"),
    ([1, 1, 2], IN_FILES),
    ([2, 2, 2], "zero_optimization.stage=1"),
    ([1, 1, 2], "zero_optimization.stage=2 zero_optimization.cpu_offload=true"),
    ([3, 1, 1], "pipe_partition_method=parameters"),
    ([2, 2, 2], ZERO_3),
    ([1, 2, 1], ""),
];

pub fn set(settings: &str) -> String {
    settings.split_whitespace().map(|it| format!(" --set {it}")).collect()
}

/// Its ranks and its flags. The step is that of four replicas on any of them.
pub fn flags(([pipeline, shards, replicas], settings): Layout) -> (usize, String) {
    let gpus = 4 * pipeline * shards;
    let sizes = format!(
        "pipe_parallel_size={pipeline} model_parallel_size={shards} global_num_gpus={gpus}"
    );
    (pipeline * shards * replicas, set(&format!("{sizes} {settings}")))
}

impl Project {
    /// With prompts of many lengths, and the command that trains on them with both kinds of dropout.
    pub fn with_examples() -> (Self, String) {
        let project = Self::new();
        let pair = |n: usize| {
            format!(
                "{{\"prompt\": \"{}{n}?\", \"completion\": \"{}\"}}\n",
                "so ".repeat(n % 9),
                n * n
            )
        };
        project.write("pairs.jsonl", (0..200).map(pair).collect::<String>());
        let settings = "num_layers=4 attention_dropout=0.1 max_position_embeddings=40 seq_length=40 train_iters=6 \
            train_micro_batch_size_per_gpu=1 make_vocab_size_divisible_by=256 optimizer.params.lr=1e-3";
        (project, format!("{TRAIN} --data pairs.jsonl {}", set(settings)))
    }

    #[track_caller]
    pub(super) fn run_as(&self, layout: Layout, line: &str) {
        let ((ranks, flags), [pipeline, shards, _]) = (flags(layout), layout.0);
        let stderr = self.run_on(ranks, &format!("{line} {flags}")).stderr;
        let stages =
            if pipeline > 1 { format!(" x {pipeline} pipeline stages") } else { String::new() };
        if ranks > 1 {
            assert_names(&stderr, &[&format!("x {shards} tensor-parallel{stages}, over")]);
        }
    }
}

const ALONE: Layout = ([1, 1, 1], "");

#[test]
fn every_layout_follows_one_process_with_masked_examples_and_dropout() {
    let (project, train) = Project::with_examples();
    project.run_as(ALONE, &format!("{train} {FP32} --out one"));
    for (index, layout) in LAYOUTS.into_iter().enumerate() {
        project.run_as(layout, &format!("{train} {FP32} --out run{index}"));
        let gaps = project.assert_follows(&format!("run{index}"), "one", BOUNDS);
        println!("{:?}: loss {:.1e}, gradient norm {:.1e}", layout.0, gaps[0], gaps[1]);
    }
    assert_eq!(project.path("nvme").read_dir().unwrap().count(), 0);
}

/// No layout leaves a mark on a checkpoint, so each need only read one and write one.
#[test]
fn a_run_goes_on_through_every_layout_in_turn() {
    let (project, train) = Project::with_examples();
    for (precision, bounds) in [(FP32, BOUNDS), ("", FP16_BOUNDS)] {
        let train = format!("{train} {precision} --set train_iters={}", LAYOUTS.len() + 1);
        let [whole, run] = ["whole", "run"].map(|name| format!("{name}{}", precision.len()));
        project.run_as(ALONE, &format!("{train} --out {whole}"));
        for layout in LAYOUTS.into_iter().chain([ALONE]) {
            project.run_as(layout, &format!("{train} --out {run} --set exit_interval=1"));
        }
        project.assert_follows(&run, &whole, bounds);
        project.run(&format!("export {run} --to {run}-hf"));
    }
}

#[test]
fn each_parameters_figures_are_those_of_one_process() {
    let (project, train) = Project::with_examples();
    let logs = "log_grad_norm=true log_param_norm=true log_grad_pct_zeros=true train_iters=1";
    let figures = |layout, run: &str| {
        project.run_as(layout, &format!("{train} {FP32} {} --out {run}", set(logs)));
        let mut curves = curves(&project, run);
        // A gradient that is zero but for rounding, as a key's bias has, may be exactly so in one layout.
        curves.retain(|tag, _| {
            tag.contains("_norms/") || tag.starts_with("pct_") && tag.ends_with("weight")
        });
        curves
    };
    let expected = figures(ALONE, "one");
    assert!(expected.len() > 100);
    for (layout, run) in [(([2, 2, 2], ZERO_3), "sharded"), (([2, 1, 2], IN_FILES), "offloaded")] {
        let found = figures(layout, run);
        assert!(found.keys().eq(expected.keys()), "{run}: {:?}", found.keys());
        for (tag, points) in found {
            let (found, expected) = (points[0].1, expected[&tag][0].1);
            assert!(
                (found - expected).abs() <= 1e-5 * expected,
                "{run}, {tag}: {found}, {expected}"
            );
        }
    }
}

#[test]
fn a_run_keeps_its_vocabulary_under_another_model_parallel_size() {
    let (project, train) = (
        Project::new(),
        format!("{TRAIN} --set make_vocab_size_divisible_by=175 --set optimizer.params.lr=1e-3"),
    );
    project.run_as(ALONE, &format!("{train} --out whole"));
    project.run_as(ALONE, &format!("{train} --out run --set exit_interval=6"));
    project.run_as(([1, 2, 1], ""), &format!("{train} --out run"));
    assert_eq!(project.json("run/global_step12/manifest.json")["vocab"], 525);
    project.assert_follows("run", "whole", FP16_BOUNDS);
}

#[test]
fn frozen_and_trained_codes_are_saved_as_one_process_has_them() {
    let (project, train) = Project::with_examples();
    let train = format!("{train} --set train_iters=2 --set checkpoint_factor=1");
    project.run_as(ALONE, &format!("{train} --out base"));
    let lora = "--from base --set quantization.lora.rank=8";
    let spread = [([1, 1, 2], ZERO_3), ([2, 1, 1], IN_FILES), ([2, 2, 2], ZERO_3)];
    for (name, settings, layouts) in [
        ("int8", lora.to_owned(), &spread[..]),
        ("nf4", format!("{lora} --set quantization.lora.base=nf4"), &spread[..2]),
        ("lean", "--recipe lean --set quantization.update=after_backward".to_owned(), &spread[..2]),
    ] {
        project.run_as(ALONE, &format!("{train} {settings} --out {name}"));
        for (index, &layout) in layouts.iter().enumerate() {
            let run = format!("{name}{index}");
            for _ in 0..2 {
                project.run_as(
                    layout,
                    &format!("{train} {settings} --out {run} --set exit_interval=1"),
                );
            }
            project.assert_follows(&run, name, FP16_BOUNDS);
            let frozen =
                |run: &str| project.read(&format!("{run}/global_step2/frozen.safetensors"));
            assert!(name == "lean" || frozen(&run) == frozen(name), "{run}");
        }
    }
}

#[test]
fn every_family_is_split_in_full_and_under_lora() {
    let project = Project::new();
    project.write("finetune.yml", include_str!("../../../configs/finetune.yml"));
    let families = [
        ("gpt_neox", 4),
        ("gpt2", 4),
        ("llama", 2),
        ("mistral", 2),
        ("qwen2", 2),
        ("qwen3", 2),
        ("phi3", 4),
        ("gemma", 1),
        ("gemma2", 2),
        ("gemma3_text", 1),
    ];
    for (family, keys) in families {
        let mut config = json!({
            "model_type": family, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2,
            "num_attention_heads": 4, "num_key_value_heads": keys, "head_dim": 8, "max_position_embeddings": 32,
        });
        if family == "gpt2" {
            config = json!({"model_type": family, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32});
        }
        // As in GPT-2, no number of ranks divides these rows.
        let rows = if family == "gpt2" { 513 } else { 512 };
        let value = |name: &str, at| 0.3 * random_weight(name, at);
        project.write_model_of(&config, family, (&Tokenizer::bytes(), rows), value);
        let settings = "train_iters=3 seq_length=16 eval_iters=1 precision=fp32 quantization.state=32bit \
            optimizer.params.lr=1e-3 train_batch_size=4 train_micro_batch_size_per_gpu=1";
        let train = format!(
            "train finetune.yml --device cpu --data corpus.jsonl --from {family} {}",
            set(settings)
        );
        for (name, lora) in
            [("full", ""), ("lora", "quantization.lora.rank=4 quantization.lora.base=float")]
        {
            let [one, two] = [1, 2].map(|ranks| format!("{family}-{name}{ranks}"));
            project.run_as(ALONE, &format!("{train} {} --out {one}", set(lora)));
            project.run_as(([1, 2, 1], lora), &format!("{train} --out {two}"));
            project.assert_follows(&two, &one, BOUNDS);
        }
    }
}

#[test]
fn a_folder_that_cannot_take_offloaded_tensors_is_refused() {
    let project = Project::new();
    project.write("nvme", "a file");
    let error = project.error(&format!("{TRAIN} {}", set(IN_FILES)), 2);
    assert_names(&error, &["zero_optimization.offload_param.nvme_path", "nvme: "]);
}
