//! Trains a GPT-NeoX model from a checked config: the loop, checkpoints and metrics.
//!
//! [`Job`] is the whole run. [`Trainer`] is its core, a model and its optimizer, for callers with
//! a loop of their own. [`Pretrained`] opens a model that has been trained, here or elsewhere.
//! [`Plan`] says how much memory a run will take.

mod checkpoint;
mod dashboard;
mod data;
mod device;
mod diagnosis;
mod error;
mod event;
mod job;
mod learner;
mod lock;
mod log;
mod memory;
mod metrics;
mod optimizer;
mod plan;
mod precision;
mod pretrained;
mod profile;
mod progress;
mod read_ahead;
mod rows;
mod session;
mod setup;
mod team;
mod tensorboard;
mod trainer;

pub use checkpoint::check_manifest;
pub use data::open_tokenizer;
pub use device::{DeviceChoice, DeviceFacts, Survey, finish_launches};
pub use error::Error;
pub use event::{Evaluation, Event, Split, StepRecord};
pub use job::{Job, Trained};
pub use lock::LOCK_FILE;
pub use log::UpstreamLog;
pub use memory::{
    MemoryLimit, MemoryUse, PeakMemory, PhasePeaks, host_capacity, peak_resident_bytes,
};
pub use plan::{Advice, DryRun, Plan, precision_label};
pub use pretrained::{Pretrained, computes_in};
pub use profile::Breakdown;
pub use setup::training_sample;
pub use trainer::Trainer;

/// The first of `name(1)`, `name(2)` and so on that does not exist.
fn unused_path(name: impl Fn(u64) -> std::path::PathBuf) -> std::path::PathBuf {
    (1..=u64::MAX).map(name).find(|path| !path.exists()).expect("a folder is finite")
}

/// Finds an unwritable folder now, and not when there is work to lose.
fn check_writable(folder: &std::path::Path) -> Result<(), Error> {
    let probe = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
    probe.map(drop).map_err(Error::writing(folder))
}
