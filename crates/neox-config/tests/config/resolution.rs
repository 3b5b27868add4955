//! Defaults and derived values.

use lowbit_spec::rules::AdamWConfig;
use neox_config::{
    Activation, Batch, Checkpoints, Data, DataSets, Decay, Init, LossScalerConfig, Model,
    Optimizer, Packing, Positions, Precision, Run, Schedule, ScheduleChange, Start, StateFormat,
    Steps, Tokenizer, Update, WeightFormat,
};

use crate::{flags, idle_keys, load, resolve, run_with};

#[test]
fn defaults_are_upstreams() {
    let parallel = run_with("").parallel;
    assert_eq!((parallel.ranks(), parallel.most_shards, parallel.zero_stage), (1, 1, 0));
    let expected = Run {
        parallel,
        offload: Default::default(),
        int8: None,
        frozen: None,
        dpo: None,
        model: Model {
            layers: 2,
            hidden: 64,
            heads: 4,
            kv_heads: 4,
            window: None,
            qk_norm: false,
            attention_bias: true,
            mlp_bias: true,
            shared_norm: false,
            gated: false,
            norm: neox_config::Norm::Layer { bias: true },
            intermediate: 256,
            max_positions: 32,
            vocab_multiple: 128,
            positions: Positions::Learned,
            stable_tokens: false,
            stable_positions: false,
            parallel_residual: false,
            tied_head: true,
            activation: Activation::Gelu,
            norm_epsilon: 1e-5,
            hidden_dropout: 0.0,
            attention_dropout: 0.0,
            init: Init::Normal { std: 0.02 },
            output_init: Init::Normal { std: 0.01 },
            ..Model::default()
        },
        precision: Precision::Fp32,
        optimizer: Optimizer {
            second_moment: neox_config::SecondMoment::Full,
            rule: AdamWConfig::new().with_weight_decay(0.1).into(),
            clip_norm: Some(1.0),
            state: StateFormat::Float32,
            block_size: 256,
            min_quantized_size: 4096,
            weights: WeightFormat::Master,
            groups: vec![],
            fp32_gradients: true,
            update: Update::AfterBackward,
        },
        schedule: Schedule {
            lr: 0.01,
            min_lr: 0.0,
            warmup_steps: 1.0,
            decay_steps: 100,
            decay: Decay::Linear,
        },
        batch: Batch { micro: 4, accumulation: 1, seq_length: 32 },
        data: Data {
            sets: DataSets::Split { paths: vec!["corpus.txt".into()], shares: [969.0, 30.0, 1.0] },
            fields: None,
            prompt_template: None,
            chat_template: None,
            valid_paths: Vec::new(),
            shuffles_split: false,
            split_limit: None,
            packing: Packing::Packed,
            allow_chopped: None,
            allow_changed: false,
            order_bytes: 0,
            fullest: None,
            mask_after_eod: false,
            tokenizer: Tokenizer::Bytes,
        },
        steps: Steps {
            train: 100,
            epochs: None,
            exit_interval: None,
            eval_interval: 1000,
            eval_batches: 100,
            patience: None,
            log_interval: 100,
        },
        start: Start::default(),
        checkpoints: Checkpoints {
            save: None,
            interval: None,
            extra_steps: vec![],
            kept_steps: vec![],
            rolling_interval: Some(std::time::Duration::from_secs(600)),
            keep_last: None,
            keeps_optimizer: true,
            on_schedule_change: ScheduleChange::Refuse,
        },
        divergence: Default::default(),
        log_dir: None,
        tensorboard: None,
        wall_clock_breakdown: false,
        memory_profiling: false,
        cuda_graph: false,
        monitor: Some(neox_config::MonitorConfig::new()),
        profile: None,
        seed: 1234,
        recomputation: neox_config::Recomputation { layers: 0, group: 1 },
        notes: vec![],
    };
    assert_eq!(run_with(""), expected);
}

