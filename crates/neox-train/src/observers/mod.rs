//! All that a run does beside taking steps, and the moments at which it does so.

mod early_stopping;
mod evaluation;
mod folder;
mod logging;
mod monitoring;
mod profiling;
mod saving;
mod watchdog;

use burn_lowbit::StepReport;
use neox_metrics::StepRow;

use crate::Error;
use crate::learner::Model;
use crate::loader::Step;
use crate::session::Session;

pub(crate) use early_stopping::EarlyStopping;
pub(crate) use evaluation::Evaluation;
pub(crate) use logging::Logging;
pub(crate) use monitoring::Monitoring;
pub(crate) use profiling::Profiling;
pub(crate) use saving::Saving;
pub(crate) use watchdog::Watchdog;

type Outcome = Result<(), Error>;

/// Every rank has the same observers, which must take the same path. An error ends the run, or rolls
/// it back.
#[expect(unused_variables)]
pub(crate) trait Observer: Send {
    fn before_step(&mut self, session: &mut Session, model: &Model, step: &Step) -> Outcome {
        Ok(())
    }

    fn after_step(&mut self, session: &mut Session, model: &Model, taken: &Taken) -> Outcome {
        Ok(())
    }

    /// The weights rest: between two steps, before the first or after the last.
    fn at_pause(&mut self, session: &mut Session, model: &Model, pause: Pause) -> Outcome {
        Ok(())
    }

    /// Any evaluation is on record, and it is known whether the run stops.
    fn after_pause(&mut self, session: &mut Session, model: &Model, pause: Pause) -> Outcome {
        Ok(())
    }

    /// The run is over, well or with a `failure`. Other ranks may be gone.
    fn at_end(&mut self, session: &mut Session, model: &Model, failure: Option<&Error>) -> Outcome {
        Ok(())
    }
}

/// A step that has been applied or skipped.
pub(crate) struct Taken {
    pub step: Step,
    pub row: StepRow,
    pub report: StepReport,
}

/// What is due after a step.
#[derive(Clone, Copy)]
pub(crate) struct Pause {
    /// Whether a step has been taken since the run began, resumed or rolled back.
    pub has_stepped: bool,
    pub is_last: bool,
    /// By `exit_interval`.
    pub exits: bool,
    pub validates: bool,
    pub logs: bool,
    /// By a signal, or from the dashboard.
    pub stops: bool,
}

impl Pause {
    pub fn ends(self) -> bool {
        self.is_last || self.exits || self.stops
    }
}
