//! What a run records of itself, in the types that both write and read it. docs/files.md states the
//! formats.

mod event_file;
mod files;
mod interval;
mod memory;
mod phase;
mod rewards;
mod row;
mod rows;
mod run_file;
mod tensorboard;
mod terminal_log;
mod trace;
mod upstream_log;

pub use files::{WriteError, check_writable, unused_path};
pub use memory::{MemoryUse, PhasePeaks};
pub use phase::{Breakdown, Phase};
pub use rewards::Rewards;
pub use row::{EvaluationRow, HeldOut, Row, StepRow};
pub use rows::{METRICS, PRECISION, Rows, validation_losses};
pub use run_file::{Alternative, RUN_FILE, RunFile};
pub use tensorboard::Board;
pub use terminal_log::TerminalLog;
pub use trace::Trace;
pub use upstream_log::UpstreamLog;