#[test]
fn the_missing_batch_size_is_derived() {
    const NO_MICRO: &str = "train_micro_batch_size_per_gpu=null";
    for (set, expected) in [
        ("gradient_accumulation_steps=3".to_owned(), (4, 3)),
        ("train_batch_size=24".to_owned(), (4, 6)),
        ("train_batch_size=24 gradient_accumulation_steps=6".to_owned(), (4, 6)),
        (format!("train_batch_size=24 {NO_MICRO}"), (24, 1)),
        (format!("train_batch_size=24 gradient_accumulation_steps=3 {NO_MICRO}"), (8, 3)),
        (format!("train_batch_size=24 global_num_gpus=2 {NO_MICRO}"), (12, 2)),
        ("train_batch_size=24 global_num_gpus=2".to_owned(), (4, 6)),
    ] {
        let batch = run_with(&set).batch;
        assert_eq!((batch.micro, batch.accumulation), expected, "{set}");
    }
}

#[test]
fn only_data_parallel_ranks_add_to_the_batch() {
    let cluster = "pipe_parallel_size=4 model_parallel_size=2 gradient_accumulation_steps=5";
    assert_eq!(run_with(cluster).batch.accumulation, 5);
    let run = run_with(&format!("{cluster} global_num_gpus=24"));
    assert_eq!((run.batch.accumulation, run.model.vocab_multiple), (15, 256));
    for part in ["4 pipeline stages", "2 model-parallel", "3 data-parallel"] {
        assert!(run.notes[0].contains(part), "{:?}", run.notes);
    }
}

#[test]
fn precision_follows_the_key_or_an_enabled_block() {
    let dynamic = Precision::Fp16(
        LossScalerConfig::new()
            .with_initial(65536.0)
            .with_window(1000)
            .with_hysteresis(2)
            .with_consecutive_hysteresis(false)
            .with_minimum(1.0),
    );
    let tuned = Precision::Fp16(
        LossScalerConfig::new()
            .with_initial(16.0)
            .with_window(3)
            .with_hysteresis(5)
            .with_consecutive_hysteresis(true)
            .with_minimum(0.5),
    );
    for (set, expected) in [
        ("bf16.enabled=true", Precision::Bf16),
        ("precision=bfloat16", Precision::Bf16),
        ("fp16.enabled=false", Precision::Fp32),
        ("precision=fp16", dynamic),
        ("fp16.enabled=true fp16.loss_scale=0 fp16.type=fp16", dynamic),
        ("precision=fp16 fp16.loss_scale=128", Precision::Fp16(LossScalerConfig::fixed(128.0))),
        (
            "precision=fp16 fp16.initial_scale_power=4 fp16.loss_scale_window=3 fp16.hysteresis=5 \
             fp16.consecutive_hysteresis=true fp16.min_loss_scale=0.5",
            tuned,
        ),
    ] {
        assert_eq!(run_with(set).precision, expected, "{set}");
    }
}

#[test]
fn gradients_are_summed_in_deepspeeds_format() {
    for (set, fp32) in [
        ("precision=fp16", false),
        ("precision=fp16 data_types.grad_accum_dtype=fp32", true),
        ("precision=bfloat16", true),
        ("precision=bfloat16 zero_optimization.stage=1", false),
        ("precision=bfloat16 data_types.grad_accum_dtype=bf16", false),
    ] {
        assert_eq!(run_with(set).optimizer.fp32_gradients, fp32, "{set}");
    }
}

#[test]
fn zero_turns_clipping_off() {
    assert_eq!(run_with("gradient_clipping=0").optimizer.clip_norm, None);
    assert_eq!(run_with("gradient_clipping=0.5").optimizer.clip_norm, Some(0.5));
}

#[test]
fn the_schedule_spans_iters_or_a_fraction_or_the_run() {
    for (set, expected) in [
        ("lr_decay_iters=50 lr_decay_fraction=0.1", (50, 12.5)),
        ("lr_decay_fraction=0.109", (10, 2.5)),
        ("lr_decay_iters=0", (1, 0.25)),
    ] {
        let schedule = run_with(&format!("warmup=0.25 {set}")).schedule;
        assert_eq!((schedule.decay_steps, schedule.warmup_steps), expected, "{set}");
    }
}

