//! Going back to a checkpoint after a divergence, and passing over the steps that led to it.

use neox_store::{Checkpoint, Needs, Position, Pretrained, Spike};

use crate::learner::Model;
use crate::session::Session;
use crate::trainer::Weights;
use crate::{Error, Trainer};

impl Session {
    /// Goes back to a checkpoint after `error`, if that is a divergence and the config allows it.
    pub fn roll_back(&mut self, model: &Model, error: Error) -> Result<(), Error> {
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
        if let Err(cause) = self.groups.check_same("checkpoint", seen) {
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
        // There may be no room for two.
        *model.slot() = None;
        *model.slot() = Some(neox_alloc::frugally(|| self.go_back_to(checkpoint))?);
        Ok(())
    }

    fn go_back_to(&mut self, checkpoint: Checkpoint) -> Result<Trainer, Error> {
        let saved = Pretrained::from_checkpoint(checkpoint.clone());
        let Self { run, vocab, groups, device, .. } = &*self;
        let mut trainer = Trainer::build(run, *vocab, Weights::Own(&saved), groups, device)?;
        let position = checkpoint.position();
        if !(self.began_afresh() && position.step <= self.first_step) {
            trainer.optimizer = checkpoint.restore(trainer.optimizer)?;
        }
        self.saver.iter_mut().for_each(|saver| saver.go_on_from(&checkpoint));
        self.at = Position { passed_over: self.at.passed_over.clone(), ..position.clone() };
        self.is_loss_finite = true;
        self.open_logs()?;
        Ok(trainer)
    }

    /// Whether `no_load_optim` has disowned the state in the checkpoints from before this process.
    fn began_afresh(&self) -> bool {
        self.run.start.resume.as_ref().is_some_and(|resume| !resume.optimizer)
    }

    /// After `error`, if that is a divergence, leaves the last healthy checkpoint as the newest.
    pub fn withdraw_diverged(&mut self, error: &Error) {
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
    pub fn pass_over(&mut self) -> bool {
        let next = self.at.step + 1;
        let Some(bad) = self.at.passed_over.iter().find(|bad| bad.contains(&next)) else {
            return false;
        };
        self.at.step = self.run.steps.train.min(*bad.end());
        self.at.skips_in_a_row = 0;
        self.logs.evaluations.clear();
        self.note(format!("passed over steps {next} to {}", self.at.step));
        true
    }
}
