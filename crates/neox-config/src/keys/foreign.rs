//! The names that other trainers give to our settings. docs/transformers.md has the same tables.

use serde_json::Value;

use crate::Config;

/// Some names, and what to do in their place.
type Row = (&'static [&'static str], &'static str);

/// transformers' `TrainingArguments`.
#[rustfmt::skip]
const ARGUMENTS: &[Row] = &[
    (&["learning_rate"], "use `optimizer.params.lr`"),
    (&["lr_scheduler_type"], "use `lr_decay_style`"),
    (&["lr_scheduler_kwargs"], "use `min_lr` for the floor of the rate"),
    (&["warmup_steps"],
        "use `warmup`, which is a fraction of the run: 100 steps of 2,000 are 0.05"),
    (&["optim"], "use `quantization.optimizer`, and `quantization.state` for 8-bit state"),
    (&["optim_args"], "use `optimizer.params`"),
    (&["adam_beta1", "adam_beta2"], "use `optimizer.params.betas`, a list of both"),
    (&["adam_epsilon"], "use `optimizer.params.eps`"),
    (&["max_grad_norm"], "use `gradient_clipping`"),
    (&["gradient_checkpointing"], "use `checkpoint_activations`"),
    (&["per_device_train_batch_size", "per_device_eval_batch_size"],
        "use `train_batch_size` for the samples of a whole step, or `train_micro_batch_size_per_gpu` for those of one pass"),
    (&["auto_find_batch_size"], "set `train_micro_batch_size_per_gpu` to auto, as the recipes do"),
    (&["num_train_epochs"], "use `train_epochs`, a whole number"),
    (&["max_steps"], "use `train_iters`"),
    (&["eval_steps", "eval_strategy"],
        "use `eval_interval`, a number of steps, or `evals_per_run` in place of a fraction"),
    (&["do_eval"], "set `eval_iters` to 0 for no evaluation"),
    (&["logging_steps", "logging_strategy"],
        "use `log_interval`, a number of steps, or `logs_per_run` in place of a fraction"),
    (&["report_to"],
        "use `tensorboard_dir`, or pass --out; Weights & Biases can import those files"),
    (&["output_dir", "run_name"], "use `save`, or pass --out"),
    (&["save_steps", "save_strategy"], "use `checkpoint_factor`, a number of steps"),
    (&["save_total_limit"], "use `keep_last_n_checkpoints`"),
    (&["save_only_model", "push_to_hub"],
        "`neox8 export` writes the model alone, as a folder that you can upload"),
    (&["resume_from_checkpoint"], "the same command resumes a run; use `load` for another folder"),
    (&["load_best_model_at_end", "metric_for_best_model", "greater_is_better"],
        "a fine-tune's folder always stands for the checkpoint with the lowest validation loss"),
    (&["data_seed"], "use `seed`"),
    (&["full_determinism"], "every run is repeatable from its `seed`"),
    (&["use_cpu"], "pass --device"),
    (&["ddp_backend"], "use `distributed_backend`"),
    (&["ddp_timeout"], "pass --rank-timeout"),
    (&["fsdp", "fsdp_config"], "use `zero_optimization.stage`"),
    (&["torch_compile", "use_liger_kernel", "tf32", "dataloader_num_workers",
        "dataloader_pin_memory", "remove_unused_columns"],
        "remove it, since it only tunes PyTorch"),
    (&["label_smoothing_factor", "neftune_noise_alpha"], "neox8 does not have this"),
];

/// What trl's `SFTConfig` and `DPOConfig` add to those.
#[rustfmt::skip]
const TRL: &[Row] = &[
    (&["max_length"], "use `seq_length`, and `allow_chopped` to cut longer examples"),
    (&["packing", "packing_strategy", "padding_free"], "use `pack_impl`"),
    (&["dataset_text_field"], "use `data_fields`, or pass --fields"),
    (&["chat_template_path"], "pass --chat-template"),
    (&["completion_only_loss", "assistant_only_loss"],
        "remove it, since only completions and the assistant's turns ever count"),
    (&["beta"], "use `dpo_beta`"),
    (&["loss_type", "label_smoothing"],
        "there are only cross-entropy and DPO's sigmoid loss; the data or `train_impl` chooses"),
    (&["precompute_ref_log_probs", "disable_dropout"], "remove it, since DPO always does this"),
];

