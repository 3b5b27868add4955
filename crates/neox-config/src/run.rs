//! The checked description of a run. Raw GPT-NeoX keys end here.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use lowbit_spec::{LossScalerConfig, MonitorConfig, StateFormat};
use serde::{Deserialize, Serialize};

use crate::{
    Data, Frozen, Int8Matmul, Model, Offload, Optimizer, Parallel, SecondMoment, Start, Update,
    WeightFormat,
};

/// Everything that a training run needs to know.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    /// The network.
    pub model: Model,
    /// The number format of weights and activations.
    pub precision: Precision,
    /// INT8 products, if the run has them.
    pub int8: Option<Int8Matmul>,
    /// For a LoRA run, its base and its adapters.
    pub frozen: Option<Frozen>,
    /// Set if it trains on preference pairs. A sample is then a pair.
    pub dpo: Option<Dpo>,
    /// The update rule, and the formats of state and weights.
    pub optimizer: Optimizer,
    /// The learning rate over time.
    pub schedule: Schedule,
    /// How a step's samples are grouped.
    pub batch: Batch,
    /// Its processes.
    pub parallel: Parallel,
    /// What each of them keeps away from its device.
    pub offload: Offload,
    /// Where tokens come from.
    pub data: Data,
    /// How long to train, and how often to evaluate and log.
    pub steps: Steps,
    /// Where the first weights come from.
    pub start: Start,
    /// When and where to save.
    pub checkpoints: Checkpoints,
    /// When to give up, or to roll back.
    pub divergence: Divergence,
    /// The folder for `metrics.jsonl`: `log_dir`, else `save`.
    pub log_dir: Option<PathBuf>,
    /// What to write for TensorBoard, if anything.
    pub tensorboard: Option<TensorBoard>,
    /// Whether to time the phases of every step.
    pub wall_clock_breakdown: bool,
    /// Whether to record the memory of every step, by category and by phase.
    pub memory_profiling: bool,
    /// Precision monitoring, unless it is off.
    pub monitor: Option<MonitorConfig>,
    /// The steps to trace, if any.
    pub profile: Option<Profile>,
    /// Drives initialisation, dropout and data order.
    pub seed: u32,
    /// Which activations the backward pass computes again.
    pub recomputation: Recomputation,
    /// Whether to replay a step's passes as a CUDA graph.
    pub cuda_graph: bool,
    /// Lines for the user: keys without effect, and parallelism that is not there.
    pub notes: Vec<String>,
}

/// Activation checkpointing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recomputation {
    /// How many layers are recomputed, from the first on.
    pub layers: usize,
    /// How many of them share one kept input.
    pub group: usize,
}

impl Run {
    /// Without `seq_length`, that of a fine-tune on plain text, and the least for examples.
    pub const SHORT_SEQ_LENGTH: usize = 256;

    /// The forward passes that each replica takes in a step.
    pub fn own_micro_batches(&self) -> usize {
        self.batch.accumulation / self.parallel.replicas
    }

    /// The work of the layers in a step, in forward passes: going backward costs two.
    pub fn passes(&self) -> f64 {
        3.0 + self.recomputation.layers as f64 / self.model.layers as f64
    }

    /// The same run with so many `layers` recomputed.
    #[must_use]
    pub fn recomputing(self, layers: usize) -> Self {
        Self { recomputation: Recomputation { layers, ..self.recomputation }, ..self }
    }

    /// The sequences that the model reads for each sample: one, or both of a pair.
    pub fn sequences_per_sample(&self) -> usize {
        1 + usize::from(self.dpo.is_some())
    }

    /// Its formats in a few words, such as `FP16, 8-bit Adam`; `FP32` if nothing is narrower.
    pub fn label(&self) -> String {
        let Optimizer { rule, state, second_moment, weights, update, .. } = self.optimizer;
        // GPT-NeoX's Adam is AdamW.
        let rule = rule.name().replace("AdamW", "Adam");
        let is_factored = second_moment == SecondMoment::Factored;
        let rule = if is_factored { format!("factored {rule}") } else { rule };
        let floats = match self.precision {
            Precision::Fp32 if state == StateFormat::Float32 && rule != "Muon" && !is_factored => {
                "FP32".to_owned()
            }
            precision => format!("{}, {}-bit {rule}", precision.name(), state.bits()),
        };
        match (&self.int8, &self.frozen) {
            _ if weights == WeightFormat::Int8 => floats + ", INT8 weights",
            (Some(_), _) => floats + ", INT8",
            (_, Some(frozen)) => format!("{floats}, LoRA on {}", frozen.base.name()),
            _ if update == Update::InBackward => floats + ", in backward",
            _ => floats,
        }
    }
}

/// Direct preference optimisation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dpo {
    /// An answer's reward is this times what its log-probability has gained over the reference's.
    pub beta: f64,
    /// Whether the reference's log-probabilities are taken to be 0, and not the starting model's.
    pub reference_free: bool,
}

/// The number format of weights, activations and gradients.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Precision {
    /// 32-bit floats throughout.
    Fp32,
    /// FP16 with a scaled loss.
    Fp16(LossScalerConfig),
    /// BF16, whose range needs no loss scale.
    Bf16,
}

impl Precision {
    /// As messages write it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Fp32 => "FP32",
            Self::Fp16(_) => "FP16",
            Self::Bf16 => "BF16",
        }
    }
}

