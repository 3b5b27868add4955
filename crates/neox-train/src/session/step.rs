//! One training step, and what is recorded of it.

use std::time::Instant;

use burn::data::dataset::DatasetError;
use burn_lowbit::{GradientSums, StepOutcome, StepReport};
use neox_model::TokenBatch;

use super::{Session, unreadable};
use crate::profile::Phase;
use crate::tensorboard::parameter_figures;
use crate::{Error, Event, Split, StepRecord, Trainer};

/// A step from the reading of its samples on.
pub(super) struct Step {
    started: Instant,
    pub micro_batches: Vec<TokenBatch>,
    /// The inputs that all replicas pass through the model.
    tokens: f64,
    lr: f64,
    /// Whether an overflow would call for a loss scale below the minimum.
    pub is_at_floor: bool,
    /// Empty sums with its loss scale, which an overflow moves.
    pub blank: GradientSums,
}

impl Session {
    pub(super) fn begin_step(
        &mut self,
        trainer: &Trainer,
        batches: impl Iterator<Item = Result<TokenBatch, DatasetError>>,
    ) -> Result<Step, Error> {
        let (started, count) = (Instant::now(), self.run.own_micro_batches());
        self.profiler.begin_step(self.at.step + 1);
        self.profiler.enter(Phase::Data);
        let read = batches.take(count).collect::<Result<_, _>>().map_err(unreadable);
        let (micro_batches, optimizer): (Vec<_>, _) = (self.team.agree(read)?, &trainer.optimizer);
        let inputs = micro_batches.iter().map(|it: &TokenBatch| it.inputs.shape().num_elements());
        Ok(Step {
            started,
            tokens: self.team.replicas.sum_numbers(&[inputs.sum::<usize>() as f64])[0],
            lr: self.run.schedule.rate(optimizer.updates()),
            is_at_floor: optimizer.scaler().is_at_floor(),
            blank: trainer.empty_sums(&micro_batches),
            micro_batches,
        })
    }

    pub(super) fn gradients(
        &mut self,
        trainer: &Trainer,
        step: &Step,
    ) -> Result<GradientSums, Error> {
        let number = self.at.step + 1;
        let enter = |pass| self.profiler.enter(Phase::Model(pass));
        let mut gradients = trainer.gradients_with(number, &step.micro_batches, enter);
        self.profiler.enter(Phase::Optimizer);
        if let Some(wanted) = &self.run.tensorboard {
            let figures = parameter_figures(wanted, trainer, &mut gradients)?;
            if !figures.is_empty() {
                let board = self.logs.board.as_mut();
                self.team.agree(board.map_or(Ok(()), |it| it.write(number, figures)))?;
            }
        }
        Ok(gradients)
    }

    pub(super) fn update(
        &mut self,
        trainer: Trainer,
        step: &Step,
        gradients: GradientSums,
    ) -> Result<(Trainer, StepReport), Error> {
        let (trainer, report) = trainer.update(step.lr, gradients)?;
        self.profiler.leave()?;
        self.at.step += 1;
        self.at.skips_in_a_row = match report.outcome {
            StepOutcome::Applied { .. } => 0,
            StepOutcome::Skipped { .. } => self.at.skips_in_a_row.saturating_add(1),
        };
        self.is_loss_finite = report.loss.is_finite();
        Ok((trainer, report))
    }

    pub(super) fn end_step(
        &mut self,
        trainer: &Trainer,
        step: Step,
        report: &StepReport,
    ) -> Result<StepRecord, Error> {
        let (grad_norm, overflow) = match &report.outcome {
            &StepOutcome::Applied { gradient_norm, copied } => {
                debug_assert_eq!(copied, 0, "something still refers to the weights or the state");
                (Some(gradient_norm), None)
            }
            StepOutcome::Skipped { parameter } => (None, Some(parameter)),
        };
        let (elapsed, optimizer) = (step.started.elapsed(), &trainer.optimizer);
        let record = StepRecord {
            step: self.at.step,
            loss: report.loss,
            lr: step.lr,
            loss_scale: report.loss_scale,
            grad_norm,
            skipped: overflow.is_some(),
            tokens_per_s: step.tokens / elapsed.as_secs_f64(),
            peak_bytes: self.memory.update(),
            elapsed,
            next_lr: self.run.schedule.rate(optimizer.updates()),
            next_loss_scale: optimizer.scaler().scale(),
            valid_loss_before: self.logs.metrics.evaluation(Split::Valid),
        };
        let logged = self.log_step(trainer, &record, report);
        self.team.agree(logged)?;
        if let Some(parameter) = overflow {
            self.judge_skip(trainer, step, parameter, report.loss_scale)?;
        }
        // Old checkpoints go only once the newest has given a finite loss, or the run ends well.
        if self.is_loss_finite {
            self.prune()?;
        }
        Ok(record)
    }

    fn log_step(
        &mut self,
        trainer: &Trainer,
        record: &StepRecord,
        report: &StepReport,
    ) -> Result<(), Error> {
        let memory = self.profiler.meter.end_step(trainer, record.peak_bytes);
        self.logs.metrics.record_step(record, memory, self.profiler.take_row())?;
        if self.profiler.meter.is_early() {
            self.write_memory()?;
        }
        self.logs.board.iter_mut().try_for_each(|board| board.record_step(record))?;
        self.emit(Event::Step(record.clone()));
        for warning in self.logs.record_precision(&self.run, record.step, report)? {
            self.note(warning);
        }
        Ok(())
    }
}
