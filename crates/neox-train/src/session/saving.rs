//! When a run saves, and what it does about a disk that is filling up.

use super::Session;
use crate::checkpoint::{Room, Saver};
use crate::profile::Phase;
use crate::{Error, Trainer};

impl Session {
    pub(super) fn is_save_due(&self) -> bool {
        self.saver.as_ref().is_some_and(|saver| {
            let has_no_way_back = self.run.divergence.rollbacks > 0 && saver.newest().is_none();
            self.run.checkpoints.is_due(self.at.step) || has_no_way_back || saver.is_overdue()
        })
    }

    /// Weights whose loss is not finite are worth less than the checkpoint before them, and are
    /// not saved.
    pub(super) fn save(&mut self, trainer: &Trainer) -> Result<(), Error> {
        let Some(saver) = &mut self.saver else {
            return Ok(());
        };
        if !self.is_loss_finite || saver.newest() == Some(self.at.step) {
            return Ok(());
        }
        self.profiler.enter(Phase::Saving);
        // The logs may be on another disk, whose fault must not cost the checkpoint.
        let synced = self.logs.sync();
        let saved = saver.save(trainer, &self.at);
        self.has_failed_to_save = saved.is_err();
        let folder = saved?;
        self.profiler.leave()?;
        self.note(format!("saved {}", folder.display()));
        self.team.agree(synced)
    }

    /// Saves what the run has learnt since step `first`, if `error` leaves that intact.
    pub(super) fn rescue(&mut self, trainer: &Trainer, first: u64, error: &Error) {
        if error.spares_the_model()
            && self.at.step > first
            && !self.has_failed_to_save
            && let Err(second) = self.save(trainer)
        {
            self.note(format!("warning: {second}"));
        }
    }

    pub(super) fn prune(&mut self) -> Result<(), Error> {
        self.saver.as_mut().map_or(Ok(()), Saver::prune)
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
}