#[test]
fn epochs_become_steps_once_the_data_is_known() {
    let config = load("", &flags("train_iters=null train_epochs=3")).unwrap();
    let run = config
        .with_survey(neox_config::Survey { steps: Some(40), ..Default::default() })
        .run()
        .unwrap();
    assert_eq!((run.steps.epochs, run.steps.train, run.schedule.decay_steps), (Some(3), 40, 40));
}

#[test]
fn checkpoints_fall_due_on_their_schedule() {
    let due = |set| {
        let checkpoints = run_with(set).checkpoints;
        (0..=100).filter(|&step| checkpoints.is_due(step)).collect::<Vec<_>>()
    };
    assert_eq!(due("save=out checkpoint_factor=40"), [40, 80]);
    assert_eq!(due("save=out checkpoint_factor=40 extra_save_iters=[7,0]"), [0, 7, 40, 80]);
    assert_eq!(due("save=out checkpoint_scale=log checkpoint_factor=2.5"), [1, 2, 6, 15, 39, 97]);
    assert_eq!(due("save=out"), [0; 0]);
    assert_eq!(due("checkpoint_factor=40"), [0; 0]);

    let log = run_with("checkpoint_scale=log checkpoint_factor=10 extra_save_iters=[50,10]");
    assert_eq!(log.checkpoints.extra_steps, [1, 10, 50, 100]);
    assert_eq!(log.checkpoints.kept_steps, [10, 50]);
}

#[test]
fn run_control_keys_reach_the_run() {
    let run = run_with(
        "save=out load=in override_lr_scheduler=true exit_interval=1e3 checkpoint_activations=true checkpoint_num_layers=2",
    );
    assert_eq!(run.log_dir, Some("out".into()));
    assert_eq!(run.checkpoints.on_schedule_change, ScheduleChange::UseConfig);
    assert_eq!((run.steps.exit_interval, run.recomputation.group), (Some(1000), 2));
    let run = run_with("use_checkpoint_lr_scheduler=true");
    assert_eq!(run.checkpoints.on_schedule_change, ScheduleChange::UseCheckpoint);
}

#[test]
fn one_line_names_every_key_without_effect() {
    let lines = "
log_grad_norm: true
rotary_pct: 0.5
checkpoint_factor: 10
lr: 0.01
clip_grad: 1.0
norm: layernorm
finetune: false
amp: {enabled: false, opt_level: O1}
zero_optimization: {stage: 0, overlap_comm: true, reduce_scatter: true}
fp16: {hysteresis: 3}
use_wandb: null
";
    let expected = "keys without effect on this run: log_grad_norm, rotary_pct, checkpoint_factor, \
                    lr, clip_grad, zero_optimization.{overlap_comm, reduce_scatter}, fp16.hysteresis";
    assert_eq!(resolve(lines, &flags("")).unwrap().notes, [expected]);
}

#[test]
fn a_key_that_was_meant_for_another_tool_says_what_to_do() {
    for (set, advice) in [
        ("activation_checkpointing=true", "use `checkpoint_activations`"),
        ("deepspeed=ds.json", "use `zero_optimization.stage`"),
        ("use_wandb=true", "set `tensorboard_dir`"),
        ("use_wandb=true wandb_project=p tensorboard_dir=b", "sync --sync-tensorboard -p p b`"),
    ] {
        let notes = run_with(set).notes;
        assert!(notes.last().unwrap().contains(advice), "{notes:?}");
    }
    assert_eq!(
        run_with("deepspeed=true use_wandb=false activation_checkpointing={}").notes.len(),
        1
    );
}

#[test]
fn each_table_is_a_stable_embedding_by_its_own_key() {
    for (set, expected) in [
        ("quantization.stable_embedding=true", (true, false)),
        ("quantization.state=8bit", (false, false)),
        ("use_bnb_optimizer=true", (false, true)),
        ("use_bnb_optimizer=true quantization.state=32bit", (false, true)),
        ("use_bnb_optimizer=true pos_emb=rotary", (false, false)),
    ] {
        let model = run_with(set).model;
        assert_eq!((model.stable_tokens, model.stable_positions), expected, "{set}");
        assert_eq!(idle_keys(set), "", "{set}");
    }
}
