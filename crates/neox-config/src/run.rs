//! The checked description of a run. Raw GPT-NeoX keys end here.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Optimizer;

/// Everything that a training run needs to know.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    /// The network.
    pub model: Model,
    /// The number format of weights and activations.
    pub precision: Precision,
    /// The update rule, and the formats of state and weights.
    pub optimizer: Optimizer,
    /// The learning rate over time.
    pub schedule: Schedule,
    /// How a step's samples are grouped.
    pub batch: Batch,
    /// Where tokens come from.
    pub data: Data,
    /// How long to train, and how often to evaluate and log.
    pub steps: Steps,
    /// When and where to save, and where to resume from.
    pub checkpoints: Checkpoints,
    /// The folder for `metrics.jsonl`: `log_dir`, else `save`.
    pub log_dir: Option<PathBuf>,
    /// Whether to time the phases of every step.
    pub wall_clock_breakdown: bool,
    /// The steps to trace, if any.
    pub profile: Option<Profile>,
    /// Drives initialisation, dropout and data order.
    pub seed: u32,
    /// Layers recomputed together in the backward pass; `None` keeps every activation.
    pub recompute_layers: Option<usize>,
    /// Lines for the user: keys without effect, and parallelism that is not there.
    pub notes: Vec<String>,
}

impl Run {
    /// How many samples the training, validation and test sets are built for. The sample order
    /// depends on these counts, so they are upstream's.
    pub fn samples_wanted(&self) -> [u64; 3] {
        let steps = &self.steps;
        let validations = (steps.train / steps.eval_interval).saturating_add(1);
        let valid_batches = validations.saturating_mul(steps.eval_batches);
        [steps.train, valid_batches, steps.eval_batches]
            .map(|batches| batches.saturating_mul(self.batch.global() as u64))
    }
}

/// The shape of a GPT-NeoX network, less the vocabulary, which follows the tokenizer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Model {
    /// Number of blocks.
    pub layers: usize,
    /// Width of the residual stream.
    pub hidden: usize,
    /// Attention heads; divides `hidden`.
    pub heads: usize,
    /// Inner width of the MLP.
    pub intermediate: usize,
    /// The longest sequence that the model takes.
    pub max_positions: usize,
    /// The vocabulary is padded to a multiple of this.
    pub vocab_multiple: usize,
    /// How positions are encoded.
    pub positions: Positions,
    /// Whether the token table is bitsandbytes' StableEmbedding: Xavier-uniform, followed by a
    /// layer norm, and with 32-bit optimizer state.
    pub stable_tokens: bool,
    /// Whether the table of [`Positions::Learned`] has that norm and state. As in GPT-NeoX, `init`
    /// still initialises it.
    pub stable_positions: bool,
    /// Whether attention and the MLP both read the block's input (`gpt_j_residual`).
    pub parallel_residual: bool,
    /// Whether the output projection is the token table.
    pub tied_head: bool,
    /// The MLP's nonlinearity.
    pub activation: Activation,
    /// Added to the variance in every layer norm.
    pub norm_epsilon: f64,
    /// Dropout on the embeddings and on each residual branch.
    pub hidden_dropout: f64,
    /// Dropout on attention probabilities.
    pub attention_dropout: f64,
    /// Initialises the embeddings, QKV, the first MLP linear and the output projection.
    pub init: Init,
    /// Initialises the attention output and the second MLP linear.
    pub output_init: Init,
}

impl Model {
    /// The number of embedding rows for a tokenizer of `tokens` entries.
    pub fn padded_vocab(&self, tokens: usize) -> usize {
        tokens.next_multiple_of(self.vocab_multiple)
    }
}

/// How a model learns where a token stands.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Positions {
    /// The causal mask alone.
    None,
    /// A trained table, added to the token embeddings.
    Learned,
    /// Queries and keys are turned by an angle that grows with the position.
    Rotary {
        /// How many leading dimensions of each head turn; even.
        dims: usize,
        /// The longest wavelength is about 2π times this.
        base: f64,
    },
}

/// The MLP's nonlinearity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    /// GELU by the error function.
    Gelu,
    /// GELU by its tanh approximation, which `bias_gelu_fusion` selects.
    GeluTanh,
}

