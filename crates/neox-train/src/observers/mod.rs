//! All that a run does beside taking steps.

mod evaluation;
mod folder;
mod logging;
mod monitoring;
mod observer;
mod parameter_figures;
mod profiling;
mod saving;
mod watchdog;

pub(crate) use evaluation::Evaluation;
pub(crate) use logging::Logging;
pub(crate) use monitoring::Monitoring;
pub(crate) use observer::{Observer, Pause, Taken};
pub(crate) use profiling::Profiling;
pub(crate) use saving::Saving;
pub(crate) use watchdog::Watchdog;
