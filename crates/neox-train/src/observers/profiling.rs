//! Reports what the profiler has measured: times in the log, the trace, and memory in `run.json`.

use neox_metrics::{RunFile, WriteError};

use super::{Observer, Outcome, Pause, Taken};
use crate::learner::Model;
use crate::session::Session;
use crate::{Error, Event};

pub(crate) struct Profiling(pub RunFile);

impl Observer for Profiling {
    fn after_step(&mut self, session: &mut Session, model: &Model, _: &Taken) -> Outcome {
        let is_early = model.profiler().meter.is_early();
        if is_early { session.groups.agree(self.write_memory(session, model)) } else { Ok(()) }
    }

    fn after_pause(&mut self, session: &mut Session, model: &Model, pause: Pause) -> Outcome {
        let ends_trace = model.profiler().is_at_end_of_trace();
        if (pause.ends() || pause.logs || ends_trace)
            && let Some(breakdown) = model.profiler().take_line()
        {
            session.emit(Event::Breakdown(breakdown));
        }
        if ends_trace {
            let written = write_trace(session, model);
            session.groups.agree(written)?;
        }
        Ok(())
    }

    /// A run that ends or fails among the profiled steps leaves a trace of those it took.
    fn at_end(&mut self, session: &mut Session, model: &Model, _: Option<&Error>) -> Outcome {
        Ok(write_trace(session, model).and(self.write_memory(session, model))?)
    }
}

impl Profiling {
    fn write_memory(&mut self, session: &Session, model: &Model) -> Result<(), WriteError> {
        let mut profiler = model.profiler();
        let (held, folder) = (profiler.peak.update(), session.run.log_dir.as_ref());
        let measured = profiler.meter.so_far(held).filter(|_| session.groups.leads());
        let Some((folder, (memory, phases))) = folder.zip(measured) else { return Ok(()) };
        (self.0.measured, self.0.phase_peak_bytes) = (Some(memory), Some(phases.clone()));
        self.0.write(folder)
    }
}

fn write_trace(session: &mut Session, model: &Model) -> Result<(), WriteError> {
    if session.groups.leads()
        && let Some(path) = model.profiler().write_trace()?
    {
        session.note(format!("wrote {}, which Perfetto opens", path.display()));
    }
    Ok(())
}
