//! Writes a checkpoint aside, syncs it, and only then gives it its name.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use burn::module::Param;
use burn::tensor::Tensor;
use burn_lowbit::{Parallel, ParameterVisitor, visit_parameters};
use neox_config::Checkpoints;
use neox_data::{CONVENTION_FILES, Tokenizer};

use super::disk::{remove_if_present, sync_file, sync_folder};
use super::manifest::{Checksum, FORMAT_VERSION, Manifest};
use super::prune::prune;
use super::tensors::{Deferred, TensorFile};
use super::{
    CONFIG, Checkpoint, DRAFT, Description, LATEST, MANIFEST, MODEL, OPTIMIZER, Position,
    TOKENIZER, name_of, step_folders,
};
use crate::team::Team;
use crate::{Error, Trainer};

/// The pause between timed saves grows to this many times what the slowest took.
const PAUSE_PER_SAVE: u32 = 50;

/// Every rank has one, and calls it alike. Only the leader's touches the disk.
pub(crate) struct Saver {
    team: Team,
    root: PathBuf,
    keep_last: Option<usize>,
    description: Description,
    /// The files that are the same in every checkpoint.
    texts: Vec<(&'static str, String)>,
    /// The step of the checkpoint in `root` that the run last wrote or went on from. Any later
    /// ones are from before it went back.
    newest: Option<u64>,
    /// Whether the checkpoints before that one have yet to be pruned.
    unpruned: bool,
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
        team: &Team,
    ) -> Result<Option<Self>, Error> {
        let Some(root) = settings.save.clone() else {
            return Ok(None);
        };
        let draft = root.join(DRAFT);
        if team.leads() {
            remove_if_present(&draft).map_err(Error::writing(&draft))?;
        }
        let conventions = serde_json::Value::Object(tokenizer.conventions());
        let tokenizer =
            tokenizer.to_json().map_err(|error| Error::input("the tokenizer", error))?;
        let mut texts = vec![(CONFIG, format!("{config:#}\n"))];
        if let Some(json) = tokenizer {
            texts.extend([(TOKENIZER, json), (CONVENTION_FILES[0], format!("{conventions:#}\n"))]);
        }
        Ok(Some(Self {
            team: team.clone(),
            root,
            keep_last: settings.keep_last,
            description,
            texts,
            newest: None,
            unpruned: false,
            clock: None,
        }))
    }

    /// Saves by the clock too, if there is a `pause`.
    pub fn timed(self, pause: Option<Duration>) -> Self {
        Self { clock: pause.map(|pause| (pause, Instant::now())), ..self }
    }

    pub fn is_overdue(&self) -> bool {
        self.clock.is_some_and(|(pause, since)| self.team.any(since.elapsed() >= pause))
    }

    pub fn newest(&self) -> Option<u64> {
        self.newest
    }

    /// Takes note that the run goes on from `checkpoint`.
    pub fn go_on_from(&mut self, checkpoint: &Checkpoint) {
        self.newest = checkpoint.is_in(&self.root).then_some(checkpoint.position().step);
        self.unpruned = false;
    }

    /// Saves, points `latest` at the new checkpoint, and returns its folder.
    pub fn save(&mut self, trainer: &Trainer, position: &Position) -> Result<PathBuf, Error> {
        let (started, draft) = (Instant::now(), self.root.join(DRAFT));
        let folder = self.root.join(name_of(position.step));
        let (mut files, mut saved) = (tensor_files(trainer), Ok(()));
        if self.team.leads() {
            saved = self.write(&draft, &mut files, trainer, position);
            saved = saved.and_then(|()| self.publish(&draft, position.step));
        }
        if saved.is_err() {
            // On a full disk, the draft is what filled it. The first error is the one to report.
            let _ = remove_if_present(&draft);
        }
        files.into_iter().for_each(TensorFile::finish);
        self.team.agree(saved.map_err(Error::writing(&folder)))?;
        (self.newest, self.unpruned) = (Some(position.step), true);
        let least = PAUSE_PER_SAVE * started.elapsed();
        self.clock = self.clock.map(|(pause, _)| (pause.max(least), Instant::now()));
        Ok(folder)
    }

    /// Each rename is durable before the next, so `latest` never names what a power cut can undo.
    fn publish(&self, draft: &Path, step: u64) -> io::Result<()> {
        let (name, pointer) = (name_of(step), self.root.join("latest.partial"));
        fs::write(&pointer, &name)?;
        sync_file(&pointer)?;
        // What a run that went back has caught up with must be neither pruned nor resumed from.
        for (held, folder) in step_folders(&self.root) {
            if self.newest < Some(held) && held <= step {
                let aside = |n| folder.with_extension(format!("superseded-{n}"));
                fs::rename(&folder, crate::unused_path(aside))?;
            }
        }
        fs::rename(draft, self.root.join(name))?;
        sync_folder(&self.root)?;
        fs::rename(pointer, self.root.join(LATEST))?;
        sync_folder(&self.root)
    }

    fn write(
        &self,
        draft: &Path,
        [weights, state]: &mut [TensorFile; 2],
        trainer: &Trainer,
        position: &Position,
    ) -> io::Result<()> {
        remove_if_present(draft)?;
        fs::create_dir(draft)?;
        weights.write(&draft.join(MODEL))?;
        state.write(&draft.join(OPTIMIZER))?;
        for (name, text) in &self.texts {
            fs::write(draft.join(name), text)?;
        }

        let mut files = BTreeMap::new();
        for name in [MODEL, OPTIMIZER].into_iter().chain(self.texts.iter().map(|(name, _)| *name)) {
            sync_file(&draft.join(name))?;
            files.insert(name.to_owned(), Checksum::of(&draft.join(name))?);
        }
        let manifest = Manifest {
            format_version: FORMAT_VERSION,
            position: position.clone(),
            description: self.description.clone(),
            files,
            optimizer: trainer.optimizer.header(),
        };
        fs::write(draft.join(MANIFEST), manifest.to_bytes()?)?;
        sync_file(&draft.join(MANIFEST))?;
        sync_folder(draft)
    }

    /// Removes what `keep_last_n_checkpoints` does not keep, counting back from the last save.
    pub fn prune(&mut self) -> Result<(), Error> {
        match (std::mem::take(&mut self.unpruned), self.newest, self.keep_last) {
            (true, Some(newest), Some(keep)) => self.team.agree(if self.team.leads() {
                prune(&self.root, newest, keep)
            } else {
                Ok(())
            }),
            _ => Ok(()),
        }
    }
}

/// The weights and the optimizer's state, as one process would hold them.
fn tensor_files(Trainer { model, optimizer, .. }: &Trainer) -> [TensorFile; 2] {
    let codes = model.int8_weights().map(|(name, codes)| Deferred::codes(name, codes));
    let mut weights = Weights(codes.collect(), optimizer.parallel());
    visit_parameters(model, &mut weights);
    [weights.0, optimizer.whole_state().map(Deferred::state).collect()].map(TensorFile::new)
}

struct Weights<'a>(Vec<Deferred>, &'a Parallel);

impl ParameterVisitor for Weights<'_> {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) {
        let (name, Parallel { splits, parts, .. }) = (path.to_owned(), self.1);
        self.0.push(match splits.get(path).filter(|_| parts.size() > 1) {
            Some(split) => {
                Deferred::joined(name, param.val().inner(), split.clone(), parts.clone())
            }
            None => Deferred::floats(name, param.val()),
        });
    }
}
