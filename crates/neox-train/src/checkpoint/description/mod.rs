//! What a checkpoint records of its run, and whether another run may continue from it.

mod data;

use std::collections::BTreeSet;

use burn_lowbit::StateFormat;
use neox_config::{
    Base, Batch, Config, Difference, Frozen, Lora, Model, Precision, Run, Schedule, ScheduleChange,
    dotted_keys,
};
use serde::{Deserialize, Serialize};

use super::{Checkpoint, Migrated};
use crate::data::RunData;
use crate::setup::Setup;
use crate::{Error, Pretrained, optimizer};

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

/// The settings that a checkpoint's numbers depend on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Description {
    weight_format: String,
    state_format: StateFormat,
    block_size: usize,
    /// The model that the run fine-tunes.
    pub base: Option<Base>,
    /// For a LoRA run, how that model is stored, and its adapters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub frozen: Option<Frozen>,
    pub model: Model,
    pub vocab: usize,
    tokenizer_fingerprint: String,
    pub schedule: Schedule,
    /// Those of the whole run. Runs that [predate examples](Self::predates_examples) lack them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    steps: Option<u64>,
    pub batch: Batch,
    /// The data-parallel ranks of the batch arithmetic, which a resumed run keeps on any ranks.
    #[serde(default = "one", skip_serializing_if = "is_one")]
    pub batch_ranks: u64,
    seed: u32,
    /// Of the training files alone. Runs that [predate examples](Self::predates_examples) lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    input_fingerprint: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) migrated: Option<Migrated>,
    data_fingerprint: String,
    /// Empty without validation data.
    pub(super) validation_fingerprint: String,
    /// The order of samples depends on how many there are.
    pub(super) training_samples: u64,
}

fn one() -> u64 {
    1
}

fn is_one(count: &u64) -> bool {
    *count == 1
}

impl Description {
    pub fn new(Setup { run, base, migrated, .. }: &Setup, data: &RunData) -> Self {
        let optimizer = optimizer::config(run);
        let weight_format = match run.precision {
            Precision::Fp32 => "fp32".to_owned(),
            Precision::Fp16(_) => format!("fp16+{}", optimizer.weights),
            Precision::Bf16 => format!("bf16+{}", optimizer.weights),
        };
        Self {
            weight_format,
            state_format: optimizer.state,
            block_size: optimizer.block_size,
            base: base.clone(),
            frozen: run.frozen.clone(),
            model: run.model.clone(),
            vocab: run.model.padded_vocab(data.tokenizer.vocab_size()),
            tokenizer_fingerprint: data.tokenizer.fingerprint(),
            schedule: run.schedule,
            steps: Some(run.steps.train),
            batch: run.batch,
            batch_ranks: run.parallel.batch_ranks,
            seed: run.seed,
            input_fingerprint: Some(data.input_fingerprint()),
            migrated: *migrated,
            data_fingerprint: data.fingerprint.clone(),
            validation_fingerprint: data.valid_fingerprint.clone(),
            training_samples: data.train.samples().len(),
        }
    }

    /// Whether it was written when packed examples still saw each other.
    pub(super) fn predates_examples(&self) -> bool {
        self.input_fingerprint.is_none()
    }

    /// Refuses a description, read from a file, that no run could have had.
    pub(super) fn check(&self) -> Result<(), String> {
        self.model.check("its model").map_err(|error| error.to_string())?;
        let Schedule { lr, min_lr, warmup_steps, decay_steps, .. } = self.schedule;
        let is_sound = |lora: &Lora| (1..=Lora::MOST_RANK).contains(&lora.rank) && lora.alpha > 0.0;
        let fields = [
            ("frozen", self.frozen.iter().all(|it| it.lora.as_ref().is_some_and(is_sound))),
            ("vocab", (1..=i32::MAX as usize).contains(&self.vocab)),
            ("seq_length", (1..=self.model.max_positions).contains(&self.batch.seq_length)),
            ("schedule", decay_steps > 0 && [lr, min_lr, warmup_steps].iter().all(|&x| x >= 0.0)),
        ];
        let invalid = fields.iter().find(|(_, is_valid)| !is_valid);
        invalid.map_or(Ok(()), |(field, _)| Err(format!("its `{field}` is out of range")))
    }

