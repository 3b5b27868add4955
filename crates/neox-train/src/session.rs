//! The training loop: step, log, save, evaluate.

use std::time::Instant;

use burn::module::Module;
use burn::tensor::Tensor;
use burn_lowbit::StepOutcome;
use indicatif::ProgressBar;
use neox_config::Run;
use neox_model::TokenBatch;

use crate::checkpoint::Saver;
use crate::learner::Loader;
use crate::memory::PeakMemory;
use crate::metrics::Metrics;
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
    pub memory: PeakMemory,
    pub bar: ProgressBar,
    pub observer: Box<dyn FnMut(Event) + Send>,
}

impl Session {
    /// `after_step` sees each step, and returns whether to stop early.
    pub fn train(
        mut self,
        mut trainer: Trainer,
        train: &Loader,
        valid: &Loader,
        mut after_step: impl FnMut(StepRecord) -> bool,
    ) -> Result<Trainer, Error> {
        let (steps, first) = (self.run.steps, self.step);
        let mut interrupted = false;
        // A resumed run enters here too, in case it had died between saving and evaluating.
        loop {
            let exits = self.step > first
                && steps.exit_interval.is_some_and(|every| self.step.is_multiple_of(every));
            let last = self.step >= steps.train;
            if last || exits || interrupted || self.run.checkpoints.is_due(self.step) {
                self.save(&trainer)?;
            }
            if last {
                self.evaluate(&trainer, Split::Valid, valid, true)?;
                self.evaluate(&trainer, Split::Test, &self.test.clone(), true)?;
                return Ok(trainer);
            }
            if self.step > 0 && self.step.is_multiple_of(steps.eval_interval) {
                self.evaluate(&trainer, Split::Valid, valid, false)?;
            }
            if exits || interrupted {
                self.emit(Event::Note(format!("stopped at step {} of {}", self.step, steps.train)));
                return Ok(trainer);
            }
            let record;
            (trainer, record) = self.take_step(trainer, train)?;
            interrupted = after_step(record);
        }
    }

    fn take_step(
        &mut self,
        trainer: Trainer,
        train: &Loader,
    ) -> Result<(Trainer, StepRecord), Error> {
        let started = Instant::now();
        let batch = self.run.batch;
        let first = self.step as usize * batch.accumulation;
        let micro_batches: Vec<TokenBatch> = train
            .slice(first, first + batch.accumulation)
            .iter()
            .collect::<Result<_, _>>()
            .map_err(unreadable)?;
        self.step += 1;

        let lr = self.run.schedule.rate(trainer.optimizer.updates());
        let at_floor = trainer.optimizer.scaler().is_at_floor();
        let gradients = trainer.gradients(self.step, &micro_batches);
        let (trainer, report) = trainer.update(lr, gradients)?;

        let (grad_norm, overflow) = match report.outcome {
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
        };
        self.metrics.record_step(&record)?;
        self.emit(Event::Step(record.clone()));

        self.skips_in_a_row =
            if record.skipped { self.skips_in_a_row.saturating_add(1) } else { 0 };
        if let Some(parameter) = overflow {
            let (step, skipped, loss_scale) = (self.step, self.skips_in_a_row, report.loss_scale);
            if at_floor || skipped >= MAX_SKIPS_IN_A_ROW {
                return Err(Error::Diverged { step, parameter, skipped, loss_scale });
            }
            let cause =
                format!("the gradient of `{parameter}` is not finite at loss scale {loss_scale}");
            self.emit(Event::Note(format!("step {step} skipped: {cause}")));
        }
        Ok((trainer, record))
    }

    fn save(&mut self, trainer: &Trainer) -> Result<(), Error> {
        if let Some(saver) = &self.saver
            && self.saved_step != Some(self.step)
        {
            let folder = saver.save(trainer, self.step, self.skips_in_a_row)?;
            self.saved_step = Some(self.step);
            self.emit(Event::Note(format!("saved {}", folder.display())));
        }
        Ok(())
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
        let loss = match self.metrics.evaluation(split) {
            Some(recorded) => recorded,
            None => {
                // Each validation carries on where the one before it stopped.
                let earlier = match split {
                    Split::Valid => {
                        self.step.min(self.run.steps.train).saturating_sub(1)
                            / self.run.steps.eval_interval
                    }
                    Split::Test => 0,
                };
                let count = self.run.steps.eval_batches as usize * self.run.batch.accumulation;
                let first = earlier as usize * count;
                let loss = self.mean_loss(trainer, &data.slice(first, first + count))?;
                self.metrics.record_evaluation(self.step, split, loss)?;
                loss
            }
        };
        self.emit(Event::Evaluation(Evaluation { step: self.step, split, loss, at_end }));
        Ok(())
    }

    fn mean_loss(&self, trainer: &Trainer, data: &Loader) -> Result<f64, Error> {
        let (model, mut total) = (trainer.model.valid(), 0.0);
        for (batch, done) in data.iter().zip(0..) {
            self.bar.set_prefix(format!("evaluating {done}/{}  ", data.num_items()));
            let loss: Tensor<1> = model.loss(&batch.map_err(unreadable)?, None);
            total += loss
                .try_into_scalar::<f64>()
                .map_err(|error| burn_lowbit::Error::Device(error.to_string()))?;
        }
        self.bar.set_prefix("");
        Ok(total / data.num_items() as f64)
    }

    fn emit(&mut self, event: Event) {
        self.bar.suspend(|| (self.observer)(event));
    }
}

fn unreadable(error: impl ToString) -> Error {
    Error::Sample(error.to_string())
}
