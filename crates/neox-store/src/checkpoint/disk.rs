//! Making writes durable, and knowing beforehand that they fit.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use indicatif::HumanBytes;

use super::names::{DRAFT, FROZEN, step_folders};

pub(super) fn remove_if_present(folder: &Path) -> io::Result<()> {
    if folder.exists() { fs::remove_dir_all(folder) } else { Ok(()) }
}

/// For work on a checkpoint that its owner may have moved or removed.
pub(super) fn unless_gone(outcome: io::Result<()>) -> io::Result<()> {
    outcome
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

pub(super) fn sync_file(path: &Path) -> io::Result<()> {
    File::options().write(true).open(path)?.sync_all()
}

/// Makes new names durable. Only Unix can open a folder for that, and not on every file system.
pub(super) fn sync_folder(path: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, Unsupported};
    match if cfg!(unix) { File::open(path)?.sync_all() } else { Ok(()) } {
        Err(error) if matches!(error.kind(), InvalidInput | Unsupported) => Ok(()),
        outcome => outcome,
    }
}

/// The room that a run's checkpoints need on their disk.
pub struct Room {
    root: PathBuf,
    /// The bytes of one checkpoint's tensors.
    each: u64,
    /// How many of those it shares with the others: a frozen model's, on a disk with hard links.
    shared: u64,
    was_short: bool,
}

impl Room {
    /// For a run in `root` whose checkpoints take `each` bytes, of which a `frozen` model has so many.
    /// The caller holds the folder's lock.
    pub fn new(root: &Path, each: u64, frozen: u64) -> Self {
        let shared = if frozen > 0 && has_hard_links(root) { frozen } else { 0 };
        Self { root: root.to_owned(), each, shared, was_short: false }
    }

    /// The same run, now saving to `root`.
    pub fn move_to(&mut self, root: &Path) {
        root.clone_into(&mut self.root);
    }

    /// Says so if `count` more checkpoints will not fit.
    pub fn shortage(&self, count: u64) -> Option<String> {
        // Mounted object stores have no size to report.
        let disk = fs4::statvfs(&self.root).ok().filter(|disk| disk.total_space() > 0)?;
        let (free, needed) = (disk.available_space(), self.needed(count));
        let what = match count {
            1 => "a checkpoint takes".to_owned(),
            _ => format!("{count} checkpoints take"),
        };
        let (root, [free_text, needed_text]) =
            (self.root.display(), [free, needed].map(HumanBytes));
        (free < needed).then(|| format!("{root} has {free_text} free, and {what} {needed_text}"))
    }

    fn needed(&self, count: u64) -> u64 {
        let has_frozen = |(_, folder): (u64, PathBuf)| folder.join(FROZEN).is_file();
        let is_on_disk = self.shared > 0 && step_folders(&self.root).pop().is_some_and(has_frozen);
        let once = if is_on_disk || count == 0 { 0 } else { self.shared };
        (self.each - self.shared).saturating_mul(count).saturating_add(once)
    }

    /// A warning, once each time that the disk becomes too full for the next checkpoint.
    pub fn warning(&mut self) -> Option<String> {
        let shortage = self.shortage(1);
        let is_news = !std::mem::replace(&mut self.was_short, shortage.is_some());
        let shortage = shortage.filter(|_| is_news)?;
        Some(format!("warning: {shortage}; make room, or the run will stop at its next save"))
    }
}

/// Tries one where checkpoints are drafted.
fn has_hard_links(root: &Path) -> bool {
    let draft = root.join(DRAFT);
    let linked = remove_if_present(&draft)
        .and_then(|()| fs::create_dir(&draft))
        .and_then(|()| File::create(draft.join("file")).map(drop))
        .and_then(|()| fs::hard_link(draft.join("file"), draft.join("link")));
    remove_if_present(&draft).and(linked).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortage_is_found_and_warned_of_once() {
        let folder = tempfile::tempdir().unwrap();
        let mut room = Room::new(folder.path(), 1 << 10, 0);
        assert_eq!((room.shortage(2), room.warning()), (None, None));
        let shortage = room.shortage(1 << 50).unwrap();
        assert!(shortage.ends_with("checkpoints take 1.00 EiB"), "{shortage}");

        room.each = 1 << 60;
        assert!(room.warning().unwrap().contains("free, and a checkpoint takes 1.00 EiB"));
        assert_eq!(room.warning(), None);
    }

    #[test]
    fn a_frozen_model_counts_once_where_it_can_be_linked() {
        let folder = tempfile::tempdir().unwrap();
        let (room, first) =
            (Room::new(folder.path(), 101, 100), folder.path().join("global_step1"));
        assert_eq!([0, 1, 5].map(|count| room.needed(count)), [0, 101, 105]);
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
        fs::create_dir(&first).and_then(|()| fs::write(first.join(FROZEN), "")).unwrap();
        assert_eq!(room.needed(5), 5);
        assert_eq!(Room::new(&first.join(FROZEN), 101, 100).needed(5), 505);
    }
}
