//! A run's checkpoints over time: saving them, recording their losses and pruning them.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use neox_config::Checkpoints;
use neox_data::Tokenizer;

use super::disk::remove_if_present;
use super::ledger::Ledger;
use super::manifest::Manifest;
use super::publish::{publish, withdraw};
use super::tensors::TensorFile;
use super::write::{Writer, amend, tensor_files};
use super::{
    Checkpoint, DRAFT, Description, LATEST, MANIFEST, Position, Retention, name_of, prune,
};
use crate::team::Team;
use crate::{Error, Trainer};

/// The pause before a rolling save is at least this many times what the last save took.
const PAUSE_PER_SAVE: u32 = 50;

/// Every rank has one, and calls it alike. Only the leader's touches the disk.
pub(crate) struct Saver {
    team: Team,
    root: PathBuf,
    settings: Checkpoints,
    writer: Writer,
    ledger: Ledger,
    /// The step of the checkpoint in `root` that the run last wrote or went on from. Any later
    /// ones are from before it went back.
    newest: Option<u64>,
    /// Whether there may be something to prune.
    unpruned: bool,
    /// Under `no_save_optim`, the checkpoints that still have the optimizer's state.
    with_optimizer: Vec<u64>,
    /// When the last save ended, and what it took.
    last_save: (Instant, Duration),
}

