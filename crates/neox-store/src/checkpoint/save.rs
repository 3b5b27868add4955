//! A run's checkpoints over time: saving them, recording their losses and pruning them.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use burn_lowbit::{Lowbit, Ranks};
use neox_config::Checkpoints;
use neox_data::Tokenizer;
use neox_metrics::WriteError;
use neox_model::GptNeox;

use super::disk::remove_if_present;
use super::ledger::Ledger;
use super::manifest::Manifest;
use super::names::{DRAFT, LATEST, MANIFEST, name_of};
use super::publish::{publish, withdraw};
use super::tensors::TensorFile;
use super::write::{Writer, amend, tensor_files};
use super::{Checkpoint, Description, Position, Reference, Retention, prune};
use crate::Error;

/// Every rank has one, and calls it alike. Only the first rank's touches the disk, and so only
/// that one can fail.
pub struct Saver {
    ranks: Arc<dyn Ranks>,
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
}

impl Saver {
    /// `None` when the run has no `save` folder.
    pub fn new(
        settings: &Checkpoints,
        description: Description,
        config: &serde_json::Value,
        tokenizer: &Tokenizer,
        reference: Option<Arc<Reference>>,
        ranks: Arc<dyn Ranks>,
    ) -> Result<Option<Self>, Error> {
        let Some(root) = settings.save.clone() else {
            return Ok(None);
        };
        let draft = root.join(DRAFT);
        if ranks.rank() == 0 {
            remove_if_present(&draft).map_err(WriteError::at(&draft))?;
        }
        Ok(Some(Self {
            ranks,
            ledger: Ledger::read(&root, None, settings),
            root,
            settings: settings.clone(),
            writer: Writer::new(description, config, tokenizer, reference),
            newest: None,
            unpruned: false,
            with_optimizer: Vec::new(),
        }))
    }

    /// The run's folder.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The step of the checkpoint that the run last wrote, or went on from.
    pub fn newest(&self) -> Option<u64> {
        self.newest
    }

    /// Whether what the run has saved is no longer where it was put. Only the leader can tell.
    pub fn has_lost_track(&self) -> bool {
        self.newest.is_some_and(|step| !self.root.join(LATEST).exists() && !self.has(step))
    }

    /// Takes note that the run goes on from `checkpoint`.
    pub fn go_on_from(&mut self, checkpoint: &Checkpoint) {
        self.newest = checkpoint.is_in(&self.root).then_some(checkpoint.position().step);
        // A run in another folder gets its own copy, so that no harm to one reaches the other.
        let frozen = checkpoint.frozen_checksum().filter(|_| self.newest.is_some());
        self.writer.frozen.source = frozen.map(|it| (checkpoint.folder.clone(), it));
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
        if self.leads() {
            self.ledger = Ledger::read(&self.root, self.newest, &self.settings);
        }
        self.unpruned = true;
    }

    /// Whether the run has saved at `step`, and that checkpoint is still there.
    pub fn holds(&self, step: u64) -> bool {
        self.newest == Some(step) && self.leader_finds(|| self.has(step))
    }

    /// Saves, points `latest` at the new checkpoint, and returns its folder.
    pub fn save(
        &mut self,
        model: &GptNeox,
        optimizer: &Lowbit,
        position: &Position,
        retention: Retention,
    ) -> Result<PathBuf, WriteError> {
        let (step, draft) = (position.step, self.root.join(DRAFT));
        let mut files = tensor_files(model, optimizer, &self.ranks);
        let written = self.leads().then(|| {
            fs::create_dir_all(&self.root)?;
            self.writer.write(&draft, &mut files, optimizer.header(), position, retention)
        });
        TensorFile::finish(files);
        // What came from a file that has failed is not the run's.
        let fault = optimizer.parallel().offload.check().err().map(|error| error.to_string());
        let mut faults = self.ranks.exchange(fault.unwrap_or_default().into_bytes()).into_iter();
        let saved = written.map_or(Ok(()), |frozen| {
            if let Some(fault) = faults.find(|fault| !fault.is_empty()) {
                return Err(io::Error::other(String::from_utf8_lossy(&fault)));
            }
            let frozen = frozen?;
            publish(&self.root, step, self.ledger.take_overtaken(step))?;
            self.writer.frozen.source = frozen.map(|it| (self.folder(step), it));
            Ok(())
        });
        if saved.is_err() {
            // On a full disk, the draft is what filled it. The first error is the one to report.
            let _ = remove_if_present(&draft);
        }
        if self.leader_finds(|| saved.is_err()) {
            return saved.map(|()| self.folder(step)).map_err(WriteError::at(&self.folder(step)));
        }
        self.ledger.enter(step, retention);
        self.with_optimizer.extend((!self.settings.keeps_optimizer).then_some(step));
        (self.newest, self.unpruned) = (Some(step), true);
        Ok(self.folder(step))
    }

    /// Lines for the user, on the saves since it was last asked.
    pub fn take_notes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.writer.frozen.notes)
    }

    /// Has the checkpoint of `step`, which is the newest, stay at least as long as `retention` says.
    pub fn retain(&mut self, step: u64, retention: Retention) -> Result<(), WriteError> {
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
        self.leader_finds(|| self.ledger.is_best(fingerprint, loss))
    }

    /// Records the validation loss of the checkpoint of `step`, unless that was saved by a run
    /// whose losses do not compare with this one's.
    pub fn record_loss(&mut self, step: u64, loss: f64) -> Result<(), WriteError> {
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
    pub fn prune(&mut self, healthy: Option<u64>) -> Result<(), WriteError> {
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
        expired
            .into_iter()
            .try_for_each(|step| self.on_leader(step, |saver| prune::remove(&saver.root, step)))
    }

    /// Under `no_save_optim`, removes the state that a finished run has no more use for.
    pub fn finish(&mut self) -> Result<(), WriteError> {
        std::mem::take(&mut self.with_optimizer).into_iter().try_for_each(|step| {
            self.on_leader(step, |saver| prune::remove_optimizer(&saver.root, step))
        })
    }

    /// Sets aside the checkpoints after step `healthy`, so that no command takes one for the run's
    /// model, and returns where they went. This is a run's last act, and involves no other rank.
    pub fn withdraw_after(&mut self, healthy: u64) -> Result<Vec<PathBuf>, WriteError> {
        let Some(newest) = self.newest.filter(|&newest| newest > healthy && self.leads()) else {
            return Ok(Vec::new());
        };
        let moved;
        (moved, self.newest) =
            withdraw(&self.root, healthy, newest).map_err(WriteError::at(&self.root))?;
        Ok(moved)
    }

    fn has(&self, step: u64) -> bool {
        self.folder(step).join(MANIFEST).exists()
    }

    fn folder(&self, step: u64) -> PathBuf {
        self.root.join(name_of(step))
    }

    fn leads(&self) -> bool {
        self.ranks.rank() == 0
    }

    fn leader_finds(&self, test: impl FnOnce() -> bool) -> bool {
        self.ranks.sum_numbers(&[f64::from(self.leads() && test())])[0] > 0.0
    }

    /// Has the leader `work` on the checkpoint of `step`.
    fn on_leader(
        &mut self,
        step: u64,
        work: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> Result<(), WriteError> {
        let outcome = if self.leads() { work(self) } else { Ok(()) };
        outcome.map_err(WriteError::at(&self.folder(step)))
    }
}
