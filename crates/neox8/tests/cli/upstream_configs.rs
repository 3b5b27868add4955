//! Every config that GPT-NeoX ships trains, or is refused for a stated reason.

use std::collections::BTreeSet;
use std::path::Path;

use neox_config::{Config, Model, Sources};
use serde_json::Value;

use crate::reference_data::reference;
use crate::{Project, assert_names, finish};

/// Each with the overlay that upstream needs for it. Between them they use every overlay.
pub const TRAINED: &[&str] = &[
    "19M.yml local_setup.yml",
    "125M.yml local_setup_comet.yml",
    "125M.yml local_setup_wandb.yml text_generation.yml",
    "125M.yml eleutherai_cluster.yml cpu_mock_config.yml",
    "760M.yml local_setup.yml",
    "1-3B.yml local_setup.yml",
    "6-7B.yml local_setup.yml",
    "13B.yml local_setup.yml",
    "20B.yml",
    "175B.yml local_setup.yml",
    "bf16_125M.yml prof.yml",
    "bnb_125M.yml local_setup.yml",
    "slurm_125M.yml slurm_local.yml",
    "slurm_125M.yml slurm_local.json",
    "pythia/14M.yml",
    "pythia/70M.yml docker/pythia-paths.yml",
    "pythia/160M.yml docker/pythia-paths.yml",
    "pythia/410M.yml docker/pythia-paths.yml",
    "pythia/1-4B.yml docker/pythia-paths.yml",
    "pythia/2-8B.yml docker/pythia-paths.yml",
    "pythia/12B.yml docker/pythia-paths.yml",
    "finetuning_configs/6-9B.yml",
    "llama/7B.yml llama/train_config.yml local_setup.yml",
    "llama/30B.yml llama/train_config.yml local_setup.yml",
    "llama/65B.yml llama/train_config.yml local_setup.yml",
    "llama2/7B.yml llama/train_config.yml local_setup.yml",
    "llama2/13B.yml llama/train_config.yml local_setup.yml",
    "llama2/70B.yml llama/train_config.yml local_setup.yml",
    "llama2/codellama_34B.yml llama/train_config.yml local_setup.yml",
    // Upstream refuses this one for `attention_type`, which only restates `num_kv_heads`.
    "llemma/34B.yml",
    // Upstream cannot run this one: the halves of its gated MLP do not fit.
    "mistral/7B.yml llama/train_config.yml local_setup.yml",
];

/// Each with words of its error. Upstream refuses the last as well.
const REFUSED: &[(&str, &str)] = &[
    ("125M.yml sparse.yml", "block-sparse attention"),
    ("125M-dmoe.yml", "mixture of experts"),
    ("1-3B-transformer-engine.yml", "Transformer Engine"),
    ("gmlp_small.yml", "gMLP"),
    ("mamba/mamba-130M.yml", "Mamba"),
    ("mamba/mamba-370M.yml", "Mamba"),
    ("mamba/mamba-790M.yml", "Mamba"),
    ("mamba/mamba-1.4B.yml", "Mamba"),
    ("mamba/mamba-2.8B.yml", "Mamba"),
    ("rwkv/170M.yml", "RWKV"),
    ("llemma/7B.yml", "use `min_lr`"),
];

const DATA: &str = "--data corpus.jsonl --tokenizer bytes";

/// Every file under `root`, by its path from there.
fn names_under(root: &Path) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for entry in root.read_dir().unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if entry.path().is_dir() {
            names.extend(names_under(&entry.path()).iter().map(|inner| format!("{name}/{inner}")));
        } else {
            names.insert(name);
        }
    }
    names
}

fn train(project: &Project, files: &str, flags: &str, code: i32) -> String {
    let mut command = project.command(&format!("train {files} {DATA} {flags}"));
    finish(command.arg("--conf-dir").arg(reference("neox-configs")), code).stderr
}

/// The files as they are, at full size.
fn unedited(files: &str) -> Config {
    let sources = Sources {
        files: files.split(' ').map(Into::into).collect(),
        conf_dir: Some(reference("neox-configs")),
        data: vec!["corpus.jsonl".into()],
        tokenizer: Some("bytes".to_owned()),
        ..Sources::default()
    };
    Config::load(&sources).unwrap()
}