impl Saver {
    /// `None` when the run has no `save` folder.
    pub fn new(
        settings: &Checkpoints,
        description: Description,
        config: &serde_json::Value,
        tokenizer: &Tokenizer,
        team: &Team,
    ) -> Result<Option<Self>, Error> {
        let Some(root) = settings.save.clone() else {
            return Ok(None);
        };
        let draft = root.join(DRAFT);
        if team.leads() {
            remove_if_present(&draft).map_err(Error::writing(&draft))?;
        }
        Ok(Some(Self {
            team: team.clone(),
            ledger: Ledger::read(&root, None, settings),
            root,
            settings: settings.clone(),
            writer: Writer::new(description, config, tokenizer)?,
            newest: None,
            unpruned: false,
            with_optimizer: Vec::new(),
            last_save: (Instant::now(), Duration::ZERO),
        }))
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn newest(&self) -> Option<u64> {
        self.newest
    }

    /// Whether it is time for a rolling checkpoint.
    pub fn is_overdue(&self) -> bool {
        let (ended, took) = self.last_save;
        let is_over = |pause: Duration| ended.elapsed() >= pause.max(PAUSE_PER_SAVE * took);
        self.settings.rolling_interval.is_some_and(|pause| self.team.any(is_over(pause)))
    }

    /// Whether what the run has saved is no longer where it was put. Only the leader can tell.
    pub fn has_lost_track(&self) -> bool {
        self.newest.is_some_and(|step| !self.root.join(LATEST).exists() && !self.has(step))
    }

    /// Takes note that the run goes on from `checkpoint`.
    pub fn go_on_from(&mut self, checkpoint: &Checkpoint) {
        self.newest = checkpoint.is_in(&self.root).then_some(checkpoint.position().step);
        self.with_optimizer =
            Vec::from_iter(self.newest.filter(|_| !self.settings.keeps_optimizer));
        self.read_ledger();
    }

    /// Takes note that the run's folder has been moved or emptied, and is now `root`.
    pub fn go_on_in(&mut self, root: PathBuf) {
        self.root = root;
        self.read_ledger();
        self.newest = self.newest.filter(|&step| self.holds(step));
    }

    fn read_ledger(&mut self) {
        if self.team.leads() {
            self.ledger = Ledger::read(&self.root, self.newest, &self.settings);
        }
        self.unpruned = true;
    }

    /// Whether the run has saved at `step`, and that checkpoint is still there.
    pub fn holds(&self, step: u64) -> bool {
        self.newest == Some(step) && self.team.any(self.team.leads() && self.has(step))
    }

    /// Saves, points `latest` at the new checkpoint, and returns its folder.
    pub fn save(
        &mut self,
        trainer: &Trainer,
        position: &Position,
        retention: Retention,
    ) -> Result<PathBuf, Error> {
        let (started, step, draft) = (Instant::now(), position.step, self.root.join(DRAFT));
        let (mut files, mut saved) = (tensor_files(trainer), Ok(()));
        if self.team.leads() {
            saved = fs::create_dir_all(&self.root)
                .and_then(|()| self.writer.write(&draft, &mut files, trainer, position, retention))
                .and_then(|()| publish(&self.root, step, self.ledger.take_overtaken(step)));
        }
        if saved.is_err() {
            // On a full disk, the draft is what filled it. The first error is the one to report.
            let _ = remove_if_present(&draft);
        }
        files.into_iter().for_each(TensorFile::finish);
        self.team.agree(saved.map_err(Error::writing(&self.folder(step))))?;
        self.ledger.enter(step, retention);
        self.with_optimizer.extend((!self.settings.keeps_optimizer).then_some(step));
        (self.newest, self.unpruned) = (Some(step), true);
        self.last_save = (Instant::now(), started.elapsed());
        Ok(self.folder(step))
    }

    /// Has the checkpoint of `step`, which is the newest, stay at least as long as `retention` says.
    pub fn retain(&mut self, step: u64, retention: Retention) -> Result<(), Error> {
        self.ledger.enter(step, retention);
        let lengthen = |manifest: &mut Manifest| {
            let shorter = manifest.retention.as_mut().filter(|held| **held < retention);
            shorter.map(|held| *held = retention).is_some()
        };
        self.on_leader(step, |saver| amend(&saver.folder(step), lengthen))
    }

    /// Whether no checkpoint has as low a validation loss.
    pub fn is_best(&self, loss: f64) -> bool {
        let fingerprint = &self.writer.description.validation_fingerprint;
        self.team.any(self.team.leads() && self.ledger.is_best(fingerprint, loss))
    }

    /// Records the validation loss of the checkpoint of `step`, unless that was saved by a run
    /// whose losses do not compare with this one's.
    pub fn record_loss(&mut self, step: u64, loss: f64) -> Result<(), Error> {
        self.unpruned = true;
        self.on_leader(step, |saver| {
            let folder = saver.folder(step);
            let fingerprint = &saver.writer.description.validation_fingerprint;
            amend(&folder, |manifest| {
                if manifest.description.validation_fingerprint != *fingerprint {
                    return false;
                }
                saver.ledger.enter_loss(step, fingerprint, loss);
                manifest.retention.is_some() && manifest.valid_loss.replace(loss) != Some(loss)
            })
        })
    }

    /// Removes the checkpoints that nothing keeps any more. While the newest is in doubt, all stay
    /// up to step `healthy`.
    pub fn prune(&mut self, healthy: Option<u64>) -> Result<(), Error> {
        let Some(newest) = self.newest.filter(|_| self.unpruned) else {
            return Ok(());
        };
        self.unpruned = healthy.is_some();
        let steps = healthy.map_or(0, |healthy| healthy + 1)..newest;
        let stripped: Vec<_> =
            self.with_optimizer.extract_if(.., |it| steps.contains(it)).collect();
        for step in stripped {
            self.on_leader(step, |saver| prune::remove_optimizer(&saver.root, step))?;
        }
        let expired = self.ledger.take_expired(steps);
        let remove =
            |step| prune::remove(&self.root, step).map_err(Error::writing(&self.folder(step)));
        self.team.agree(if self.team.leads() {
            expired.into_iter().try_for_each(remove)
        } else {
            Ok(())
        })
    }

    /// Under `no_save_optim`, removes the state that a finished run has no more use for.
    pub fn finish(&mut self) -> Result<(), Error> {
        std::mem::take(&mut self.with_optimizer).into_iter().try_for_each(|step| {
            self.on_leader(step, |saver| prune::remove_optimizer(&saver.root, step))
        })
    }

    /// Sets aside the checkpoints after step `healthy`, so that no command takes one for the run's
    /// model, and returns where they went. This is a run's last act, and involves no other rank.
    pub fn withdraw_after(&mut self, healthy: u64) -> Result<Vec<PathBuf>, Error> {
        let Some(newest) = self.newest.filter(|&newest| newest > healthy && self.team.leads())
        else {
            return Ok(Vec::new());
        };
        let moved;
        (moved, self.newest) =
            withdraw(&self.root, healthy, newest).map_err(Error::writing(&self.root))?;
        Ok(moved)
    }

    fn has(&self, step: u64) -> bool {
        self.folder(step).join(MANIFEST).exists()
    }

    fn folder(&self, step: u64) -> PathBuf {
        self.root.join(name_of(step))
    }

    /// Has the leader `work` on the checkpoint of `step`, and all ranks fail if that does.
    fn on_leader(
        &mut self,
        step: u64,
        work: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> Result<(), Error> {
        let outcome = if self.team.leads() { work(self) } else { Ok(()) };
        self.team.agree(outcome.map_err(Error::writing(&self.folder(step))))
    }
}
