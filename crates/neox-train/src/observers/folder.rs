//! What a run does when its folder is moved or removed under it.

use std::path::{Path, PathBuf};

use neox_metrics::{WriteError, check_writable, unused_path};
use neox_store::{Holder, Locks, foreign};

use crate::Error;
use crate::session::Session;

/// Makes the `save` folder anew if it is gone, and then returns where it is.
pub(super) fn reclaim(session: &mut Session, locks: &mut Locks) -> Result<Option<PathBuf>, Error> {
    let (Some(saver), groups) = (&mut session.saver, &session.groups) else {
        return Ok(None);
    };
    let root = saver.root().to_owned();
    let is_lost = || saver.has_lost_track() || Holder::of(&root) != Holder::This;
    if !groups.any(groups.leads() && is_lost()) {
        return Ok(None);
    }
    let claimed = groups.leads().then(|| claim(&root, locks)).transpose();
    let new = groups.gather(&groups.agree(claimed)?).swap_remove(0);
    let new = new.expect("the leader has claimed one");
    saver.go_on_in(new.clone());
    let (old_name, new_name) = (root.display(), new.display());
    if new == root {
        session.note(format!("warning: {old_name} was moved or emptied, so it is made anew"));
        return Ok(Some(new));
    }
    // The logs' earlier rows stay with the folder that was moved.
    let run = &mut session.run;
    let board = run.tensorboard.as_mut().map(|board| &mut board.folder);
    for folder in run.log_dir.iter_mut().chain(board).filter(|folder| **folder == root) {
        new.clone_into(folder);
    }
    session.open_logs()?;
    session.note(format!("warning: {old_name} is no longer this run's; saving to {new_name}"));
    Ok(Some(new))
}

/// Makes and locks `root` or, if something else has taken its place, a folder beside it.
fn claim(root: &Path, locks: &mut Locks) -> Result<PathBuf, WriteError> {
    let mut take = |folder: &Path| {
        check_writable(folder)?;
        locks.take(folder).map_err(|problem| WriteError::at(folder)(std::io::Error::other(problem)))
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
