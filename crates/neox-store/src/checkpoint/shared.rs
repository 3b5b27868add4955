//! The frozen model of a LoRA run: one file on the disk, which each checkpoint has a hard link to.

use std::path::{Path, PathBuf};
use std::{fs, io};

use neox_hf::Safetensors;

use super::disk::unless_gone;
use super::manifest::{Checksum, Flaw};
use super::names::FROZEN;
use super::tensors::TensorFile;

/// What a run knows of that file.
#[derive(Default)]
pub(super) struct SharedFile {
    /// A checkpoint's folder that has it, and its checksum there.
    pub source: Option<(PathBuf, Checksum)>,
    /// Lines for the user, on why it was written again.
    pub notes: Vec<String>,
    has_failed_to_link: bool,
}

impl SharedFile {
    /// Gives the checkpoint in `draft` a file of these `tensors`: a link if it can, and else a copy.
    pub fn place(&mut self, draft: &Path, tensors: &mut TensorFile) -> io::Result<Checksum> {
        let path = draft.join(FROZEN);
        if let Some(checksum) = self.link(&path, tensors) {
            return Ok(checksum);
        }
        // To write through a link would change the other checkpoints.
        unless_gone(fs::remove_file(&path))?;
        tensors.write(&path)?;
        Checksum::of(&path)
    }

    /// `None` unless `path` is then a whole file of `tensors`.
    fn link(&mut self, path: &Path, tensors: &TensorFile) -> Option<Checksum> {
        let (folder, checksum) = self.source.as_ref()?;
        let source = folder.join(FROZEN);
        // Its checkpoint may have been removed, and a symbolic link would not stand alone.
        source.symlink_metadata().ok().filter(fs::Metadata::is_file)?;
        if let Err(cause) = fs::hard_link(&source, path) {
            if !std::mem::replace(&mut self.has_failed_to_link, true) {
                let source = source.display();
                self.notes.push(format!("cannot link to {source} ({cause}), so it is copied"));
            }
            return None;
        }
        if let Err(Flaw::Damaged(problem) | Flaw::Unreadable(problem)) = checksum.verify(path) {
            self.notes.push(format!(
                "warning: {} is damaged ({problem}), and so is every checkpoint that shares it; to \
                 mend them, copy the {FROZEN} of a later checkpoint over it",
                source.display()
            ));
            return None;
        }
        // A run may have resumed in another precision.
        let file = Safetensors::open(path).ok()?;
        tensors.infos().all(|it| file.dtype(&it.name) == Some(it.dtype)).then(|| checksum.clone())
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use burn::module::Param;
    use burn::tensor::{Device, Tensor};
    use burn_lowbit::Parallel;

    use super::super::tensors::Deferred;
    use super::*;

    #[test]
    fn a_link_that_fails_gives_way_to_a_copy_and_is_noted_once() {
        let [first, second] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (param, parallel) = (
            Param::from_tensor(Tensor::<1>::ones([4], &Device::flex())),
            Rc::<Parallel>::default(),
        );
        let ones = || {
            TensorFile::new(vec![Deferred::floats("ones", &param, &parallel)], &parallel.replicas)
        };
        let mut shared = SharedFile::default();
        let checksum = shared.place(first.path(), &mut ones()).unwrap();
        shared.source = Some((first.path().to_owned(), checksum.clone()));
        // No file system links over a name that is taken.
        fs::write(second.path().join(FROZEN), "taken").unwrap();
        for _ in 0..2 {
            let copied = shared.place(second.path(), &mut ones());
            assert_eq!(copied.unwrap(), checksum);
        }
        assert!(matches!(&shared.notes[..], [note] if note.ends_with("so it is copied")));
    }
}
