//! When a run saves, which checkpoints it keeps, and what it does about a disk that is filling up.

use std::io;
use std::time::{Duration, Instant};

use neox_metrics::{HeldOut, Phase};
use neox_store::{Locks, Retention, Room, Saver, Spike, best_checkpoint};

use super::{Observer, Outcome, Pause, Taken, folder};
use crate::Error;
use crate::learner::Model;
use crate::session::Session;

/// How often a save is tried while its folder is being removed under it.
const ATTEMPTS: u32 = 3;
/// The pause before a rolling save is at least this many times what the last save took.
const PAUSE_PER_SAVE: u32 = 50;

pub(crate) struct Saving {
    locks: Locks,
    room: Option<Room>,
    /// Whether its folder stands for its best checkpoint, and not its newest.
    is_fine_tune: bool,
    has_failed: bool,
    has_finished: bool,
    /// When the last save ended, and what it took.
    last: (Instant, Duration),
}

impl Observer for Saving {
    /// Old checkpoints go only once the newest has given a finite loss, or the run ends well.
    fn after_step(&mut self, session: &mut Session, _: &Model, _: &Taken) -> Outcome {
        prune(session)
    }

    /// Saves if the schedule, the clock or the loss of the run's folder calls for it.
    fn at_pause(&mut self, session: &mut Session, model: &Model, pause: Pause) -> Outcome {
        let is_lost = self.reclaim_folder(session)?;
        let Some(saver) = &session.saver else {
            return Ok(());
        };
        let (step, settings) = (session.at.step, &session.run.checkpoints);
        let has_no_way_back = session.run.divergence.rollbacks > 0 && saver.newest().is_none();
        let (ended, took) = self.last;
        let is_over =
            |wait: Duration| session.groups.any(ended.elapsed() >= wait.max(PAUSE_PER_SAVE * took));
        if pause.is_last || settings.kept_steps.binary_search(&step).is_ok() {
            self.save(session, model, Retention::Permanent)
        } else if pause.exits || settings.is_due(step) || has_no_way_back {
            self.save(session, model, Retention::Recent)
        } else if is_lost
            || step > session.first_step && settings.rolling_interval.is_some_and(is_over)
        {
            self.save(session, model, Retention::Rolling)
        } else {
            Ok(())
        }
    }

    fn after_pause(&mut self, session: &mut Session, model: &Model, pause: Pause) -> Outcome {
        if pause.validates
            && let Some(loss) = session.held_out_loss(HeldOut::Validation)
        {
            self.keep_if_best(session, model, loss)?;
        }
        if pause.stops && pause.has_stepped {
            self.save(session, model, Retention::Recent)?;
        }
        if pause.is_last && !pause.stops {
            self.has_finished = true;
            let finish = |saver: &mut Saver| saver.prune(None).and_then(|()| saver.finish());
            return session.groups.agree(session.saver.as_mut().map_or(Ok(()), finish));
        } else if pause.ends() {
            let (step, steps) = (session.at.step, session.run.steps.train);
            session.note(format!("stopped at step {step} of {steps}; {}", last_saved(session)));
            return prune(session);
        } else if pause.logs
            && let Some(warning) = self.room.as_mut().and_then(Room::warning)
        {
            session.note(warning);
        }
        Ok(())
    }

    /// Saves what the run has learnt in this process, if its failure leaves that intact.
    fn at_end(&mut self, session: &mut Session, model: &Model, failure: Option<&Error>) -> Outcome {
        if let Some(error) = failure.filter(|_| session.saver.is_some()) {
            let has_learnt = session.at.step > session.first_step && model.slot().is_some();
            if error.spares_the_model()
                && has_learnt
                && !self.has_failed
                && let Err(second) = self.save(session, model, Retention::Recent)
            {
                session.note(format!("warning: {second}"));
            }
            session.withdraw_diverged(error);
            session.note(last_saved(session));
        }
        let saver = session.saver.as_ref().filter(|_| session.groups.leads());
        let root = saver.map(|saver| saver.root().to_owned());
        if let Some(best) = root.as_deref().and_then(best_checkpoint) {
            let (folder, loss) = (best.folder.display(), best.loss);
            let choice = if self.is_fine_tune { "" } else { "; `--step best` chooses it" };
            session.note(format!(
                "the best checkpoint is {folder}, with a validation loss of {loss:.6}{choice}"
            ));
        }
        if let Some(run) =
            root.filter(|_| self.is_fine_tune && self.has_finished && failure.is_none())
        {
            let run = run.display();
            session.note(format!(
                "next: neox8 generate {run} --prompt TEXT, or neox8 eval {run} --data FILE"
            ));
        }
        Ok(())
    }
}

