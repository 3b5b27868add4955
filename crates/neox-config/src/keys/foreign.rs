//! The names that other trainers give to our settings, for the message about an unknown key.

/// Each row is some names, and what to do in their place. Most are transformers'
/// `TrainingArguments` and model configs, peft's `LoraConfig` and TRL's `SFTConfig`.
#[rustfmt::skip]
pub(super) const NAMES: &[(&[&str], &str)] = &[
    // Optimizer and schedule
    (&["learning_rate", "max_lr", "peak_lr"], "use `optimizer.params.lr`"),
    (&["min_learning_rate", "lr_scheduler_kwargs"], "use `min_lr` for the floor of the rate"),
    (&["lr_scheduler_type", "lr_scheduler"], "use `lr_decay_style`"),
    (&["warmup_ratio", "warmup_steps"], "use `warmup`, which is a fraction of the run"),
    (&["optim"], "use `quantization.optimizer`, and `quantization.state` for 8-bit state"),
    (&["optim_args"], "use `optimizer.params`"),
    (&["adam_beta1", "adam_beta2", "beta1", "beta2"], "use `optimizer.params.betas`"),
    (&["adam_epsilon", "adam_eps", "epsilon"], "use `optimizer.params.eps`"),
    (&["max_grad_norm", "grad_clip", "clip_grad_norm"], "use `gradient_clipping`"),
    (&["torch_dtype", "dtype", "mixed_precision"], "use `precision`"),
    (&["gradient_checkpointing"], "use `checkpoint_activations`"),

    // Batches and steps
    (&["per_device_train_batch_size", "per_device_eval_batch_size", "micro_batch_size"],
        "use `train_micro_batch_size_per_gpu`"),
    (&["global_batch_size"], "use `train_batch_size`"),
    (&["auto_find_batch_size"], "`neox8 plan` lists the batch sizes that fit"),
    (&["num_train_epochs", "num_epochs", "epochs"], "use `train_epochs`"),
    (&["max_steps", "max_iters", "train_steps", "steps"], "use `train_iters`"),
    (&["eval_steps", "eval_strategy", "evaluation_strategy"], "use `eval_interval`"),
    (&["do_eval"], "set `eval_iters` to 0 for no evaluation"),
    (&["logging_steps", "logging_strategy"], "use `log_interval`"),
    (&["logging_dir", "report_to"], "use `log_dir` or `tensorboard_dir`"),
    (&["data_seed"], "use `seed`"),
    (&["full_determinism"], "every run is repeatable from its `seed`"),
    (&["use_cpu", "no_cuda", "device"], "pass --device"),
    (&["ddp_backend"], "use `distributed_backend`"),
    (&["ddp_timeout"], "pass --rank-timeout"),
    (&["fsdp", "fsdp_config"], "use `zero_optimization.stage`"),

    // Checkpoints
    (&["output_dir", "out_dir", "output", "out"], "use `save`, or pass --out"),
    (&["save_steps", "save_strategy"], "use `checkpoint_factor`"),
    (&["save_total_limit"], "use `keep_last_n_checkpoints`"),
    (&["save_only_model"], "`neox8 export` writes the model alone"),
    (&["resume_from_checkpoint"], "the same command resumes a run; use `load` for another folder"),
    (&["load_best_model_at_end", "metric_for_best_model", "greater_is_better"],
        "the checkpoint with the lowest validation loss is always kept, and --step best takes it"),

    // Data
    (&["max_seq_length", "max_length", "sequence_len", "block_size", "context_length"],
        "use `seq_length`"),
    (&["packing", "sample_packing"], "use `pack_impl`"),
    (&["dataset_text_field"], "use `data_fields`, or pass --fields"),
    (&["train_file", "dataset", "datasets", "data"], "use `data_path`, or pass --data"),
    (&["validation_file"], "use `valid_data_paths`"),
    (&["tokenizer_name", "tokenizer"], "pass --tokenizer"),

    // Model
    (&["model_name_or_path", "model_name", "base_model", "model"], "pass --from"),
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
    (&["lora_r", "lora_rank", "r", "use_peft"], "use `quantization.lora.rank`"),
    (&["lora", "peft_config"], "use `quantization.lora`"),
    (&["lora_alpha"], "use `quantization.lora.alpha`"),
    (&["target_modules", "lora_target_modules"], "use `quantization.lora.targets`"),

    // Generation
    (&["max_new_tokens"], "use `maximum_tokens`"),
    (&["num_return_sequences"], "use `num_samples`"),
];
