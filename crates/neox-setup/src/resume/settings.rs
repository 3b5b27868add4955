//! Holds a run's settings against those that its checkpoint records.

use std::collections::BTreeSet;

use neox_config::{
    Config, Difference, Frozen, Precision, Schedule, ScheduleChange, StateFormat, WeightFormat,
    dotted_keys,
};
use neox_store::{Checkpoint, Description, Error, Pretrained};
use serde_json::Value;

use super::data::reconcile_data;
use crate::{RunData, Setup};

/// Keys that say where a run is kept and where this process starts and stops. They are meant to
/// change from one command to the next.
const PER_PROCESS: [&str; 7] = [
    "save",
    "load",
    "log_dir",
    "tensorboard_dir",
    "iteration",
    "exit_interval",
    "allow_changed_data",
];
/// A tokenizer is compared by its content, and a fine-tune resumes with its checkpoint's copy.
const TOKENIZER_KEYS: [&str; 3] = ["tokenizer_type", "vocab_file", "merge_file"];

/// Settings in words, each with the key that decides it.
type Settings = Vec<(&'static str, String)>;

/// What its checkpoints will record.
pub(crate) fn describe_run(setup: &Setup, data: &RunData) -> Result<Description, Error> {
    let Setup { config, run, base, migrated, resume, weights, .. } = setup;
    let (base_is_on_hub, base_may_overflow_fp16) =
        match (resume.as_ref().map(Checkpoint::description), weights) {
            (Some(saved), _) => (saved.base_is_on_hub, saved.base_may_overflow_fp16),
            (None, Some(model)) => (model.hub_name().is_some(), model.may_overflow_fp16()?),
            (None, None) => (false, false),
        };
    let optimizer = &run.optimizer;
    let weight_format = match run.precision {
        Precision::Fp32 if optimizer.weights == WeightFormat::Int8 => "fp32+int8".to_owned(),
        Precision::Fp32 => "fp32".to_owned(),
        Precision::Fp16(_) => format!("fp16+{}", optimizer.weights),
        Precision::Bf16 => format!("bf16+{}", optimizer.weights),
    };
    Ok(Description {
        weight_format,
        base_is_on_hub,
        base_may_overflow_fp16,
        state_format: optimizer.state,
        second_moment: optimizer.second_moment,
        block_size: optimizer.block_size,
        base: base.clone(),
        frozen: run.frozen.clone(),
        dpo: run.dpo,
        model: run.model.clone(),
        vocab: run.model.padded_vocab(data.tokenizer.vocab_size()),
        tokenizer_fingerprint: data.tokenizer.fingerprint(),
        prompt_form: data.prompt_form.clone(),
        schedule: run.schedule,
        steps: Some(run.steps.train),
        batch: run.batch,
        recomputed_layers: if config.is_auto("checkpoint_activations") {
            run.recomputation.layers
        } else {
            0
        },
        batch_ranks: run.parallel.batch_ranks,
        seed: run.seed,
        input_fingerprint: Some(data.training.input_fingerprint()),
        migrated: *migrated,
        recipe: config.recipe_keys().cloned(),
        data_fingerprint: data.fingerprint.clone(),
        validation_fingerprint: data.valid_fingerprint.clone(),
        training_samples: data.train.samples().len(),
    })
}

/// Compares this run with the one that wrote `checkpoint`. A change that would give its
/// numbers another meaning is refused by key; the others come back as notes.
pub(crate) fn reconcile(
    ours: &mut Description,
    checkpoint: &Checkpoint,
    setup @ Setup { run, config, .. }: &Setup,
    data: &RunData,
) -> Result<Vec<String>, Error> {
    let (saved, folder) = (checkpoint.description(), checkpoint.folder.display());
    let is_corrected = || {
        let stored = Pretrained::from_checkpoint(checkpoint.clone()).tokenizer();
        stored.map(|stored| saved.predates_examples() && data.tokenizer.corrects(&stored))
    };
    if saved.tokenizer_fingerprint != ours.tokenizer_fingerprint && !is_corrected()? {
        let problem = format!("{folder} was trained with another tokenizer");
        return Err(Error::input(config.origin("vocab_file"), problem));
    }
    let with_optimizer = run.start.resume.as_ref().is_some_and(|resume| resume.optimizer);
    let changed = first_change(formats(ours, config), formats(saved, config))
        .filter(|_| with_optimizer)
        .or_else(|| model_change(ours, saved))
        .or_else(|| first_change(adapters(ours), adapters(saved)))
        .or_else(|| first_change(objective(ours), objective(saved)));
    if let Some((key, now, then)) = changed {
        let problem = format!(
            "this run has {now}, but {folder} has {then}; restore it, or use another folder"
        );
        return Err(Error::input(config.origin(key), problem));
    }

    // First, since other data gives epochs another length, and so another schedule.
    let of_data = reconcile_data(ours, checkpoint, setup, data)?;
    let has_same_length = ours.batch.seq_length == saved.batch.seq_length;
    let mut notes = Vec::from_iter(changed_keys(&checkpoint.config()?, config, has_same_length));
    if with_optimizer && ours.schedule != saved.schedule {
        let (now, then) = (describe(&ours.schedule), describe(&saved.schedule));
        match run.checkpoints.on_schedule_change {
            ScheduleChange::Refuse => {
                let problem = format!(
                    "the learning rate schedule is now ({now}), but {folder} has ({then}); \
                         set `override_lr_scheduler` or `use_checkpoint_lr_scheduler` to true to choose"
                );
                let key = changed_key(&ours.schedule, &saved.schedule, setup);
                return Err(Error::input(config.origin(key), problem));
            }
            ScheduleChange::UseConfig => {
                notes.push(format!("the learning rate schedule changes to ({now})"))
            }
            ScheduleChange::UseCheckpoint => {
                notes.push(format!("keeping the checkpoint's learning rate schedule ({then})"));
                ours.schedule = saved.schedule;
            }
        }
    }
    notes.extend(of_data);
    Ok(notes)
}

fn model_change(ours: &Description, saved: &Description) -> Option<(&'static str, String, String)> {
    match ours.model.difference(&saved.model) {
        Some(Difference { key, ours, theirs }) => Some((key, format!("`{key}` {ours}"), theirs)),
        None => (ours.vocab != saved.vocab).then(|| {
            let now = format!("{} embedding rows", ours.vocab);
            ("make_vocab_size_divisible_by", now, saved.vocab.to_string())
        }),
    }
}

/// The key of the first setting that differs, and its value now and then.
fn first_change(now: Settings, then: Settings) -> Option<(&'static str, String, String)> {
    let mut pairs = now.into_iter().zip(then);
    pairs.find_map(|((key, now), (_, then))| (now != then).then_some((key, now, then)))
}

fn adapters(description: &Description) -> Settings {
    let Some(Frozen { base, skip, lora: Some(lora), .. }) = &description.frozen else {
        return vec![("quantization.lora.rank", "no adapters".to_owned())];
    };
    vec![
        ("quantization.lora.rank", format!("adapters of rank {}", lora.rank)),
        ("quantization.lora.alpha", format!("an alpha of {}", lora.alpha)),
        ("quantization.lora.targets", format!("adapters on {:?}", lora.targets.0)),
        ("quantization.lora.base", format!("a base in {base:?}").to_lowercase()),
        ("quantization.int8.skip", format!("floats in {:?}", skip.0)),
    ]
}

fn objective(description: &Description) -> Settings {
    let Some(dpo) = description.dpo else {
        return vec![("train_impl", "the loss of each next token".to_owned())];
    };
    let reference = if dpo.reference_free { "no reference" } else { "a reference" };
    vec![("train_impl", "DPO's loss".to_owned()), ("dpo_reference_free", reference.to_owned())]
}

/// How weights and state are stored. The optimizer checks the rest itself, parameter by parameter.
fn formats(ours: &Description, config: &Config) -> Settings {
    let given = |key, otherwise| if config.is_set(key) { key } else { otherwise };
    let blocks = match ours.state_format {
        StateFormat::Float32 => "no blocks".to_owned(),
        _ => format!("blocks of {}", ours.block_size),
    };
    vec![
        (
            given("quantization.weights", given("fp16.type", "precision")),
            format!("{} weights", ours.weight_format),
        ),
        (
            given("quantization.state", "use_bnb_optimizer"),
            format!("{} optimizer state", ours.state_format),
        ),
        ("quantization.second_moment", format!("a {} second moment", ours.second_moment)),
        ("quantization.block_size", blocks),
    ]
}

fn changed_keys(saved: &Value, config: &Config, has_same_length: bool) -> Option<String> {
    let (then, now) = (dotted_keys(saved), dotted_keys(&config.to_json()));
    let keys: BTreeSet<_> = then.keys().chain(now.keys()).collect();
    let change = |key: &String| {
        let values = [then.get(key), now.get(key)];
        let [from, to] = values.map(|value| value.map_or("unset".to_owned(), ToString::to_string));
        let is_idle = PER_PROCESS.iter().chain(&TOKENIZER_KEYS).any(|idle| idle == key)
            || key == "seq_length" && has_same_length;
        let counts = values[0] != values[1] && !is_idle;
        counts.then(|| format!("`{key}` from {from} to {to}"))
    };
    let changes: Vec<_> = keys.into_iter().filter_map(change).collect();
    (!changes.is_empty()).then(|| format!("changed since the checkpoint: {}", changes.join(", ")))
}

fn describe(schedule: &Schedule) -> String {
    let Schedule { lr, min_lr, warmup_steps, decay_steps, decay } = schedule;
    // In FP32, to hide the rounding of the product that gave it.
    let warmup = *warmup_steps as f32;
    format!("lr {lr}, warm-up {warmup} steps, {decay:?} to {min_lr} at step {decay_steps}")
}

fn changed_key(now: &Schedule, then: &Schedule, Setup { config, run, .. }: &Setup) -> &'static str {
    let length = if run.steps.epochs.is_some() { "train_epochs" } else { "train_iters" };
    let keys = [
        (now.lr != then.lr, config.rate_key()),
        (now.min_lr != then.min_lr, "min_lr"),
        (now.decay != then.decay, "lr_decay_style"),
        (now.decay_steps != then.decay_steps, length),
    ];
    keys.iter().find(|(changed, _)| *changed).map_or("warmup", |(_, key)| key)
}
