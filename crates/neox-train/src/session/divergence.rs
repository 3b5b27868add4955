//! Telling divergence from the odd skipped step, and rolling back from it.

use std::ops::Range;

use super::step::Step;
use super::{Logs, Session};
use crate::checkpoint::Checkpoint;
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
        let (step, skipped) = match error {
            Error::Diverged { step, skipped, .. } => (step, u64::from(skipped)),
            Error::NonFiniteResult { step, .. } => (step, 0),
            _ => return Err(error),
        };
        let (allowed, done) = (self.run.divergence.rollbacks as usize, self.at.passed_over.len());
        let newest = self.saver.as_ref().and_then(|saver| saver.newest());
        let (Some(root), Some(newest), true) = (&self.run.checkpoints.save, newest, done < allowed)
        else {
            return Err(error);
        };
        // The last update may be what broke the weights, so a checkpoint from before it is best.
        let last_update = step.saturating_sub(skipped);
        let found = Checkpoint::to_roll_back_to(root, last_update.saturating_sub(1), newest)
            .unwrap_or_else(|cause| {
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
        let first = (last_update.saturating_sub(self.run.divergence.steps_before) + 1).min(step);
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
        trainer.optimizer = checkpoint.restore(trainer.optimizer)?;
        self.saver.iter_mut().for_each(|saver| saver.go_on_from(&checkpoint));
        let position = checkpoint.position();
        (self.at.step, self.at.skips_in_a_row) = (position.step, position.skips_in_a_row);
        self.is_loss_finite = true;
        let notes;
        (self.logs, notes) = Logs::open(&self.run, weights.vocab(), position.step, &self.team)?;
        notes.into_iter().for_each(|note| self.note(note));
        Ok(trainer)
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
