//! The training loop: step, log, save, evaluate.

use std::time::Instant;

use burn::data::dataset::DatasetError;
use burn::module::Module;
use burn::tensor::Tensor;
use burn_lowbit::{StepOutcome, StepReport};
use indicatif::ProgressBar;
use neox_config::{Run, Steps};
use neox_model::TokenBatch;

use crate::checkpoint::Saver;
use crate::learner::Loader;
use crate::memory::{PeakMemory, RunFile};
use crate::metrics::Metrics;
use crate::precision::PrecisionLog;
use crate::profile::{Phase, Profiler};
use crate::tensorboard::Board;
use crate::{Error, Evaluation, Event, Split, StepRecord, Trainer};

/// Upstream gives up after as many.
const MAX_SKIPS_IN_A_ROW: u32 = 50;

/// A run from its first step in this process to its last.
pub(crate) struct Session {
    pub run: Run,
    /// Steps done, skipped ones included.
    pub step: u64,
    pub skips_in_a_row: u32,
    pub test: Loader,
    pub saver: Option<Saver>,
    /// The step of the newest checkpoint in the `save` folder.
    pub saved_step: Option<u64>,
    pub metrics: Metrics,
    pub precision: PrecisionLog,
    pub board: Option<Board>,
    pub memory: PeakMemory,
    pub run_file: Option<RunFile>,
    pub profiler: Profiler,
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
        after_step: impl FnMut(StepRecord) -> bool,
    ) -> Result<Trainer, Error> {
        let outcome = self.take_steps(trainer, train, valid, after_step);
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
        let (steps, first) = (self.run.steps, self.step);
        let (mut interrupted, mut loss_is_finite) = (false, true);
        let rest = train.slice(first as usize * self.run.batch.accumulation, train.num_items());
        let mut batches = rest.iter();
        // A resumed run enters here too, in case it had died between saving and evaluating.
        loop {
            let stops = interrupted || self.exits_at(self.step) && self.step > first;
            let last = self.step >= steps.train;
            let due = self.run.checkpoints.is_due(self.step)
                || self.saver.as_ref().is_some_and(Saver::is_overdue);
            // Weights whose loss is not finite are worth less than the checkpoint before them.
            if loss_is_finite && (last || stops || due) {
                self.save(&trainer)?;
            }
            if last || self.step > 0 && self.step.is_multiple_of(steps.eval_interval) {
                self.evaluate(&trainer, Split::Valid, valid, last)?;
            }
            if last {
                self.evaluate(&trainer, Split::Test, &self.test.clone(), true)?;
                if trainer.optimizer.updates() == 0 {
                    self.emit(Event::Note(
                        "every step was skipped, so no weight has changed".to_owned(),
                    ));
                }
            } else if stops {
                self.emit(Event::Note(format!("stopped at step {} of {}", self.step, steps.train)));
            }
            let ends_trace = self.profiler.is_at_end_of_trace();
            if (last || stops || ends_trace || self.step.is_multiple_of(steps.log_interval))
                && let Some(breakdown) = self.profiler.take_line()
            {
                self.emit(Event::Breakdown(breakdown));
            }
            if ends_trace {
                self.write_trace()?;
            }
            if last || stops {
                self.prune()?;
                return Ok(trainer);
            }

            let record;
            (trainer, record) = self.take_step(trainer, &mut batches)?;
            loss_is_finite = record.loss.is_finite();
            if loss_is_finite {
                self.prune()?;
            }
            interrupted = after_step(record);
        }
    }

    fn exits_at(&self, step: u64) -> bool {
        self.run.steps.exit_interval.is_some_and(|every| step.is_multiple_of(every))
    }

    fn take_step(
        &mut self,
        trainer: Trainer,
        batches: impl Iterator<Item = Result<TokenBatch, DatasetError>>,
    ) -> Result<(Trainer, StepRecord), Error> {
        let started = Instant::now();
        let batch = self.run.batch;
        self.profiler.begin_step(self.step + 1);
        self.profiler.enter(Phase::Data);
        let micro_batches: Vec<TokenBatch> =
            batches.take(batch.accumulation).collect::<Result<_, _>>().map_err(unreadable)?;
        self.step += 1;

        let lr = self.run.schedule.rate(trainer.optimizer.updates());
        let at_floor = trainer.optimizer.scaler().is_at_floor();
        let enter = |pass| self.profiler.enter(Phase::Model(pass));
        let gradients = trainer.gradients_with(self.step, &micro_batches, enter);
        self.profiler.enter(Phase::Optimizer);
        if let Some(board) = &mut self.board {
            board.record_parameters(self.step, &trainer.model, &gradients)?;
        }
        let (trainer, report) = trainer.update(lr, gradients)?;
        self.profiler.leave()?;

        let (grad_norm, overflow) = match report.outcome.clone() {
            StepOutcome::Applied { gradient_norm, copied } => {
                debug_assert_eq!(copied, 0, "something still refers to the weights or the state");
                (Some(gradient_norm), None)
            }
            StepOutcome::Skipped { parameter } => (None, Some(parameter)),
        };
        let elapsed = started.elapsed();
        let record = StepRecord {
            step: self.step,
            loss: report.loss,
            lr,
            loss_scale: report.loss_scale,
            grad_norm,
            skipped: overflow.is_some(),
            tokens_per_s: (batch.global() * batch.seq_length) as f64 / elapsed.as_secs_f64(),
            peak_bytes: self.memory.update(),
            elapsed,
            next_lr: self.run.schedule.rate(trainer.optimizer.updates()),
            next_loss_scale: trainer.optimizer.scaler().scale(),
            valid_loss_before: self.metrics.evaluation(Split::Valid),
        };
        let memory = self.profiler.meter.end_step(trainer.optimizer.footprint(), record.peak_bytes);
        self.metrics.record_step(&record, memory, self.profiler.take_row())?;
        if self.profiler.meter.is_early() {
            self.write_memory()?;
        }
        self.board.iter_mut().try_for_each(|board| board.record_step(&record))?;
        self.emit(Event::Step(record.clone()));
        self.record_precision(&report)?;

        self.skips_in_a_row =
            if record.skipped { self.skips_in_a_row.saturating_add(1) } else { 0 };
        if let Some(parameter) = overflow {
            let (step, skipped, loss_scale) = (self.step, self.skips_in_a_row, report.loss_scale);
            let ends_here = step >= self.run.steps.train || self.exits_at(step);
            if at_floor || skipped >= MAX_SKIPS_IN_A_ROW || ends_here && !record.loss.is_finite() {
                return Err(Error::Diverged { step, parameter, skipped, loss_scale });
            }
            let cause =
                format!("the gradient of `{parameter}` is not finite at loss scale {loss_scale}");
            self.emit(Event::Note(format!("step {step} skipped: {cause}")));
        }
        Ok((trainer, record))
    }

    fn record_precision(&mut self, report: &StepReport) -> Result<(), Error> {
        if let Some((board, reading)) = self.board.as_mut().zip(report.reading.as_ref()) {
            board.record_precision(self.step, reading)?;
        }
        for warning in self.precision.record(&self.run, self.step, report)? {
            self.emit(Event::Note(warning));
        }
        Ok(())
    }

    fn save(&mut self, trainer: &Trainer) -> Result<(), Error> {
        if let Some(saver) = &mut self.saver
            && self.saved_step != Some(self.step)
        {
            self.profiler.enter(Phase::Saving);
            let folder = saver.save(trainer, self.step, self.skips_in_a_row)?;
            self.profiler.leave()?;
            self.saved_step = Some(self.step);
            self.emit(Event::Note(format!("saved {}", folder.display())));
        }
        Ok(())
    }

    fn write_trace(&mut self) -> Result<(), Error> {
        if let Some(path) = self.profiler.write_trace()? {
            self.emit(Event::Note(format!("wrote {}, which Perfetto opens", path.display())));
        }
        Ok(())
    }

    fn write_memory(&mut self) -> Result<(), Error> {
        match (&mut self.run_file, self.profiler.meter.so_far(self.memory.update())) {
            (Some(file), Some((measured, phases))) => file.record(measured, phases),
            _ => Ok(()),
        }
    }

    /// Old checkpoints go only once the newest has given a finite loss, or the run ends well.
    fn prune(&mut self) -> Result<(), Error> {
        self.saver.as_mut().map_or(Ok(()), Saver::prune)
    }

    fn evaluate(
        &mut self,
        trainer: &Trainer,
        split: Split,
        data: &Loader,
        at_end: bool,
    ) -> Result<(), Error> {
        if data.num_items() == 0 {
            return Ok(());
        }
        if let Some(loss) = self.metrics.evaluation(split) {
            let step = self.step;
            self.emit(Event::Note(format!(
                "the {split} loss at step {step} is on record: {loss:.6}"
            )));
            return Ok(());
        }
        // Each validation carries on where the one before it stopped.
        let Steps { train, eval_interval, eval_batches, .. } = self.run.steps;
        let earlier = match split {
            Split::Valid => self.step.min(train).saturating_sub(1) / eval_interval,
            Split::Test => 0,
        };
        let count = eval_batches as usize * self.run.batch.accumulation;
        let first = earlier as usize * count;
        self.profiler.enter(Phase::Evaluation);
        let loss = self.mean_loss(trainer, &data.slice(first, first + count))?;
        self.profiler.leave()?;
        self.metrics.record_evaluation(self.step, split, loss, self.profiler.take_row())?;
        let evaluation = Evaluation { step: self.step, split, loss, at_end };
        self.board.iter_mut().try_for_each(|board| board.record_evaluation(&evaluation))?;
        self.emit(Event::Evaluation(evaluation));
        if at_end && !loss.is_finite() {
            return Err(Error::NonFiniteResult { step: self.step, split });
        }
        Ok(())
    }

    fn mean_loss(&self, trainer: &Trainer, data: &Loader) -> Result<f64, Error> {
        let (model, mut total, mut targets) = (trainer.model.valid(), 0.0, 0.0);
        for (batch, done) in data.iter().zip(0..) {
            self.bar.set_prefix(format!("eval {done}/{} ", data.num_items()));
            let batch = batch.map_err(unreadable)?;
            let (loss, counted): (Tensor<1>, _) =
                (model.loss(&batch, None), batch.counted() as f64);
            targets += counted;
            total += counted
                * loss
                    .try_into_scalar::<f64>()
                    .map_err(|error| burn_lowbit::Error::Device(error.to_string()))?;
        }
        self.bar.set_prefix("");
        Ok(total / targets)
    }

    fn emit(&mut self, event: Event) {
        self.bar.suspend(|| (self.observer)(event));
    }
}

fn unreadable(error: impl ToString) -> Error {
    Error::Sample(error.to_string())
}