impl Saving {
    pub fn new(locks: Locks, room: Option<Room>, is_fine_tune: bool) -> Self {
        Self {
            locks,
            room,
            is_fine_tune,
            has_failed: false,
            has_finished: false,
            last: (Instant::now(), Duration::ZERO),
        }
    }

    /// Weights whose loss is not finite are worth less than the checkpoint before them, and are
    /// not saved.
    fn save(&mut self, session: &mut Session, model: &Model, retention: Retention) -> Outcome {
        if !session.is_loss_finite {
            return Ok(());
        }
        for _ in 1..ATTEMPTS {
            let outcome = self.try_to_save(session, model, retention);
            let is_gone = matches!(&outcome, Err(Error::Write(it)) if it.cause.kind() == io::ErrorKind::NotFound);
            if !session.groups.any(is_gone) {
                return outcome;
            }
        }
        self.try_to_save(session, model, retention)
    }

    fn try_to_save(
        &mut self,
        session: &mut Session,
        model: &Model,
        retention: Retention,
    ) -> Outcome {
        self.reclaim_folder(session)?;
        let Session { saver: Some(saver), groups, at, logs, .. } = session else {
            return Ok(());
        };
        if saver.holds(at.step) {
            return groups.agree(saver.retain(at.step, retention));
        }
        model.profiler().enter(Phase::Saving);
        // A gathered or unpacked tensor fits in few of the gaps that steps leave resident.
        neox_alloc::release_freed_memory();
        // The logs may be on another disk, whose fault must not cost the checkpoint.
        let synced = logs.sync();
        let (trainer, started) = (model.trainer(), Instant::now());
        let saved = groups.agree(saver.save(&trainer.model, &trainer.optimizer, at, retention));
        neox_alloc::release_freed_memory();
        saver.take_notes().into_iter().for_each(|note| session.note(note));
        self.has_failed = saved.is_err();
        let folder = saved?;
        self.last = (Instant::now(), started.elapsed());
        model.profiler().leave()?;
        session.note(format!("saved {}", folder.display()));
        session.groups.agree(synced)
    }

    /// Saves weights whose validation `loss` is the lowest so far, and has their checkpoint record it.
    fn keep_if_best(&mut self, session: &mut Session, model: &Model, loss: f64) -> Outcome {
        if session.saver.as_ref().is_some_and(|saver| saver.is_best(loss)) {
            self.save(session, model, Retention::Rolling)?;
        }
        let step = session.at.step;
        let saver = session.saver.as_mut().filter(|saver| saver.newest() == Some(step));
        session.groups.agree(saver.map_or(Ok(()), |saver| saver.record_loss(step, loss)))
    }

    /// Returns whether it had to.
    fn reclaim_folder(&mut self, session: &mut Session) -> Result<bool, Error> {
        let new = folder::reclaim(session, &mut self.locks)?;
        self.room.iter_mut().zip(&new).for_each(|(room, new)| room.move_to(new));
        Ok(new.is_some())
    }
}

fn prune(session: &mut Session) -> Outcome {
    let healthy = session.at.spike.map(Spike::last_healthy);
    let saver = session.saver.as_mut().filter(|_| session.is_loss_finite);
    saver.map_or(Ok(()), |saver| session.groups.agree(saver.prune(healthy)))
}

/// What the same command would go on from, for the end of a note.
fn last_saved(session: &Session) -> String {
    match session.saver.as_ref().and_then(Saver::newest) {
        Some(step) => format!("the last checkpoint is that of step {step}"),
        None => "nothing has been saved".to_owned(),
    }
}
