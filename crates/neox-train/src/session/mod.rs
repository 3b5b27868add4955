//! The training loop: step, log, save, evaluate.

mod divergence;
mod evaluation;
mod folder;
mod logs;
mod saving;
mod spike;
mod step;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use burn::tensor::Device;
use indicatif::ProgressBar;
use neox_config::Run;
use neox_data::MicroBatches;

use crate::checkpoint::{Position, Retention, Room, Saver};
use crate::learner::Loader;
use crate::lock::Locks;
use crate::memory::{PeakMemory, RunFile};
use crate::profile::Profiler;
use crate::team::Team;
use crate::{Error, Event, Split, StepRecord, Trainer};
pub(crate) use logs::Logs;

/// A run from its first step in this process to its last.
pub(crate) struct Session {
    pub run: Run,
    pub team: Team,
    pub device: Device,
    /// The rows of the model's token table.
    pub vocab: usize,
    /// The steps that were done before this process.
    pub first_step: u64,
    pub at: Position,
    /// Whether that of the last step was.
    pub is_loss_finite: bool,
    /// The training samples, to name those of a bad batch.
    pub samples: Arc<MicroBatches>,
    pub test: Loader,
    pub saver: Option<Saver>,
    pub locks: Locks,
    pub has_failed_to_save: bool,
    pub room: Option<Room>,
    pub logs: Logs,
    pub memory: PeakMemory,
    pub run_file: Option<RunFile>,
    pub profiler: Profiler,
    pub stop: Arc<AtomicBool>,
    pub bar: ProgressBar,
    pub observer: Box<dyn FnMut(Event) + Send>,
}

impl Session {
    /// `after_step` sees each step, and returns whether to stop early.
    pub fn train(
        mut self,
        trainer: Trainer,
        train: &Loader,
        valid: &Loader,
        mut after_step: impl FnMut(StepRecord) -> bool,
    ) -> Result<Trainer, Error> {
        let mut next = Ok(trainer);
        let outcome = loop {
            match next.map(|trainer| self.take_steps(trainer, train, valid, &mut after_step)) {
                Ok(Ok(trainer)) => break Ok(trainer),
                Ok(Err(error)) => next = self.roll_back(error),
                Err(error) => break Err(error),
            }
        };
        if let (Err(error), Some(_)) = (&outcome, &self.saver) {
            self.withdraw_diverged(error);
            self.note(self.last_saved());
        }
        self.name_best();
        // A run that ends or fails among the profiled steps leaves a trace of those it took.
        let traced = self.write_trace().and(self.write_memory());
        outcome.and_then(|trainer| traced.map(|()| trainer))
    }