/// Sizes only, and those of keys that the config lacks stay unset.
fn shrink(config: &Config) -> String {
    let always = "num_layers=2 hidden_size=64 num_attention_heads=4 seq_length=16 train_iters=1 \
                  train_micro_batch_size_per_gpu=2 eval_iters=0 extra_save_iters=[0] \
                  keep_last_n_checkpoints=2 lr_decay_iters=1";
    let if_set = [
        ("num_kv_heads", 2),
        ("sliding_window_width", 4),
        ("intermediate_size", 240),
        ("mlp_multiple_of", 32),
        ("gradient_accumulation_steps", 2),
    ];
    // The gradients of so small a batch overflow at 2^16, and the one step would be skipped.
    let scale = config.is_on("fp16.enabled").then(|| "fp16.initial_scale_power=8".to_owned());
    let if_set = if_set.into_iter().filter(|(key, _)| config.is_set(key));
    let settings = always.split(' ').map(str::to_owned).chain(scale);
    let settings = settings.chain(if_set.map(|(key, value)| format!("{key}={value}")));
    settings.map(|setting| format!(" --set {setting}")).collect()
}

/// What sets a model apart, whatever its size.
fn character(model: &Model) -> impl PartialEq + std::fmt::Debug + use<> {
    let rotary = match model.positions {
        neox_config::Positions::Rotary { dims, base } => {
            Some((dims as f64 / (model.hidden / model.heads) as f64, base))
        }
        _ => None,
    };
    let attention = (model.kv_heads < model.heads, model.window.is_some(), model.attention_bias);
    let mlp = (model.activation, model.gated, model.mlp_bias);
    (
        rotary,
        attention,
        mlp,
        model.norm,
        model.norm_epsilon,
        model.parallel_residual,
        model.tied_head,
    )
}

#[test]
#[ignore = "needs NEOX8_SHARED_DATA"]
fn every_dense_config_is_accepted_and_trains_a_step() {
    for files in TRAINED {
        let (project, config) = (Project::new(), unedited(files));
        let full = config.run().unwrap_or_else(|error| panic!("{files}: {error}")).model;
        let (mut run, small) = ("run", shrink(&config));
        train(
            &project,
            files,
            &format!("--out run {small} --set finetune=false --set load=null"),
            0,
        );
        if config.is_on("finetune") {
            let notes = train(&project, files, &format!("--out tuned {small} --set load=run"), 0);
            assert_names(&notes, &["fine-tuning run"]);
            run = "tuned";
        }

        let norms = project.column(run, "grad_norm");
        assert!(norms.len() == 1 && norms[0] > 0.0, "{files}: {norms:?}");
        let file = |step, name| project.read(&format!("{run}/global_step{step}/{name}"));
        assert!(file(0, "model.safetensors") != file(1, "model.safetensors"), "{files}");
        let mut manifest: Value = serde_json::from_slice(&file(1, "manifest.json")).unwrap();
        let trained: Model = serde_json::from_value(manifest["model"].take()).unwrap();
        assert_eq!(character(&trained), character(&full), "{files}");
    }
    let llama = unedited("llama/7B.yml llama/train_config.yml").run().unwrap();
    assert_eq!(llama.model.intermediate, 11_008);
}

#[test]
#[ignore = "needs NEOX8_SHARED_DATA"]
fn every_other_file_is_refused_by_name() {
    let project = Project::new();
    for (files, words) in REFUSED {
        assert_names(&train(&project, files, "", 2), &[words, files.rsplit(' ').next().unwrap()]);
    }
    let listed = TRAINED.iter().chain(REFUSED.iter().map(|(files, _)| files));
    let listed: BTreeSet<_> =
        listed.flat_map(|files| files.split(' ')).map(str::to_owned).collect();
    assert_eq!(listed, names_under(&reference("neox-configs")));
}

#[test]
#[ignore = "needs NEOX8_SHARED_DATA"]
fn pythias_own_config_fine_tunes_its_model() {
    let project = Project::new();
    let flags = "--set seq_length=16 --set train_iters=1 --set train_micro_batch_size_per_gpu=1 \
                 --set fp16.initial_scale_power=4 --set eval_iters=0 --from EleutherAI/pythia-14m --data corpus.jsonl";
    let run = |file: &str, code| {
        finish(project.command(&format!("train {flags}")).arg(reference(file)), code).stderr
    };
    assert_names(
        &run("neox-configs/pythia/14M.yml", 0),
        &["keeping exact GELU", "using the tokenizer of EleutherAI/pythia-14m"],
    );
    assert_names(
        &run("neox-configs/pythia/70M.yml", 2),
        &["`hidden_size` 512", "pythia-14m has 128"],
    );
}
