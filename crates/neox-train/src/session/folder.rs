//! What a run does when its folder is moved or removed under it.

use std::path::{Path, PathBuf};

use super::{Logs, Session};
use crate::job::foreign;
use crate::lock::{Holder, Locks};
use crate::{Error, check_writable, unused_path};

impl Session {
    /// Makes the `save` folder anew if it is gone, and returns whether it had to.
    pub(super) fn reclaim_folder(&mut self) -> Result<bool, Error> {
        let Some(saver) = &mut self.saver else {
            return Ok(false);
        };
        let root = saver.root().to_owned();
        let is_lost = || saver.has_lost_track() || Holder::of(&root) != Holder::This;
        if !self.team.any(self.team.leads() && is_lost()) {
            return Ok(false);
        }
        let claimed = self.team.leads().then(|| claim(&root, &mut self.locks)).transpose();
        let new = self.team.gather(&self.team.agree(claimed)?).swap_remove(0);
        let new = new.expect("the leader has claimed one");
        saver.go_on_in(new.clone());
        self.room.iter_mut().for_each(|room| room.move_to(&new));
        let (old_name, new_name) = (root.display(), new.display());
        if new == root {
            self.note(format!("warning: {old_name} was moved or emptied, so it is made anew"));
        } else {
            self.leave_logs_of(&root, &new)?;
            self.note(format!("warning: {old_name} is no longer this run's; saving to {new_name}"));
        }
        Ok(true)
    }

    /// Has the logs that were in `old`, which is another's now, go on in `new`. Their earlier rows
    /// stay with the folder that was moved.
    fn leave_logs_of(&mut self, old: &Path, new: &Path) -> Result<(), Error> {
        if self.run.log_dir.as_deref() == Some(old) {
            self.run_file = None;
        }
        let board = self.run.tensorboard.as_mut().map(|board| &mut board.folder);
        for folder in self.run.log_dir.iter_mut().chain(board).filter(|folder| *folder == old) {
            new.clone_into(folder);
        }
        (self.logs, _) = Logs::open(&self.run, self.vocab, self.at.step, &self.team)?;
        Ok(())
    }
}

/// Makes and locks `root` or, if something else has taken its place, a folder beside it.
fn claim(root: &Path, locks: &mut Locks) -> Result<PathBuf, Error> {
    let mut take = |folder: &Path| {
        check_writable(folder)?;
        locks.take(folder).map_err(|problem| Error::writing(folder)(std::io::Error::other(problem)))
    };
    let is_free = match Holder::of(root) {
        Holder::This => true,
        Holder::Another => false,
        Holder::Nobody => foreign::check_logs(root, false).and(foreign::check_latest(root)).is_ok(),
    };
    if is_free && take(root).is_ok() {
        return Ok(root.to_owned());
    }
    let beside =
        unused_path(|n| format!("{}.continued-{n}", root.components().as_path().display()).into());
    take(&beside).map(|()| beside)
}
