//! Bad configs get one error that names file, key and cause.

use neox_config::{Error, Sources};

use crate::{assert_error, flags, resolve};

/// Each line of YAML is refused with its key, its file and the cause.
#[track_caller]
fn assert_refused(cases: &[(&str, &str, &str)]) {
    for (line, key, cause) in cases {
        assert_error(resolve(line, &flags("")), &[&format!("`{key}` in tiny.yml: "), cause]);
    }
}

#[test]
fn an_unknown_key_gets_the_nearest_spelling() {
    assert_refused(&[
        ("weight_dcay: 0", "weight_dcay", "`weight_decay`"),
        ("Seed: null", "Seed", "`seed`"),
        ("fp16: {loss-scale: 1}", "fp16.loss-scale", "`fp16.loss_scale`"),
        ("fp16: {histeresis: 1}", "fp16.histeresis", "`fp16.hysteresis`"),
        ("lora: {rank: 8}", "lora", "`quantization.lora`"),
        ("fp16_enabled: true", "fp16_enabled", "`fp16.enabled`"),
        ("betas: [0.9, 0.9]", "betas", "`optimizer.params.betas`"),
        ("save_intervals: 5", "save_intervals", "`checkpoint_factor`"),
        ("quantization: {stat: 8bit}", "quantization.stat", "`quantization.state`"),
        (
            "deepspeed_extra_args: {gradient_clipping: 2}",
            "deepspeed_extra_args.gradient_clipping",
            "`gradient_clipping`",
        ),
        ("fp16.enabled: true", "fp16.enabled", "nested"),
    ]);
}

#[test]
fn another_trainers_key_names_our_equivalent() {
    assert_refused(&[
        ("learning_rate: 1e-4", "learning_rate", "use `optimizer.params.lr`"),
        ("learning-rat: 1e-4", "learning_rat", "use `optimizer.params.lr`"),
        ("load_best_model_at_end: true", "load_best_model_at_end", "lowest validation loss"),
        ("num_train_epochs: 3", "num_train_epochs", "use `train_epochs`"),
        ("warmup_steps: 3", "warmup_steps", "use `warmup`, which is a fraction"),
        ("eval_steps: 3", "eval_steps", "use `eval_interval`"),
        ("block_size: 128", "block_size", "use `seq_length`"),
        ("quantization: {lora: {r: 8}}", "quantization.lora.r", "use `quantization.lora.rank`"),
        ("quantization: {lora: {dropout: 0}}", "quantization.lora.dropout", "LoRA does not have"),
        ("quantization: {lora: {lora_alpha: 8}}", "quantization.lora.lora_alpha", "lora.alpha`"),
        ("beta: 0.2", "beta", "use `dpo_beta`"),
        ("torch_compile: true", "torch_compile", "remove it"),
        ("bf16: true", "bf16", "use `bf16: {enabled: true}`"),
    ]);
}

#[test]
fn no_far_fetched_key_is_suggested() {
    for key in [
        "label_names",
        "hub_token",
        "eval_delay",
        "fp8",
        "debug",
        "enabled",
        "x",
        "optimizer.params.foo",
        "quantization.lora.bias",
    ] {
        let message = resolve("", &flags(&format!("{key}=1"))).unwrap_err().to_string();
        let expected = format!("--set {key}: unknown key; docs/configuration.md lists the keys");
        assert_eq!(message, expected);
    }
}

#[test]
fn a_flag_that_breaks_a_sound_file_is_blamed_and_names_the_files_key() {
    for (lines, set, key) in [
        ("min_lr: 1e-3", "optimizer.params.lr=1e-4", "min_lr"),
        ("", "hidden_size=66", "num_attention_heads"),
        ("num_kv_heads: 4", "num_attention_heads=2", "num_kv_heads"),
        ("pos_emb: rotary\nrotary_pct: 0.25", "hidden_size=16", "rotary_pct"),
        ("train_batch_size: 8", "train_micro_batch_size_per_gpu=3", "train_batch_size"),
        ("train_batch_size: 8", "gradient_accumulation_steps=3", "train_batch_size"),
        ("global_num_gpus: 2", "model_parallel_size=4", "global_num_gpus"),
    ] {
        resolve(lines, &flags("")).unwrap();
        let message = resolve(lines, &flags(set)).unwrap_err().to_string();
        let flag = set.split('=').next().unwrap();
        let start = format!("--set {flag}: conflicts with `{key}` in tiny.yml: ");
        assert!(message.starts_with(&start), "{message}");
    }
}

