//! When a run saves, which checkpoints it keeps, and what it does about a disk that is filling up.

use std::io;

use super::Session;
use crate::checkpoint::{self, Retention, Room, Saver, Spike};
use crate::profile::Phase;
use crate::{Error, Trainer};

/// How often a save is tried while its folder is being removed under it.
const ATTEMPTS: u32 = 3;

impl Session {
    /// Saves if the schedule, the clock or the loss of the run's folder calls for it.
    pub(super) fn save_if_due(&mut self, trainer: &Trainer, exits: bool) -> Result<(), Error> {
        let is_lost = self.reclaim_folder()?;
        let Some(saver) = &self.saver else {
            return Ok(());
        };
        let (step, settings) = (self.at.step, &self.run.checkpoints);
        let has_no_way_back = self.run.divergence.rollbacks > 0 && saver.newest().is_none();
        if step >= self.run.steps.train || settings.kept_steps.binary_search(&step).is_ok() {
            self.save(trainer, Retention::Permanent)
        } else if exits || settings.is_due(step) || has_no_way_back {
            self.save(trainer, Retention::Recent)
        } else if is_lost || step > self.first_step && saver.is_overdue() {
            self.save(trainer, Retention::Rolling)
        } else {
            Ok(())
        }
    }

    /// Weights whose loss is not finite are worth less than the checkpoint before them, and are
    /// not saved.
    pub(super) fn save(&mut self, trainer: &Trainer, retention: Retention) -> Result<(), Error> {
        if !self.is_loss_finite {
            return Ok(());
        }
        for _ in 1..ATTEMPTS {
            let outcome = self.try_to_save(trainer, retention);
            let is_gone = matches!(
                &outcome,
                Err(Error::Write { cause, .. }) if cause.kind() == io::ErrorKind::NotFound
            );
            if !self.team.any(is_gone) {
                return outcome;
            }
        }
        self.try_to_save(trainer, retention)
    }

    fn try_to_save(&mut self, trainer: &Trainer, retention: Retention) -> Result<(), Error> {
        self.reclaim_folder()?;
        let Some(saver) = &mut self.saver else {
            return Ok(());
        };
        if saver.holds(self.at.step) {
            return saver.retain(self.at.step, retention);
        }
        self.profiler.enter(Phase::Saving);
        // The logs may be on another disk, whose fault must not cost the checkpoint.
        let synced = self.logs.sync();
        let saved = saver.save(trainer, &self.at, retention);
        self.has_failed_to_save = saved.is_err();
        let folder = saved?;
        self.profiler.leave()?;
        self.note(format!("saved {}", folder.display()));
        self.team.agree(synced)
    }

    /// Saves weights whose validation `loss` is the lowest so far, and has their checkpoint record it.
    pub(super) fn keep_if_best(&mut self, trainer: &Trainer, loss: f64) -> Result<(), Error> {
        if self.saver.as_ref().is_some_and(|saver| saver.is_best(loss)) {
            self.save(trainer, Retention::Rolling)?;
        }
        let step = self.at.step;
        let saver = self.saver.as_mut().filter(|saver| saver.newest() == Some(step));
        saver.map_or(Ok(()), |saver| saver.record_loss(step, loss))
    }

    /// Saves what the run has learnt in this process, if `error` leaves that intact.
    pub(super) fn rescue(&mut self, trainer: &Trainer, error: &Error) {
        if error.spares_the_model()
            && self.at.step > self.first_step
            && !self.has_failed_to_save
            && let Err(second) = self.save(trainer, Retention::Recent)
        {
            self.note(format!("warning: {second}"));
        }
    }

    pub(super) fn prune(&mut self) -> Result<(), Error> {
        let healthy = self.at.spike.map(Spike::last_healthy);
        self.saver.as_mut().map_or(Ok(()), |saver| saver.prune(healthy))
    }

    /// Prunes after the last step of a run that has ended well.
    pub(super) fn finish_saving(&mut self) -> Result<(), Error> {
        self.saver.as_mut().map_or(Ok(()), |saver| saver.prune(None).and_then(|()| saver.finish()))
    }

    pub(super) fn watch_disk(&mut self) {
        if let Some(warning) = self.room.as_mut().and_then(Room::warning) {
            self.note(warning);
        }
    }

    /// What the same command would go on from, for the end of a note.
    pub(super) fn last_saved(&self) -> String {
        match self.saver.as_ref().and_then(Saver::newest) {
            Some(step) => format!("the last checkpoint is that of step {step}"),
            None => "nothing has been saved".to_owned(),
        }
    }

    pub(super) fn name_best(&mut self) {
        let saver = self.saver.as_ref().filter(|_| self.team.leads());
        if let Some(best) = saver.and_then(|saver| checkpoint::best(saver.root())) {
            self.note(format!(
                "the best checkpoint is {}, with a validation loss of {:.6}; `--step best` chooses it",
                best.folder.display(),
                best.loss,
            ));
        }
    }
}