    fn take_steps(
        &mut self,
        mut trainer: Trainer,
        train: &Loader,
        valid: &Loader,
        mut after_step: impl FnMut(StepRecord) -> bool,
    ) -> Result<Trainer, Error> {
        let (first, steps) = (self.at.step, self.run.steps.train);
        // Each pass takes the steps up to the next that are to be passed over.
        let error = 'run: loop {
            let done = self.at.step.min(steps) as usize;
            let rest = train.slice(done * self.run.own_micro_batches(), train.num_items());
            let mut batches = rest.iter();
            loop {
                match self.between_steps(&trainer, valid, first) {
                    Ok(true) => return Ok(trainer),
                    Ok(false) if self.pass_over() => break,
                    Ok(false) => {}
                    Err(error) => break 'run error,
                }
                let begun = self.begin_step(&trainer, &mut batches).and_then(|step| {
                    self.gradients(&trainer, &step).map(|gradients| (step, gradients))
                });
                let (step, gradients) = match begun {
                    Ok(begun) => begun,
                    Err(error) => break 'run error,
                };
                let is_first = trainer.optimizer.updates() == 0;
                let report;
                (trainer, report) = self.update(trainer, &step, gradients)?;
                self.watch_loss(report.loss, is_first);
                match self.end_step(&trainer, step, &report).map(&mut after_step) {
                    Ok(true) => self.stop.store(true, Ordering::Relaxed),
                    Ok(false) => {}
                    Err(error) => break 'run error,
                }
            }
        };
        self.rescue(&trainer, &error);
        Err(error)
    }

    /// Saves, evaluates and reports as is due, and returns whether the run ends here. A run that
    /// resumes at step `first` comes here too, in case it had died between saving and evaluating.
    fn between_steps(
        &mut self,
        trainer: &Trainer,
        valid: &Loader,
        first: u64,
    ) -> Result<bool, Error> {
        let (step, steps) = (self.at.step, self.run.steps);
        let (last, exits) = (step >= steps.train, step > first && self.exits_at(step));
        self.check_spike()?;
        let has_tried = step > first || u64::from(self.at.skips_in_a_row) >= step;
        if last && has_tried && trainer.optimizer.updates() == 0 {
            return Err(Error::NothingTrained { loss_scale: trainer.optimizer.scaler().scale() });
        }
        self.save_if_due(trainer, exits)?;
        if last || step > 0 && step.is_multiple_of(steps.eval_interval) {
            self.evaluate(trainer, Split::Valid, valid, last)?;
            if let Some(loss) = self.held_out_loss(Split::Valid) {
                self.keep_if_best(trainer, loss)?;
            }
        }
        if last {
            self.evaluate(trainer, Split::Test, &self.test.clone(), true)?;
        }
        let stops = self.is_asked_to_stop();
        if stops && step > first {
            self.save(trainer, Retention::Recent)?;
        }
        if stops || exits && !last {
            self.note(format!("stopped at step {step} of {}; {}", steps.train, self.last_saved()));
        } else if last {
            self.check_result(
                self.held_out_loss(Split::Valid).or(self.held_out_loss(Split::Test)),
            )?;
        }

        let (ends, logs) = (last || exits || stops, step.is_multiple_of(steps.log_interval));
        let ends_trace = self.profiler.is_at_end_of_trace();
        if (ends || ends_trace || logs)
            && let Some(breakdown) = self.profiler.take_line()
        {
            self.emit(Event::Breakdown(breakdown));
        }
        if ends_trace {
            let written = self.write_trace();
            self.team.agree(written)?;
        }
        if last && !stops {
            self.finish_saving()?;
        } else if ends && self.is_loss_finite {
            self.prune()?;
        } else if logs {
            self.watch_disk();
        }
        Ok(ends)
    }

    /// The finite loss on `split` at this step, if there is one. Only the leader has it on record.
    fn held_out_loss(&self, split: Split) -> Option<f64> {
        self.team.gather(&self.logs.metrics.evaluation(split).filter(|loss| loss.is_finite()))[0]
    }

    fn exits_at(&self, step: u64) -> bool {
        self.run.steps.exit_interval.is_some_and(|every| step.is_multiple_of(every))
    }

    fn is_asked_to_stop(&self) -> bool {
        self.team.any(self.stop.load(Ordering::Relaxed))
    }

    fn write_trace(&mut self) -> Result<(), Error> {
        if self.team.leads()
            && let Some(path) = self.profiler.write_trace()?
        {
            self.note(format!("wrote {}, which Perfetto opens", path.display()));
        }
        Ok(())
    }

    fn write_memory(&mut self) -> Result<(), Error> {
        match (&mut self.run_file, self.profiler.meter.so_far(self.memory.update())) {
            (Some(file), Some((measured, phases))) => file.record(measured, phases),
            _ => Ok(()),
        }
    }

    fn note(&mut self, text: String) {
        self.emit(Event::Note(text));
    }

    fn emit(&mut self, event: Event) {
        self.bar.suspend(|| (self.observer)(event));
    }
}

fn unreadable(error: impl ToString) -> Error {
    Error::Sample(error.to_string())
}