/// Linear warm-up, then decay.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schedule {
    /// The rate at the end of the warm-up.
    pub lr: f64,
    /// The floor of the decay.
    pub min_lr: f64,
    /// Updates of warm-up; not rounded.
    pub warmup_steps: f64,
    /// The update at which the decay ends; at least 1.
    pub decay_steps: u64,
    /// The shape of the decay.
    pub decay: Decay,
}

/// The shape of a learning rate's decay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Decay {
    /// No decay.
    Constant,
    /// A straight line to zero, cut off at the floor.
    Linear,
    /// Half a cosine wave down to the floor.
    Cosine,
    /// Halves over the length of the decay.
    Exponential,
}

/// How a step's samples are grouped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batch {
    /// Samples in one forward pass.
    pub micro: usize,
    /// Forward passes in one step, on all replicas together.
    pub accumulation: usize,
    /// Tokens that the model reads per sample.
    pub seq_length: usize,
}

impl Batch {
    /// Samples in one step.
    pub fn global(&self) -> usize {
        self.micro * self.accumulation
    }
}

/// How long to train, and how often to evaluate and log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Steps {
    /// Steps in the whole run, skipped ones included.
    pub train: u64,
    /// Passes over the training set, if those give the run's length. `train` is then 1 until
    /// a [`Survey`](crate::Survey) says what they come to.
    pub epochs: Option<u64>,
    /// Stop at the next multiple of this.
    pub exit_interval: Option<u64>,
    /// Steps between validations; at least 1.
    pub eval_interval: u64,
    /// Global batches in one evaluation, or [all](Self::ALL_BATCHES); 0 turns evaluation off.
    pub eval_batches: u64,
    /// Stop after so many validations in a row that do not beat the best.
    pub patience: Option<u64>,
    /// Steps between log lines; at least 1.
    pub log_interval: u64,
}

impl Steps {
    /// Those of `train_epochs: auto`, unless the data is small.
    pub const USUAL_EPOCHS: u64 = 3;
    /// As many batches as hold the held-out data once.
    pub const ALL_BATCHES: u64 = u64::MAX;
}

/// Steps whose phases are timed and written as a trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    /// Counted from 1, as in the log.
    pub steps: RangeInclusive<u64>,
    /// Where the trace goes: `tensorboard_dir`, else `log_dir`, else `save`.
    pub folder: PathBuf,
}

/// Event files for TensorBoard. Each switch adds a figure for every parameter at every step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorBoard {
    /// `tensorboard_dir`.
    pub folder: PathBuf,
    /// The L2 norm of its gradient.
    pub gradient_norms: bool,
    /// The percentage of its gradient that is zero.
    pub gradient_zeros: bool,
    /// Its own L2 norm.
    pub parameter_norms: bool,
}

/// When and where to save.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoints {
    /// The folder that checkpoints go to.
    pub save: Option<PathBuf>,
    /// Save at multiples of this. The last step is always saved.
    pub interval: Option<u64>,
    /// Further steps to save at, ascending; 0 saves before training.
    pub extra_steps: Vec<u64>,
    /// Those of them that `extra_save_iters` lists, ascending. Their checkpoints are never pruned.
    pub kept_steps: Vec<u64>,
    /// The time after which a rolling checkpoint is due.
    pub rolling_interval: Option<Duration>,
    /// Keep this many of the newest checkpoints, the rolling one aside.
    pub keep_last: Option<usize>,
    /// Whether a checkpoint keeps the optimizer's state once the run no longer needs it to resume.
    pub keeps_optimizer: bool,
    /// What to do when a checkpoint's schedule differs from the config's.
    pub on_schedule_change: ScheduleChange,
}

impl Checkpoints {
    /// Whether the schedule saves once `step` steps are done; never without a `save` folder.
    /// The save after the last step comes on top of this.
    pub fn is_due(&self, step: u64) -> bool {
        let on_interval = step > 0 && self.interval.is_some_and(|n| step.is_multiple_of(n));
        self.save.is_some() && (on_interval || self.extra_steps.binary_search(&step).is_ok())
    }

    /// How many saves there are after step `done` of a run of `steps`, the last one included.
    pub fn count_after(&self, done: u64, steps: u64) -> u64 {
        if self.save.is_none() || done >= steps {
            return 0;
        }
        let on_interval = self.interval.map_or(0, |n| (steps - 1) / n - done / n);
        let is_extra = |&&step: &&u64| {
            done < step && step < steps && !self.interval.is_some_and(|n| step.is_multiple_of(n))
        };
        on_interval + self.extra_steps.iter().filter(is_extra).count() as u64 + 1
    }
}

/// When a run counts as diverged, and what it does then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Divergence {
    /// So many skipped steps in a row are a divergence; at least 1.
    pub max_skips: u32,
    /// So many steps in a row with a loss above that of an untrained model are one too; at least 1.
    pub max_spike_steps: u64,
    /// How often the whole run may go back to a checkpoint, where it would otherwise stop.
    pub rollbacks: u32,
    /// It then passes over the skipped steps, and so many before them.
    pub steps_before: u64,
}

impl Default for Divergence {
    fn default() -> Self {
        // Upstream gives up after as many skips.
        Self { max_skips: 50, max_spike_steps: 200, rollbacks: 0, steps_before: 10 }
    }
}

/// What to do when a checkpoint's schedule differs from the config's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScheduleChange {
    /// Stop with an error.
    Refuse,
    /// `override_lr_scheduler`.
    UseConfig,
    /// `use_checkpoint_lr_scheduler`.
    UseCheckpoint,
}
