//! Reports what the profiler has measured: times in the log, the trace, and memory in `run.json`.

use neox_metrics::{MemoryUse, PhasePeaks, RunFile, WriteError};

use super::{Observer, Outcome, Pause, Taken};
use crate::learner::Model;
use crate::session::Session;
use crate::{Error, Event};

pub(crate) struct Profiling {
    pub file: RunFile,
    /// What the other ranks of a pipeline have measured in the first steps.
    pub of_others: Vec<(MemoryUse, PhasePeaks)>,
}

impl Observer for Profiling {
    fn after_step(&mut self, session: &mut Session, model: &Model, _: &Taken) -> Outcome {
        if !model.profiler().meter.is_early() {
            return Ok(());
        }
        let all = session.groups.pipeline.gather(&measured(model));
        self.of_others = all.into_iter().skip(1).flatten().collect();
        session.groups.agree(self.write_memory(session, model))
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
    /// That of the fullest rank, as the plan is.
    fn write_memory(&mut self, session: &Session, model: &Model) -> Result<(), WriteError> {
        let all = measured(model).into_iter().chain(self.of_others.clone());
        let fullest =
            all.max_by_key(|(memory, _)| memory.tensors()).filter(|_| session.groups.leads());
        let Some((folder, (memory, phases))) = session.run.log_dir.as_ref().zip(fullest) else {
            return Ok(());
        };
        (self.file.measured, self.file.phase_peak_bytes) = (Some(memory), Some(phases));
        self.file.write(folder)
    }
}

fn measured(model: &Model) -> Option<(MemoryUse, PhasePeaks)> {
    let mut profiler = model.profiler();
    let held = profiler.peak.update();
    profiler.meter.so_far(held).map(|(memory, phases)| (memory, phases.clone()))
}

fn write_trace(session: &mut Session, model: &Model) -> Result<(), WriteError> {
    if session.groups.leads()
        && let Some(path) = model.profiler().write_trace()?
    {
        session.note(format!("wrote {}, which Perfetto opens", path.display()));
    }
    Ok(())
}
