//! Telling divergence from the odd skipped step, and rolling back from it.

use std::ops::Range;

use super::step::Step;
use super::{Logs, Session};
use crate::checkpoint::{Checkpoint, Needs, Position, Spike};
use crate::trainer::Weights;
use crate::{Error, Pretrained, Trainer};

impl Session {
    /// Follows a step in which the gradient of `parameter`, and maybe later ones, overflowed.
    pub(super) fn judge_skip(
        &mut self,
        trainer: &Trainer,
        Step { micro_batches, is_at_floor, blank, .. }: Step,
        parameter: &str,
        loss_scale: f64,
    ) -> Result<(), Error> {
        let (step, skipped) = (self.at.step, self.at.skips_in_a_row);
        let overflow = format!("the gradient of `{parameter}` is not finite");
        let ends_here = step >= self.run.steps.train || self.exits_at(step);
        let is_hopeless = is_at_floor || skipped >= self.run.divergence.max_skips;
        if !(is_hopeless || ends_here && !self.is_loss_finite) {
            self.note(format!("step {step} skipped: {overflow} at loss scale {loss_scale}"));
            return Ok(());
        }
        let count = self.run.batch.accumulation as u64;
        let own = trainer.diagnose(step, &micro_batches, blank)?;
        let faults = self.team.gather(&own.map(|(index, fault)| (index, fault.to_string())));
        let cause = match faults.into_iter().flatten().min_by_key(|(index, _)| *index) {
            Some((index, fault)) => {
                let Range { start, end } = self.samples.indices((step - 1) * count + index);
                format!(
                    "the first values that are not finite are {fault}, in micro batch {} of \
                     {count} (samples {start} to {})",
                    index + 1,
                    end - 1,
                )
            }
            // Its squares overflow only with the loss scale, or the device gave other bits.
            None => overflow,
        };
        Err(Error::Diverged { step, skipped, loss_scale, cause })
    }

    /// Goes back to a checkpoint after `error`, if that is a divergence and the config allows it.
    pub(super) fn roll_back(&mut self, error: Error) -> Result<Trainer, Error> {
        // The update that may have done the harm, and the last step to pass over.
        let (last_update, step) = match error {
            Error::Diverged { step, skipped, .. } => (step.saturating_sub(skipped.into()), step),
            Error::NonFiniteResult { step, .. } => (step, step),
            Error::BlewUp { step, first_step, .. } => {
                (first_step.saturating_sub(1), first_step.min(step))
            }
            _ => return Err(error),
        };
        let (allowed, done) = (self.run.divergence.rollbacks as usize, self.at.passed_over.len());
        let saved = self.saver.as_ref().and_then(|saver| Some((saver.root(), saver.newest()?)));
        let Some((root, newest)) = saved.filter(|_| done < allowed) else {
            return Err(error);
        };
        // The last update may be what broke the weights, so a checkpoint from before it is best.
        let first = (last_update.saturating_sub(self.run.divergence.steps_before) + 1).min(step);
        let needs = if self.began_afresh() { Needs::Weights } else { Needs::All };
        let steps = [first, last_update.saturating_sub(1), newest];
        let found = Checkpoint::to_roll_back_to(root, steps, needs).unwrap_or_else(|cause| {
            self.note(format!("warning: there is no rolling back: {cause}"));
            None
        });
        let seen = format!("{:?}", found.as_ref().map(|it| it.position().step));
        if let Err(cause) = self.team.check_same("checkpoint", seen) {
            self.note(format!("warning: there is no rolling back: {cause}"));
            return Err(error);
        }
        let Some(checkpoint) = found.filter(|it| it.position().step < step) else {
            return Err(error);
        };

        let target = checkpoint.position().step;
        let bad = first.max(target + 1)..=step;
        self.note(format!("warning: {error}"));
        checkpoint.notes.iter().for_each(|note| self.note(note.clone()));
        self.note(format!(
            "rollback {} of {allowed}: going back to {}, to pass over steps {} to {step}",
            done + 1,
            checkpoint.folder.display(),
            bad.start(),
        ));
        self.at.passed_over.push(bad);
        self.go_back_to(checkpoint)
    }

    fn go_back_to(&mut self, checkpoint: Checkpoint) -> Result<Trainer, Error> {
        let weights = Pretrained::from_checkpoint(checkpoint.clone());
        let mut trainer =
            Trainer::load_again(&self.run, Weights::Own(&weights), &self.team, &self.device)?;
        let position = checkpoint.position();
        if !(self.began_afresh() && position.step <= self.first_step) {
            trainer.optimizer = checkpoint.restore(trainer.optimizer)?;
        }
        self.saver.iter_mut().for_each(|saver| saver.go_on_from(&checkpoint));
        self.at = Position { passed_over: self.at.passed_over.clone(), ..position.clone() };
        self.is_loss_finite = true;
        let notes;
        (self.logs, notes) = Logs::open(&self.run, weights.vocab(), position.step, &self.team)?;
        notes.into_iter().for_each(|note| self.note(note));
        Ok(trainer)
    }

    /// Whether `no_load_optim` has disowned the state in the checkpoints from before this process.
    fn began_afresh(&self) -> bool {
        self.run.start.resume.as_ref().is_some_and(|resume| !resume.optimizer)
    }

    /// After `error`, if that is a divergence, leaves the last healthy checkpoint as the newest.
    pub(super) fn withdraw_diverged(&mut self, error: &Error) {
        let first_step = match (error, self.at.spike) {
            (&Error::BlewUp { first_step, .. }, _) => first_step,
            (Error::Diverged { .. } | Error::NonFiniteResult { .. }, Some(spike)) => {
                spike.first_step
            }
            (Error::NonFiniteResult { step, .. }, None) => step + 1,
            (Error::NothingTrained { .. }, _) => self.first_step + 1,
            _ => return,
        };
        let mut healthy = Spike { first_step, excess: 0.0 }.last_healthy();
        // It was in good standing when it was saved, and the harm may lie in one bad batch.
        if first_step > self.first_step {
            healthy = healthy.max(self.first_step);
        }
        let saver = self.saver.as_mut();
        match saver.map_or(Ok(Vec::new()), |saver| saver.withdraw_after(healthy)) {
            Ok(moved) => moved.iter().for_each(|folder| {
                self.note(format!("set aside {}, whose weights are in doubt", folder.display()));
            }),
            Err(cause) => self.note(format!("warning: {cause}")),
        }
    }

    /// Moves past the next step and those that follow it, if a rollback has marked them as bad.
    pub(super) fn pass_over(&mut self) -> bool {
        let next = self.at.step + 1;
        let Some(bad) = self.at.passed_over.iter().find(|bad| bad.contains(&next)) else {
            return false;
        };
        self.at.step = self.run.steps.train.min(*bad.end());
        self.at.skips_in_a_row = 0;
        self.logs.metrics.pass_over();
        self.note(format!("passed over steps {next} to {}", self.at.step));
        true
    }
}
