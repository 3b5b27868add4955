//! Chooses among a run's checkpoints, going back past those that are damaged.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use neox_config::StepChoice;

use super::load::BadFile;
use super::manifest::{Flaw, Manifest};
use super::names::{CONFIG, LATEST, MANIFEST, is_plain_name, step_folders, step_of};
use super::survey::best_up_to;
use super::{Best, Checkpoint, Needs, Retention, best_checkpoint};
use crate::Error;

/// No folder has a longer name.
const LONGEST_NAME: u64 = 1024;

impl Checkpoint {
    /// The checkpoint that `root` is, or that the run folder `root` has for `step`. Without a step,
    /// that is the one that `latest` names or, if that is damaged, the last whole one before it.
    pub fn find(
        root: &Path,
        step: Option<StepChoice>,
        needs: Needs,
    ) -> Result<Option<Self>, Error> {
        if root.is_file() {
            return Err(Error::model(root, "it is a file, and a run needs a folder"));
        }
        let lacks = |step, held: Vec<u64>| {
            let problem = format!("it has no checkpoint of step {step}; its steps are {held:?}");
            Error::model(root, problem)
        };
        let is_checkpoint = [MANIFEST, CONFIG].iter().any(|file| root.join(file).is_file());
        let step = match step {
            None | Some(StepChoice::Last) => None,
            Some(StepChoice::Number(step)) => Some(step),
            Some(StepChoice::Best) if is_checkpoint => {
                let problem = "it is one checkpoint; to choose the best, name its run's folder";
                return Err(Error::model(root, problem));
            }
            Some(StepChoice::Best) => {
                let problem = "it has no checkpoint with a validation loss, so none is the best";
                Some(best_checkpoint(root).ok_or_else(|| Error::model(root, problem))?.step)
            }
        };
        if is_checkpoint {
            let checkpoint = Self::open(root, needs)?;
            let held = checkpoint.position().step;
            return match step.filter(|&step| step != held) {
                Some(step) => Err(lacks(step, vec![held])),
                None => Ok(Some(checkpoint)),
            };
        }
        let folders = step_folders(root);
        if let Some(step) = step {
            return match folders.iter().find(|(held, _)| *held == step) {
                Some((_, folder)) => Ok(Some(Self::open(folder, needs)?)),
                None => Err(lacks(step, folders.iter().map(|&(held, _)| held).collect())),
            };
        }
        let mut notes = Vec::new();
        let candidates = newest_first(root, folders, &mut notes)?;
        first_whole(root, candidates, needs, notes)
    }

    /// The model of `root`. That is what [`find`](Self::find) gives, but that without a `step` the
    /// folder of a fine-tune stands for its best checkpoint, as a note then says.
    pub(crate) fn find_model(
        root: &Path,
        step: Option<StepChoice>,
        needs: Needs,
    ) -> Result<Option<Self>, Error> {
        // Runs that predate examples scored other samples each time, so their losses do not compare.
        let has_best = |newest: &Self| {
            let description = newest.description();
            step.is_none()
                && newest.folder != root
                && description.base.is_some()
                && !description.predates_examples()
        };
        let newest = Self::find(root, step, Needs::Description)?.filter(has_best);
        let Some((best, newest)) =
            newest.and_then(|it| Some((best_up_to(root, it.position().step)?, it)))
        else {
            return Self::find(root, step, needs);
        };
        let (mut checkpoint, note) = match Self::open(&best.folder, needs) {
            Ok(checkpoint) => {
                let other = match newest.position().step {
                    last if last == best.step => ", which is also the newest".to_owned(),
                    last => format!("; --step last takes the newest, step {last}"),
                };
                let Best { step, loss, .. } = best;
                (
                    checkpoint,
                    format!(
                        "using the best checkpoint: step {step}, validation loss {loss:.4}{other}"
                    ),
                )
            }
            Err(BadFile { path, flaw: Flaw::Damaged(problem) }) if best.folder != newest.folder => {
                let Some(whole) = Self::find(root, None, needs)? else { return Ok(None) };
                let (path, folder) = (path.display(), whole.folder.display());
                let note = format!(
                    "warning: {path}, of the best checkpoint, is damaged ({problem}); using {folder}"
                );
                (whole, note)
            }
            Err(_) if best.folder == newest.folder => return Self::find(root, None, needs),
            Err(bad) => return Err(bad.into()),
        };
        if checkpoint.notes.is_empty() {
            // They are on the way to the newest, and end by naming it.
            let cause = |note: &String| note.split("; using ").next().map(str::to_owned);
            checkpoint.notes.extend(newest.notes.iter().filter_map(cause));
        }
        checkpoint.notes.push(note);
        Ok(Some(checkpoint))
    }