#[test]
fn a_retired_or_ignored_key_names_the_one_to_use() {
    assert_refused(&[
        ("gas: 4", "gas", "use `gradient_accumulation_steps`"),
        ("save-iters: [4]", "save_iters", "use `extra_save_iters`"),
        ("lr: 0.5", "lr", "use `optimizer.params.lr`"),
        ("clip_grad: 2", "clip_grad", "use `gradient_clipping`"),
    ]);
}

#[test]
fn what_a_run_cannot_express_is_refused_by_name() {
    assert_refused(&[
        ("use_mup: true\nattention_config: [[[mamba], 2]]", "attention_config", "Mamba"),
        ("attention_config: [[[rwkv], 2]]", "attention_config", "RWKV"),
        ("attention_config: [[[amlp], all]]", "attention_config", "gMLP"),
        ("attention_config: [global, local]", "attention_config", "block-sparse attention"),
        ("sparse_attention: {mode: fixed}", "sparse_attention", "block-sparse attention"),
        ("attention_config: [globl]", "attention_config", "global or flash"),
        ("moe_num_experts: 8", "moe_num_experts", "mixture of experts"),
        ("te_mha: true", "te_mha", "Transformer Engine"),
        ("norm: te_rmsnorm", "norm", "Transformer Engine"),
        ("pos_emb: rpe", "pos_emb", "relative position"),
        ("amp: {enabled: true}", "amp", "not supported"),
        ("amp: true", "amp", "not supported"),
    ]);
}

#[test]
fn values_of_the_wrong_kind_are_quoted() {
    assert_refused(&[
        ("warmup: .nan", "warmup", "found \".nan\""),
        ("weight_decay: .inf", "weight_decay", "found \".inf\""),
        ("seed: '7'", "seed", "found \"7\"; remove the quotes"),
        ("seed: 1.5", "seed", "whole number"),
        ("gpt_j_residual: 1", "gpt_j_residual", "true or false"),
        ("fp16: true", "fp16", "block of keys"),
        ("save: ''", "save", "a path"),
        ("extra_save_iters: [1, -1]", "extra_save_iters", "[1,-1]"),
        ("attention_config: [[flash, 2]]", "attention_config", "a list such as"),
    ]);
}