    /// Compares this run with the one that wrote `checkpoint`. A change that would give its
    /// numbers another meaning is refused by key; the others come back as notes.
    pub fn reconcile(
        &mut self,
        checkpoint: &Checkpoint,
        setup @ Setup { run, config, .. }: &Setup,
        data: &RunData,
    ) -> Result<Vec<String>, Error> {
        let (saved, folder) = (checkpoint.description(), checkpoint.folder.display());
        let is_corrected = || {
            let stored = Pretrained::from_checkpoint(checkpoint.clone()).tokenizer();
            stored.map(|stored| saved.predates_examples() && data.tokenizer.corrects(&stored))
        };
        if saved.tokenizer_fingerprint != self.tokenizer_fingerprint && !is_corrected()? {
            let problem = format!("{folder} was trained with another tokenizer");
            return Err(Error::input(config.origin("vocab_file"), problem));
        }
        let with_optimizer = run.start.resume.as_ref().is_some_and(|resume| resume.optimizer);
        let formats = self.formats(config).into_iter().zip(saved.formats(config));
        let changed = formats
            .filter(|_| with_optimizer)
            .find_map(|((key, now), (_, then))| (now != then).then_some((key, now, then)))
            .or_else(|| self.model_change(saved))
            .or_else(|| self.lora_change(saved));
        if let Some((key, now, then)) = changed {
            let problem = format!(
                "this run has {now}, but {folder} has {then}; restore it, or use another folder"
            );
            return Err(Error::input(config.origin(key), problem));
        }

        // First, since other data gives epochs another length, and so another schedule.
        let of_data = self.reconcile_data(checkpoint, setup, data)?;
        let has_same_length = self.batch.seq_length == saved.batch.seq_length;
        let mut notes =
            Vec::from_iter(changed_keys(&checkpoint.config()?, config, has_same_length));
        if with_optimizer && self.schedule != saved.schedule {
            let (now, then) = (describe(&self.schedule), describe(&saved.schedule));
            match run.checkpoints.on_schedule_change {
                ScheduleChange::Refuse => {
                    let problem = format!(
                        "the learning rate schedule is now ({now}), but {folder} has ({then}); \
                         set `override_lr_scheduler` or `use_checkpoint_lr_scheduler` to true to choose"
                    );
                    return Err(Error::input(
                        config.origin(changed_key(&self.schedule, &saved.schedule, run)),
                        problem,
                    ));
                }
                ScheduleChange::UseConfig => {
                    notes.push(format!("the learning rate schedule changes to ({now})"))
                }
                ScheduleChange::UseCheckpoint => {
                    notes.push(format!("keeping the checkpoint's learning rate schedule ({then})"));
                    self.schedule = saved.schedule;
                }
            }
        }
        notes.extend(of_data);
        Ok(notes)
    }

    fn model_change(&self, saved: &Self) -> Option<(&'static str, String, String)> {
        match self.model.difference(&saved.model) {
            Some(Difference { key, ours, theirs }) => {
                Some((key, format!("`{key}` {ours}"), theirs))
            }
            None => (self.vocab != saved.vocab).then(|| {
                let now = format!("{} embedding rows", self.vocab);
                ("make_vocab_size_divisible_by", now, saved.vocab.to_string())
            }),
        }
    }

    pub fn is_fp16(&self) -> bool {
        self.weight_format.starts_with("fp16")
    }

    fn lora_change(&self, saved: &Self) -> Option<(&'static str, String, String)> {
        let describe = |frozen: &Option<Frozen>| {
            let Some(Frozen { skip, lora: Some(lora), .. }) = frozen else {
                return vec![("quantization.lora.rank", "no adapters".to_owned())];
            };
            vec![
                ("quantization.lora.rank", format!("adapters of rank {}", lora.rank)),
                ("quantization.lora.alpha", format!("an alpha of {}", lora.alpha)),
                ("quantization.lora.targets", format!("adapters on {:?}", lora.targets.0)),
                ("quantization.int8.skip", format!("floats in {:?}", skip.0)),
            ]
        };
        let mut settings = describe(&self.frozen).into_iter().zip(describe(&saved.frozen));
        settings.find_map(|((key, now), (_, then))| (now != then).then_some((key, now, then)))
    }

    /// How weights and state are stored, each with the key that decides it. The optimizer checks
    /// the rest itself, parameter by parameter.
    fn formats(&self, config: &Config) -> [(&'static str, String); 3] {
        let given = |key, otherwise| if config.is_set(key) { key } else { otherwise };
        let blocks = match self.state_format {
            StateFormat::Float32 => "no blocks".to_owned(),
            _ => format!("blocks of {}", self.block_size),
        };
        [
            (
                given("quantization.weights", given("fp16.type", "precision")),
                format!("{} weights", self.weight_format),
            ),
            (
                given("quantization.state", "use_bnb_optimizer"),
                format!("{} optimizer state", self.state_format),
            ),
            ("quantization.block_size", blocks),
        ]
    }
}

fn changed_keys(
    saved: &serde_json::Value,
    config: &Config,
    has_same_length: bool,
) -> Option<String> {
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

fn changed_key(now: &Schedule, then: &Schedule, run: &Run) -> &'static str {
    let length = if run.steps.epochs.is_some() { "train_epochs" } else { "train_iters" };
    let keys = [
        (now.lr != then.lr, "optimizer.params.lr"),
        (now.min_lr != then.min_lr, "min_lr"),
        (now.decay != then.decay, "lr_decay_style"),
        (now.decay_steps != then.decay_steps, length),
    ];
    keys.iter().find(|(changed, _)| *changed).map_or("warmup", |(_, key)| key)
}