/// A zero-mean distribution for a weight matrix, with depth and width already folded in.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Init {
    /// Normal.
    Normal {
        /// The standard deviation.
        std: f64,
    },
    /// Uniform within ±√(6 / (in + out)).
    XavierUniform,
    /// Normal with standard deviation √(2 / (in + out)).
    XavierNormal,
    /// Orthonormal rows or columns, whichever are fewer.
    Orthogonal {
        /// Multiplies the matrix.
        gain: f64,
    },
}

/// The number format of weights, activations and gradients.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Precision {
    /// 32-bit floats throughout.
    Fp32,
    /// FP16 with a scaled loss.
    Fp16(LossScale),
    /// BF16, whose range needs no loss scale.
    Bf16,
}

/// What the loss is multiplied by, to keep small FP16 gradients from rounding to zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LossScale {
    /// A fixed factor. Steps that overflow are still skipped.
    Static(f64),
    /// Halves on overflow, and doubles after a run of clean steps.
    Dynamic {
        /// The first scale.
        initial: f64,
        /// Clean steps before each doubling.
        window: u32,
        /// Overflows before the first halving; at least 1.
        hysteresis: u32,
        /// Whether every clean step refills the hysteresis.
        consecutive_hysteresis: bool,
        /// The scale never falls below this.
        minimum: f64,
    },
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
    /// Forward passes in one step, those of data-parallel ranks that are not there included.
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

/// Where tokens come from.
#[derive(Clone, Debug, PartialEq)]
pub struct Data {
    /// A `.bin`/`.idx` prefix, or a file of text or JSON Lines.
    pub path: PathBuf,
    /// Relative shares of documents for training, validation and test.
    pub split: [f64; 3],
    /// The tokenizer that made, or will make, the tokens.
    pub tokenizer: Tokenizer,
}

/// Where a tokenizer comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Tokenizer {
    /// GPT-2's pair of files.
    Gpt2 {
        /// `vocab.json`.
        vocab: PathBuf,
        /// `merges.txt`.
        merges: PathBuf,
    },
    /// A `tokenizer.json`.
    Json(PathBuf),
    /// A model on the Hugging Face hub.
    Hub(String),
    /// UTF-8 bytes, as upstream's `CharLevelTokenizer`.
    Bytes,
}

/// How long to train, and how often to evaluate and log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Steps {
    /// Steps in the whole run, skipped ones included.
    pub train: u64,
    /// Stop at the next multiple of this.
    pub exit_interval: Option<u64>,
    /// Steps between validations; at least 1.
    pub eval_interval: u64,
    /// Global batches in one evaluation; 0 turns evaluation off.
    pub eval_batches: u64,
    /// Steps between log lines; at least 1.
    pub log_interval: u64,
}

/// Steps whose phases are timed and written as a trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Profile {
    /// Counted from 1, as in the log.
    pub steps: RangeInclusive<u64>,
    /// Where the trace goes: `tensorboard_dir`, else `log_dir`, else `save`.
    pub folder: PathBuf,
}

/// When and where to save, and where to resume from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoints {
    /// The folder that checkpoints go to.
    pub save: Option<PathBuf>,
    /// The folder to resume from, if it holds a checkpoint.
    pub load: Option<PathBuf>,
    /// Save at multiples of this. The last step is always saved.
    pub interval: Option<u64>,
    /// Further steps to save at, ascending; 0 saves before training.
    pub extra_steps: Vec<u64>,
    /// Keep this many of the newest checkpoints.
    pub keep_last: Option<usize>,
    /// What to do when a checkpoint's schedule differs from the config's.
    pub on_schedule_change: ScheduleChange,
}

impl Checkpoints {
    /// Whether the schedule saves once `step` steps are done; never without a `save` folder.
    /// The save after the last step comes on top of this.
    pub fn is_due(&self, step: u64) -> bool {
        let on_interval = step > 0 && self.interval.is_some_and(|n| step.is_multiple_of(n));
        self.save.is_some() && (on_interval || self.extra_steps.contains(&step))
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
