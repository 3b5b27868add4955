//! What a checkpoint records of its run, and whether another run may continue from it.

use burn_lowbit::StateFormat;
use neox_config::{
    Base, Batch, Config, Difference, Model, Precision, Run, Schedule, ScheduleChange,
};
use serde::{Deserialize, Serialize};

use super::Checkpoint;
use crate::data::RunData;
use crate::{Error, optimizer};

/// The settings that a checkpoint's numbers depend on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Description {
    weight_format: String,
    state_format: StateFormat,
    block_size: usize,
    /// The model that the run fine-tunes.
    pub base: Option<Base>,
    pub model: Model,
    pub vocab: usize,
    tokenizer_fingerprint: String,
    pub schedule: Schedule,
    pub batch: Batch,
    seed: u32,
    data_fingerprint: String,
    /// The order of samples depends on how many there are.
    training_samples: u64,
}

impl Description {
    pub fn new(run: &Run, data: &RunData, base: Option<Base>) -> Self {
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
            base,
            model: run.model.clone(),
            vocab: run.model.padded_vocab(data.tokenizer.vocab_size()),
            tokenizer_fingerprint: data.tokenizer.fingerprint(),
            schedule: run.schedule,
            batch: run.batch,
            seed: run.seed,
            data_fingerprint: data.fingerprint(),
            training_samples: data.train.len(),
        }
    }

    /// Compares this run with the one that wrote `checkpoint`. A change that would give its
    /// numbers another meaning is refused by key; the others come back as notes.
    pub fn reconcile(
        &mut self,
        checkpoint: &Checkpoint,
        run: &Run,
        config: &Config,
    ) -> Result<Vec<String>, Error> {
        let (saved, folder) = (checkpoint.description(), checkpoint.folder.display());
        if saved.tokenizer_fingerprint != self.tokenizer_fingerprint {
            let problem = format!("{folder} was trained with another tokenizer");
            return Err(Error::input(config.origin("vocab_file"), problem));
        }
        let with_optimizer = run.start.resume.as_ref().is_some_and(|resume| resume.optimizer);
        let formats = self.formats(config).into_iter().zip(saved.formats(config));
        let changed = formats
            .filter(|_| with_optimizer)
            .find_map(|((key, now), (_, then))| (now != then).then_some((key, now, then)))
            .or_else(|| self.model_change(saved));
        if let Some((key, now, then)) = changed {
            let problem = format!(
                "this run has {now}, but {folder} has {then}; restore it, or use another folder"
            );
            return Err(Error::input(config.origin(key), problem));
        }

        let mut notes = Vec::new();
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
        let reordering = [
            (self.data_fingerprint != saved.data_fingerprint, "the data"),
            (self.seed != saved.seed, "`seed`"),
            (self.batch != saved.batch, "the batch"),
            (self.training_samples != saved.training_samples, "the number of samples"),
        ];
        if let Some((_, what)) = reordering.iter().find(|(changed, _)| *changed) {
            notes.push(format!("{what} changed since the checkpoint, so samples come in another order and may repeat"));
        }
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

    /// How weights and state are stored, each with the key that decides it. The optimizer checks
    /// the rest itself, parameter by parameter.
    fn formats(&self, config: &Config) -> [(&'static str, String); 3] {
        let given = |key, otherwise| if config.is_set(key) { key } else { otherwise };
        let blocks = match self.state_format {
            StateFormat::Float32 => "no blocks".to_owned(),
            _ => format!("blocks of {}", self.block_size),
        };
        [
            (given("quantization.weights", "precision"), format!("{} weights", self.weight_format)),
            (
                given("quantization.state", "use_bnb_optimizer"),
                format!("{} optimizer state", self.state_format),
            ),
            ("quantization.block_size", blocks),
        ]
    }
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
        (now.lr != then.lr, "optimizer"),
        (now.min_lr != then.min_lr, "min_lr"),
        (now.decay != then.decay, "lr_decay_style"),
        (now.decay_steps != then.decay_steps, length),
    ];
    keys.iter().find(|(changed, _)| *changed).map_or("warmup", |(_, key)| key)
}
