//! Writes a checkpoint aside, syncs it, and only then gives it its name.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use burn::module::Param;
use burn::tensor::Tensor;
use burn_lowbit::{ParameterVisitor, visit_parameters};
use neox_config::Checkpoints;
use neox_data::{CONVENTION_FILES, Tokenizer};

use super::manifest::{Checksum, FORMAT_VERSION, Manifest};
use super::tensors::{self, Deferred};
use super::{Description, LATEST, MANIFEST, MODEL, OPTIMIZER, PREFIX, TOKENIZER, step_folders};
use crate::{Error, Trainer};

/// The pause between timed saves grows to this many times what the slowest took.
const PAUSE_PER_SAVE: u32 = 50;

pub(crate) struct Saver {
    root: PathBuf,
    keep_last: Option<usize>,
    description: Description,
    /// The files that are the same in every checkpoint.
    texts: Vec<(&'static str, String)>,
    /// The step last saved, until the checkpoints before it are pruned.
    unpruned: Option<u64>,
    /// The pause before the next timed save, and when it began, in a run that has those.
    clock: Option<(Duration, Instant)>,
}

impl Saver {
    /// `None` when the run has no `save` folder.
    pub fn new(
        settings: &Checkpoints,
        description: Description,
        config: &serde_json::Value,
        tokenizer: &Tokenizer,
    ) -> Result<Option<Self>, Error> {
        let Some(root) = settings.save.clone() else {
            return Ok(None);
        };
        let conventions = serde_json::Value::Object(tokenizer.conventions());
        let tokenizer =
            tokenizer.to_json().map_err(|error| Error::input("the tokenizer", error))?;
        let mut texts = vec![("neox_config.json", format!("{config:#}\n"))];
        if let Some(json) = tokenizer {
            texts.extend([(TOKENIZER, json), (CONVENTION_FILES[0], format!("{conventions:#}\n"))]);
        }
        Ok(Some(Self {
            root,
            keep_last: settings.keep_last,
            description,
            texts,
            unpruned: None,
            clock: None,
        }))
    }

    /// Saves by the clock too, if there is a `pause`.
    pub fn timed(self, pause: Option<Duration>) -> Self {
        Self { clock: pause.map(|pause| (pause, Instant::now())), ..self }
    }

    pub fn is_overdue(&self) -> bool {
        self.clock.is_some_and(|(pause, since)| since.elapsed() >= pause)
    }

    /// Saves, points `latest` at the new checkpoint, and returns its folder.
    pub fn save(
        &mut self,
        trainer: &Trainer,
        step: u64,
        skips_in_a_row: u32,
    ) -> Result<PathBuf, Error> {
        let (started, name) = (Instant::now(), format!("{PREFIX}{step}"));
        let (folder, draft) = (self.root.join(&name), self.root.join("checkpoint.partial"));
        let publish = || {
            remove_if_present(&draft)?;
            fs::create_dir(&draft)?;
            self.write(&draft, trainer, step, skips_in_a_row)?;
            // Present only if this run went back to an earlier checkpoint and has caught up.
            if folder.exists() {
                fs::rename(
                    &folder,
                    crate::unused_path(|n| self.root.join(format!("{name}.superseded-{n}"))),
                )?;
            }
            fs::rename(&draft, &folder)?;
            let pointer = self.root.join("latest.partial");
            fs::write(&pointer, &name)?;
            sync_file(&pointer)?;
            fs::rename(pointer, self.root.join(LATEST))?;
            sync_folder(&self.root)
        };
        if let Err(cause) = publish() {
            // On a full disk, the draft is what filled it. The first error is the one to report.
            let _ = remove_if_present(&draft);
            return Err(Error::Write { path: folder, cause });
        }
        self.unpruned = Some(step);
        let least = PAUSE_PER_SAVE * started.elapsed();
        self.clock = self.clock.map(|(pause, _)| (pause.max(least), Instant::now()));
        Ok(folder)
    }

    fn write(
        &self,
        draft: &Path,
        trainer: &Trainer,
        step: u64,
        skips_in_a_row: u32,
    ) -> io::Result<()> {
        let mut weights = Weights(Vec::new());
        visit_parameters(&trainer.model, &mut weights);
        tensors::write(&draft.join(MODEL), weights.0)?;
        let state = trainer.optimizer.state_tensors();
        let state = state.map(|(name, tensor)| Deferred::state(name, tensor));
        tensors::write(&draft.join(OPTIMIZER), state.collect())?;
        for (name, text) in &self.texts {
            fs::write(draft.join(name), text)?;
        }

        let mut files = BTreeMap::new();
        for name in [MODEL, OPTIMIZER].into_iter().chain(self.texts.iter().map(|(name, _)| *name)) {
            sync_file(&draft.join(name))?;
            files.insert(name.to_owned(), Checksum::of(&draft.join(name))?);
        }
        let (description, optimizer) = (self.description.clone(), trainer.optimizer.header());
        let manifest = Manifest {
            format_version: FORMAT_VERSION,
            step,
            skips_in_a_row,
            description,
            files,
            optimizer,
        };
        fs::write(draft.join(MANIFEST), serde_json::to_string_pretty(&manifest)? + "\n")?;
        sync_file(&draft.join(MANIFEST))?;
        sync_folder(draft)
    }

    /// Removes what `keep_last_n_checkpoints` does not keep, counting back from the last save.
    pub fn prune(&mut self) -> Result<(), Error> {
        let Some(newest) = self.unpruned.take() else {
            return Ok(());
        };
        let ours = step_folders(&self.root)
            .into_iter()
            .filter(|(step, folder)| *step <= newest && is_ours(folder));
        for (_, folder) in ours.rev().skip(self.keep_last.unwrap_or(usize::MAX).max(1)) {
            fs::remove_dir_all(&folder).map_err(Error::writing(&folder))?;
        }
        Ok(())
    }
}

struct Weights(Vec<Deferred>);

impl ParameterVisitor for Weights {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
        self.0.push(Deferred::floats(path.to_owned(), param.val()));
    }
}

fn is_ours(folder: &Path) -> bool {
    folder.join(MANIFEST).is_file()
}

fn remove_if_present(folder: &Path) -> io::Result<()> {
    if folder.exists() { fs::remove_dir_all(folder) } else { Ok(()) }
}

fn sync_file(path: &Path) -> io::Result<()> {
    File::options().write(true).open(path)?.sync_all()
}

/// Makes new names durable. Only Unix can open a folder for that.
fn sync_folder(path: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(path)?.sync_all() } else { Ok(()) }
}
