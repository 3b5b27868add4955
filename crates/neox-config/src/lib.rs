//! GPT-NeoX YAML as one checked, typed description of a run.
//!
//! [`Config`] merges files and command-line overrides, and remembers where each key came from.
//! [`Config::run`] checks every key and resolves defaults and derived values into a [`Run`].
//!
//! ```
//! use neox_config::{Config, Sources};
//!
//! let yaml = "
//! num_layers: 2
//! hidden_size: 64
//! num_attention_heads: 4
//! seq_length: 128
//! max_position_embeddings: 128
//! optimizer: {type: Adam, params: {lr: 1e-3}}
//! train_micro_batch_size_per_gpu: 4
//! train_iters: 100
//! ";
//! let sources = Sources {
//!     set: vec!["train_batch_size=32".into()],
//!     data: vec!["corpus.txt".into()],
//!     tokenizer: Some("bytes".into()),
//!     ..Sources::default()
//! };
//! let run = Config::load_text("tiny.yml", yaml, &sources)?.run()?;
//! assert_eq!(run.batch.accumulation, 8);
//! # Ok::<(), neox_config::Error>(())
//! ```

mod config;
mod data;
mod error;
mod family;
mod generation;
mod inherit;
mod int8;
mod keys;
mod model;
mod optimizer;
mod parallel;
mod parameters;
mod partition;
mod paths;
mod reader;
mod recipe;
mod resolve;
mod rope;
mod run;
mod schedule;
mod settings;
mod sources;
mod start;
mod tokenizer;
mod yaml;

pub use config::{AutoPrecision, Config, Fit, dotted_keys};
pub use data::*;
pub use error::Error;
pub use family::{Family, Part};
pub use generation::{Decoding, Generation, Prompts, Sampling};
pub use int8::{Adapter, Frozen, Int8Matmul, Layers, Lora, Storage};
pub use lowbit_spec::rules::RuleConfig;
pub use lowbit_spec::{
    Activation, LossScalerConfig, MonitorConfig, SecondMoment, StateFormat, WeightFormat,
};
pub use model::{Init, Model, Norm, Positions};
pub use optimizer::{Optimizer, ParameterGroup, Update};
pub use parallel::{Offload, Parallel, Partition, Place};
pub use parameters::{Fill, Parameter, Projection, Role};
pub use paths::expand_home;
pub use recipe::{RECIPES_BY_MEMORY, recipe_names};
pub use rope::{Rope, RopeScaling};
pub use run::{
    Batch, Checkpoints, Decay, Divergence, Dpo, Precision, Profile, Recomputation, Run, Schedule,
    ScheduleChange, Steps, TensorBoard,
};
pub use settings::Difference;
pub use sources::Sources;
pub use start::{Base, Resume, Start, StepChoice};