/// peft's `LoraConfig`.
#[rustfmt::skip]
const PEFT: &[Row] = &[
    (&["r"], "use `quantization.lora.rank`"),
    (&["lora_alpha"], "use `quantization.lora.alpha`"),
    (&["target_modules"], "use `quantization.lora.targets`"),
    (&["task_type"], "remove it, since every model is a causal language model"),
    (&["lora_dropout", "use_dora", "modules_to_save"], "neox8's LoRA does not have this"),
    (&["use_rslora"],
        "for the same scale, multiply `quantization.lora.alpha` by the square root of the rank"),
];

/// From older releases of those, from the configs of models, and from other trainers.
#[rustfmt::skip]
const OTHERS: &[Row] = &[
    (&["max_lr", "peak_lr"], "use `optimizer.params.lr`"),
    (&["min_learning_rate"], "use `min_lr`"),
    (&["lr_scheduler"], "use `lr_decay_style`"),
    (&["warmup_ratio"], "use `warmup`"),
    (&["beta1", "beta2"], "use `optimizer.params.betas`, a list of both"),
    (&["adam_eps", "epsilon"], "use `optimizer.params.eps`"),
    (&["grad_clip", "clip_grad_norm"], "use `gradient_clipping`"),
    (&["torch_dtype", "dtype", "mixed_precision"], "use `precision`"),
    (&["micro_batch_size"], "use `train_micro_batch_size_per_gpu`"),
    (&["global_batch_size"], "use `train_batch_size`"),
    (&["num_epochs", "epochs"], "use `train_epochs`"),
    (&["max_iters", "train_steps", "steps"], "use `train_iters`"),
    (&["evaluation_strategy"], "use `eval_interval`"),
    (&["logging_dir"], "use `log_dir` or `tensorboard_dir`"),
    (&["no_cuda", "device"], "pass --device"),
    (&["out_dir", "output", "out"], "use `save`, or pass --out"),
    (&["max_seq_length", "sequence_len", "block_size", "context_length"], "use `seq_length`"),
    (&["sample_packing", "group_by_length"], "use `pack_impl`"),
    (&["formatting_func"], "pass --prompt-template"),
    (&["reference_free"], "use `dpo_reference_free`"),
    (&["train_file", "dataset", "datasets", "data"], "use `data_path`, or pass --data"),
    (&["validation_file", "eval_dataset", "valid_data"],
        "use `valid_data_paths`, or pass --valid-data"),
    (&["val_set_size", "test_size", "validation_split_percentage"], "use `split`"),
    (&["patience", "early_stopping"], "use `early_stopping_patience`"),
    (&["tokenizer_name", "tokenizer"], "pass --tokenizer"),
    (&["model_name_or_path", "model_name", "base_model", "model"], "pass --from"),
    (&["lora", "peft_config"], "use `quantization.lora`, or pass --recipe lora"),
    (&["lora_r", "lora_rank", "use_peft"], "use `quantization.lora.rank`"),
    (&["lora_target_modules"], "use `quantization.lora.targets`"),
    (&["load_in_8bit"], "use `quantization.lora.base`"),
    (&["load_in_4bit"], "use `quantization.lora.base`, or pass --recipe qlora"),
    (&["num_hidden_layers", "n_layer", "layers"], "use `num_layers`"),
    (&["n_embd", "d_model"], "use `hidden_size`"),
    (&["num_heads", "n_head"], "use `num_attention_heads`"),
    (&["num_key_value_heads"], "use `num_kv_heads`"),
    (&["hidden_act"], "use `activation`"),
    (&["dropout"], "use `hidden_dropout` and `attention_dropout`"),
    (&["layer_norm_eps"], "use `layernorm_epsilon`"),
    (&["rms_norm_eps"], "use `rms_norm_epsilon`"),
    (&["rope_theta"], "use `rotary_emb_base`"),
    (&["partial_rotary_factor"], "use `rotary_pct`"),
    (&["use_parallel_residual"], "use `gpt_j_residual`"),
    (&["tie_word_embeddings"], "use `no_weight_tying`, which says the opposite"),
    (&["initializer_range"], "use `init_method_std`"),
    (&["vocab_size"], "the tokenizer decides it, with `make_vocab_size_divisible_by`"),
    (&["max_new_tokens"], "use `maximum_tokens`"),
    (&["num_return_sequences"], "use `num_samples`"),
];