/// The last assignment of each case is the one to blame.
#[test]
fn values_out_of_range_or_in_conflict_blame_their_key() {
    for set in [
        "num_layers=0",
        "hidden_size=-64",
        "hidden_size=1e23",
        "num_attention_heads=5",
        "num_kv_heads=3",
        "sliding_window_width=0",
        "activation=swish2",
        "norm=rmsnorm rms_norm_epsilon=0",
        "train_iters=5 train_epochs=1",
        "iteration=-1",
        "seq_length=33",
        "train_iters=0",
        "eval_interval=0",
        "log_interval=0",
        "keep_last_n_checkpoints=0",
        "seed=4294967296",
        "hidden_dropout=1",
        "attention_dropout=-0.1",
        "layernorm_epsilon=1e-60",
        "warmup=500",
        "min_lr=0.02",
        "gradient_clipping=-1",
        "optimizer.params.lr=1e300",
        "optimizer.params.eps=0",
        "optimizer.params.betas=[0.9,1]",
        "optimizer.params.betas=[0.9]",
        "optimizer.params.weight_decay=0.1",
        "optimizer.params.betas=[0.9,0.99,0.999]",
        "optimizer.type=sgd optimizer.params.momentum=1",
        "optimizer.type=sgd optimizer.params.dampening=0.1",
        "optimizer.type=sgd optimizer.params.nesterov=true",
        "optimizer.type=sgd optimizer.params.momentum=0 optimizer.params.nesterov=true",
        "quantization.optimizer=lamb",
        "quantization.optimizer=rmsprop optimizer.params.alpha=5",
        "quantization.optimizer=ademamix optimizer.params.alpha=-1",
        "quantization.optimizer=ademamix optimizer.params.betas=[0.9]",
        "quantization.optimizer=ademamix optimizer.params.betas=[0.9,0.9,1]",
        "quantization.optimizer=ademamix optimizer.params.betas=[0.9,0.9,0.9,0.9]",
        "quantization.optimizer=ademamix optimizer.params.t_alpha=0.5",
        "quantization.optimizer=ademamix optimizer.params.betas=[0,0.9] optimizer.params.t_beta3=9",
        "quantization.state=2bit",
        "quantization.block_size=16",
        "quantization.block_size=96",
        "quantization.block_size=2048",
        "quantization.min_size=-1",
        "quantization.weights=kahan",
        "quantization.stable_embedding=1",
        "quantization.monitor=true",
        "quantization.monitor.interval=-1",
        "quantization.monitor.max_underflow=25",
        "quantization.monitor.max_update_error=-1",
        "pos_emb=rotary rotary_pct=0.2",
        "pos_emb=rotary rotary_pct=0",
        "expansion_factor=0.001",
        "intermediate_size=8 expansion_factor=2",
        "precision=fp16 fp16.initial_scale_power=128",
        "precision=fp16 fp16.hysteresis=0",
        "precision=fp16 fp16.loss_scale_window=0",
        "precision=fp16 fp16.min_loss_scale=1e5",
        "precision=fp16 data_types.grad_accum_dtype=bf16",
        "fp16.enabled=true precision=fp32",
        "bf16.enabled=true fp16.enabled=true",
        "zero_optimization.stage=4",
        "train_batch_size=6",
        "train_batch_size=2",
        "gradient_accumulation_steps=1 train_batch_size=8",
        "model_parallel_size=2 global_num_gpus=3",
        "split=0,1,1",
        "split=1,1,1,1",
        "split=1,nan",
        "split=1,inf",
        "checkpoint_factor=1.5",
        "checkpoint_scale=log checkpoint_factor=1",
        "checkpoint_scale=log checkpoint_factor=1.000000000001",
        "override_lr_scheduler=true use_checkpoint_lr_scheduler=true",
        "num_layers=2e9 intermediate_size=1 hidden_size=2e9",
        "hidden_size=16384 num_layers=2e9",
        "expansion_factor=1e30",
        "model_parallel_size=2e9 make_vocab_size_divisible_by=2e9",
        "global_num_gpus=2e9 gradient_accumulation_steps=2e9 train_micro_batch_size_per_gpu=2e9",
        "train_iters=18446744073709551615",
        "eval_iters=18446744073709551615",
    ] {
        let blamed = set.rsplit(' ').next().unwrap().split('=').next().unwrap();
        match resolve("", &flags(set)) {
            Err(Error::Input { place, .. }) => {
                assert_eq!(place, format!("--set {blamed}"), "{set}");
            }
            other => panic!("{set} gave {other:?}"),
        }
    }
}

#[test]
fn a_missing_key_is_named_with_the_files() {
    for key in [
        "num_layers",
        "max_position_embeddings",
        "optimizer",
        "train_iters",
        "train_micro_batch_size_per_gpu",
    ] {
        assert_error(resolve("", &flags(&format!("{key}=null"))), &[key, "tiny.yml"]);
    }
}

#[test]
fn missing_data_names_the_flags_but_comes_last() {
    let bare = Sources::default();
    assert_error(resolve("", &bare), &["tiny.yml", "--data", "--tokenizer"]);
    assert_error(resolve("tokenizer_type: HFTokenizer", &bare), &["--data", "--tokenizer"]);
    assert_error(resolve("data_path: a", &bare), &["no tokenizer in tiny.yml", "--tokenizer"]);
    assert_error(
        resolve("tokenizer_type: CharLevelTokenizer", &bare),
        &["no data in tiny.yml", "--data"],
    );
    assert_error(
        resolve("vocab_file: v.json", &bare),
        &["`vocab_file` in tiny.yml", "`merge_file`"],
    );
    assert_error(resolve("split: x", &bare), &["`split` in tiny.yml"]);
    assert_error(resolve("seed: -1", &bare), &["`seed` in tiny.yml"]);
}
