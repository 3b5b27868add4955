//! Keeps two trainers out of one folder.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{process, thread};

/// What a trainer locks in each folder that it writes to. The system lets go when the process
/// ends, however it does. The file stays: removing it would let two processes lock two files.
pub const LOCK_FILE: &str = ".lock";

/// A process that has just been killed holds its lock while its memory is being freed.
const PATIENCE: Duration = Duration::from_secs(3);

/// Whose process the lock file of a folder names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    /// This one.
    This,
    /// Another.
    Another,
    /// There is no such file.
    Nobody,
}

impl Holder {
    /// That of `folder`.
    pub fn of(folder: &Path) -> Self {
        use io::ErrorKind::{NotADirectory, NotFound};
        match fs::read_to_string(folder.join(LOCK_FILE)) {
            Ok(id) if id != process::id().to_string() => Self::Another,
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => Self::Nobody,
            // Windows lets nobody read a locked file, nor move its folder.
            _ => Self::This,
        }
    }
}

/// The folders that this run has locked, by their real paths.
#[derive(Default)]
pub struct Locks {
    held: Vec<(PathBuf, File)>,
    /// Lines for the user, on folders that cannot be locked.
    pub notes: Vec<String>,
}

impl Locks {
    /// Locks `folder`, unless this run has already.
    pub fn take(&mut self, folder: &Path) -> Result<(), String> {
        let (path, name) = (folder.join(LOCK_FILE), folder.display());
        let unwritable = |error| format!("cannot write {name}: {error}");
        let real = folder.canonicalize().map_err(unwritable)?;
        if self.held.iter().any(|(held, _)| *held == real) && Holder::of(folder) == Holder::This {
            return Ok(());
        }
        let mut file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path)
            .map_err(unwritable)?;
        let started = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) if started.elapsed() < PATIENCE => {
                    thread::sleep(Duration::from_millis(50));
                }
                Err(TryLockError::WouldBlock) => {
                    let id = fs::read_to_string(&path).ok().and_then(|id| id.parse::<u32>().ok());
                    let who = id.map(|id| format!(" (process {id})")).unwrap_or_default();
                    return Err(format!(
                        "another trainer{who} is using {name}; stop it, or use another folder"
                    ));
                }
                // Some cluster file systems have no locks.
                Err(TryLockError::Error(error)) => {
                    let note = format!("cannot lock {name}, so start no second run there: {error}");
                    self.notes.push(note);
                    break;
                }
            }
        }
        let mut held = Vec::new();
        (&file).take(64).read_to_end(&mut held).map_err(unwritable)?;
        // A power cut can leave zeros in place of a process's number.
        if !held.iter().all(|byte| byte.is_ascii_digit() || *byte == 0) {
            let path = path.display();
            return Err(format!("{path} is not a lock of neox8's; move it, or use another folder"));
        }
        file.set_len(0)
            .and_then(|()| file.rewind())
            .and_then(|()| write!(file, "{}", process::id()))
            .map_err(unwritable)?;
        self.held.push((real, file));
        Ok(())
    }
}
