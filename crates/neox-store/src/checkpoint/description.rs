//! What a checkpoint records of its run.

use std::collections::BTreeMap;
use std::ops::Not;

use burn_lowbit::optim::Header;
use neox_config::{Base, Batch, Dpo, Frozen, Lora, Model, Schedule, SecondMoment, StateFormat};
use neox_data::{PromptForm, Style, Tokenizer};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The settings that a checkpoint's numbers depend on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    /// Such as `fp16+corrected`.
    pub weight_format: String,
    /// How the optimizer's moments are stored.
    pub state_format: StateFormat,
    /// How Adam keeps the second moment of a matrix.
    #[serde(default, skip_serializing_if = "is_default")]
    pub second_moment: SecondMoment,
    /// Elements of those that share a scale.
    pub block_size: usize,
    /// The model that the run fine-tunes.
    pub base: Option<Base>,
    /// Whether that is known to have come from the hub. Its name alone could be a folder's.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub base_is_on_hub: bool,
    /// Whether that was trained in BF16, whatever this run's precision.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub base_may_overflow_fp16: bool,
    /// For a LoRA run, how that model is stored, and its adapters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub frozen: Option<Frozen>,
    /// Set if it trains on preferences.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dpo: Option<Dpo>,
    /// The network.
    pub model: Model,
    /// The rows of its token table.
    pub vocab: usize,
    /// Of all that decides the ids of a text.
    pub tokenizer_fingerprint: String,
    /// The form of the prompts that it was trained on. See [`Description::prompt_form`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prompt_form: Option<PromptForm>,
    /// The learning rate over time.
    pub schedule: Schedule,
    /// Those of the whole run. Runs that [predate examples](Self::predates_examples) lack them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub steps: Option<u64>,
    /// How a step's samples are grouped.
    pub batch: Batch,
    /// How many layers `checkpoint_activations: auto` has come to recompute.
    #[serde(default, skip_serializing_if = "is_default")]
    pub recomputed_layers: usize,
    /// The data-parallel ranks of the batch arithmetic, which a resumed run keeps on any ranks.
    #[serde(default = "one", skip_serializing_if = "is_one")]
    pub batch_ranks: u64,
    /// The run's seed.
    pub seed: u32,
    /// Of the training files alone. Runs that [predate examples](Self::predates_examples) lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub input_fingerprint: Option<String>,
    /// Set if the run began in a release that predates examples.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub migrated: Option<Migrated>,
    /// The keys of its recipe, as they were when it began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recipe: Option<BTreeMap<String, Value>>,
    /// All that fixes the training samples but the seed, the batch and their number.
    pub data_fingerprint: String,
    /// Empty without validation data.
    pub validation_fingerprint: String,
    /// The order of samples depends on how many there are.
    pub training_samples: u64,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn one() -> u64 {
    1
}

fn is_one(count: &u64) -> bool {
    *count == 1
}

impl Description {
    /// Whether it was written when packed examples still saw each other.
    pub fn predates_examples(&self) -> bool {
        self.input_fingerprint.is_none()
    }

    /// The form of its prompts. A run with none on record has joined them to their completions,
    /// even if its `tokenizer` has a chat template.
    pub fn prompt_form(&self, tokenizer: &Tokenizer) -> PromptForm {
        let style = tokenizer.has_chat_template().then_some(Style::Prerendered);
        self.prompt_form.clone().unwrap_or(PromptForm { style, ..PromptForm::default() })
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

    /// The oldest that can say all of it, and of its `optimizer`. A release that knows only version 1
    /// would pass over the fields of version 2, and compute another function.
    pub(super) fn format_version(&self, optimizer: &Header) -> u32 {
        if self.frozen.is_some() || optimizer.version > 1 {
            return 3;
        }
        let has_template = self
            .prompt_form
            .as_ref()
            .is_some_and(|form| form.style == Some(Style::Chat) || form.prompt_template.is_some());
        let is_published = self.model.family.is_some() || self.model.rope_scaling.is_some();
        1 + u32::from(is_published || has_template || self.dpo.is_some())
    }

    /// Whether its weights are FP16.
    pub fn is_fp16(&self) -> bool {
        self.weight_format.starts_with("fp16")
    }

    /// Whether they are BF16.
    pub fn is_bf16(&self) -> bool {
        self.weight_format.starts_with("bf16")
    }

    /// Whether the run trained or validated on a corpus with this fingerprint.
    pub(super) fn has_corpus(&self, fingerprint: &str) -> bool {
        self.data_fingerprint.contains(fingerprint)
            || self.validation_fingerprint.contains(fingerprint)
    }

    /// The length of its run, by the `config` that it was saved with if it has none on record.
    pub fn last_step(&self, config: &Value) -> Option<u64> {
        if self.steps.is_some() {
            return self.steps;
        }
        let Some(epochs) = whole(&config["train_epochs"]) else {
            return whole(&config["train_iters"]);
        };
        let own_decay = ["lr_decay_iters", "lr_decay_fraction", "use_checkpoint_lr_scheduler"];
        if own_decay.iter().all(|&key| config[key].is_null()) {
            return Some(self.schedule.decay_steps);
        }
        let micro_batches = self.training_samples.checked_div(self.batch.micro as u64)?;
        epochs.saturating_mul(micro_batches).checked_div(self.batch.accumulation as u64)
    }
}

/// A config may have a whole number as `1e3`.
pub(super) fn whole(value: &Value) -> Option<u64> {
    value.as_f64().map(|number| number as u64)
}

/// What every later checkpoint of a run that [predates examples](Description::predates_examples)
/// records, so that its first command keeps resuming it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Migrated {
    /// Its `train_epochs`, and the steps that they came to when an epoch dropped its remainder.
    pub(super) epochs_and_steps: Option<[u64; 2]>,
    /// Its `allow_chopped`, if that had no effect with its packing. It then asked for nothing.
    pub idle_allow_chopped: Option<bool>,
}

impl Migrated {
    /// The steps that `epochs` come to in this run, if it has always gone by epochs.
    pub fn steps_in(self, epochs: u64) -> Option<u64> {
        let [then, steps] = self.epochs_and_steps?;
        steps.saturating_mul(epochs).checked_div(then)
    }
}