/// `TrainingArguments` that are keys of GPT-NeoX too, and so are never unknown.
#[rustfmt::skip]
const NAMESAKES: &[Row] = &[
    (&["seed", "gradient_accumulation_steps"], "it means the same"),
    (&["weight_decay"], "it means the same, but its default without a recipe is 0.1"),
    (&["fp16", "bf16"], "here it is a block of keys; use `precision`"),
    (&["activation_checkpointing"], "use `checkpoint_activations`"),
    (&["deepspeed"], "no file of DeepSpeed's is read; use `zero_optimization.stage`"),
    (&["do_train", "local_rank"], "it has no effect"),
];

/// Each name that is no key of ours, with its advice.
pub(super) fn names() -> impl Iterator<Item = (&'static str, &'static str)> {
    let rows = [ARGUMENTS, TRL, PEFT, OTHERS].into_iter().flatten();
    rows.flat_map(|&(names, advice)| names.iter().map(move |&name| (name, advice)))
}

/// Notes on keys that do nothing here, whose values show that they were meant for transformers.
pub(crate) fn namesakes(config: &Config) -> impl Iterator<Item = String> {
    let is_theirs = |key| {
        matches!(
            (key, config.get(key)),
            ("activation_checkpointing", Some(Value::Bool(true)))
                | ("deepspeed", Some(Value::String(_)))
        )
    };
    NAMESAKES.iter().filter(move |(names, _)| is_theirs(names[0])).map(|(names, advice)| {
        format!("{} does not do what it does in transformers: {advice}", config.origin(names[0]))
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::super::{KEYS, Status};
    use super::*;

    const TABLES: [&[Row]; 5] = [ARGUMENTS, NAMESAKES, TRL, PEFT, OTHERS];

    fn fixture(name: &str) -> String {
        let path = format!("{}/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"));
        std::fs::read_to_string(path).unwrap()
    }

    #[test]
    fn the_manual_has_exactly_these_tables() {
        let manual = fixture("transformers.md");
        let sections = manual.split("\n## ").map(|section| {
            let rows = section.lines().filter(|line| line.starts_with("| `"));
            rows.map(str::to_lowercase).collect::<Vec<_>>()
        });
        let documented: Vec<_> = sections.filter(|rows| !rows.is_empty()).collect();
        assert_eq!(documented.len(), TABLES.len());
        for (documented, table) in documented.iter().zip(TABLES) {
            let line = |(names, advice): &Row| format!("| `{}` | {advice}. |", names.join("`, `"));
            let lines: Vec<_> = table.iter().map(|row| line(row).to_lowercase()).collect();
            assert_eq!(*documented, lines);
        }
    }

    #[test]
    fn each_name_is_in_its_own_librarys_table_and_every_namesake_is_known() {
        let fields = fixture("trainer_fields.txt");
        let table_of = |name: &str| {
            let is_ours = KEYS.iter().any(|&(key, _)| key == name);
            match fields.lines().find_map(|line| line.strip_suffix(name)?.strip_suffix('.')) {
                Some("TrainingArguments") if is_ours => NAMESAKES,
                _ if is_ours => panic!("`{name}` is a key"),
                Some("TrainingArguments") => ARGUMENTS,
                Some("LoraConfig") => PEFT,
                Some(_) => TRL,
                None => OTHERS,
            }
        };
        let mut listed = BTreeSet::new();
        for table in TABLES {
            for &name in table.iter().flat_map(|row| row.0) {
                assert!(table_of(name) == table && listed.insert(name), "{name}");
            }
        }
        for (_, name) in fields.lines().filter_map(|line| line.split_once('.')) {
            assert!(listed.contains(name) || KEYS.iter().all(|&(key, _)| key != name), "{name}");
        }
    }

    #[test]
    fn advice_names_keys_that_work() {
        for (_, advice) in TABLES.into_iter().flatten() {
            let quoted = advice.split('`').skip(1).step_by(2);
            for key in quoted.filter(|text| !text.starts_with("neox8 ")) {
                let works = |status| KEYS.contains(&(key, status));
                assert!(works(Status::Honoured) || works(Status::Block), "{key}");
            }
        }
    }
}