    /// The checkpoint to roll back to, among those up to step `newest`: the last whole one up to
    /// step `trusted`, or else the first after it.
    ///
    /// The steps from `first_bad` on are to be passed over. A rolling checkpoint that holds some of
    /// them is a last resort, since the result would then depend on the clock.
    pub fn to_roll_back_to(
        root: &Path,
        [first_bad, trusted, newest]: [u64; 3],
        needs: Needs,
    ) -> Result<Option<Self>, Error> {
        let is_rolling = |folder| {
            Manifest::read(folder).is_ok_and(|it| it.retention == Some(Retention::Rolling))
        };
        let folders = step_folders(root);
        let ours = folders.iter().filter(|(step, _)| *step <= newest);
        let (before, after): (Vec<_>, Vec<_>) = ours.partition(|(step, folder)| {
            *step <= trusted && (*step < first_bad || !is_rolling(folder))
        });
        let candidates = before.into_iter().rev().chain(after).map(|(_, folder)| folder.clone());
        first_whole(root, candidates.collect(), needs, Vec::new())
    }
}

/// The folder that `latest` names and those before it; all of them, if it names none.
fn newest_first(
    root: &Path,
    mut folders: Vec<(u64, PathBuf)>,
    notes: &mut Vec<String>,
) -> Result<Vec<PathBuf>, Error> {
    let (pointer, mut bytes) = (root.join(LATEST), Vec::new());
    let text = File::open(&pointer).map(neox_data::decode_text);
    let read = text.and_then(|text| text.take(LONGEST_NAME).read_to_end(&mut bytes));
    let name = String::from_utf8_lossy(&bytes);
    let name = name.trim().trim_end_matches('/');
    let mut named = None;
    match read {
        Err(error) => match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory if folders.is_empty() => {}
            io::ErrorKind::NotFound => notes.push(format!("{} is missing", pointer.display())),
            _ => return Err(Error::model(&pointer, error)),
        },
        Ok(_) if is_plain_name(name) && root.join(name).is_dir() => {
            // A checkpoint that was set aside has a suffix after its step.
            let step = name.split('.').next().and_then(step_of).unwrap_or(0);
            if let Some((_, last)) = folders.last().filter(|(last, _)| *last > step) {
                let (pointer, last) = (pointer.display(), last.display());
                notes.push(format!("{pointer} names {name}, so {last} is not used"));
            }
            folders.retain(|(earlier, _)| *earlier < step);
            named = Some(root.join(name));
        }
        Ok(_) => notes.push(format!("{} names {name:?}, which is not there", pointer.display())),
    }
    Ok(named.into_iter().chain(folders.into_iter().rev().map(|(_, folder)| folder)).collect())
}

/// With any `notes` and no whole checkpoint, there has been a run here. It must not begin anew.
fn first_whole(
    root: &Path,
    candidates: Vec<PathBuf>,
    needs: Needs,
    mut notes: Vec<String>,
) -> Result<Option<Checkpoint>, Error> {
    for folder in candidates {
        match Checkpoint::open(&folder, needs) {
            Ok(mut checkpoint) => {
                let warning = |note| format!("warning: {note}; using {}", folder.display());
                checkpoint.notes = notes.iter().map(warning).collect();
                return Ok(Some(checkpoint));
            }
            Err(BadFile { path, flaw: Flaw::Damaged(problem) }) => {
                notes.push(format!("{} is damaged ({problem}), and is kept", path.display()));
            }
            Err(bad) => return Err(bad.into()),
        }
    }
    if notes.is_empty() {
        return Ok(None);
    }
    Err(Error::model(root, format!("it has no whole checkpoint: {}", notes.join("; "))))
}
