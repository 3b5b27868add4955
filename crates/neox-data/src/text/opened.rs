//! Opens an input as often as need be, even if it is a pipe.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{Error, Result, files};

const STANDARD_INPUT: [&str; 4] = ["-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"];

/// What each pipe gave this process. The files have no names, and so are gone when it is.
static COPIES: Mutex<BTreeMap<PathBuf, Opened>> = Mutex::new(BTreeMap::new());

/// An open input. Each clone has a position of its own.
#[derive(Clone)]
pub(crate) struct Opened {
    file: Arc<File>,
    pub len: u64,
    position: u64,
}

/// Whether `path` is `-`, standard input by another name, or a pipe. Only one process can read it.
pub fn is_pipe(path: &Path) -> bool {
    #[cfg(unix)]
    if path.metadata().is_ok_and(|it| std::os::unix::fs::FileTypeExt::is_fifo(&it.file_type())) {
        return true;
    }
    // Its writer may have removed it since.
    is_standard_input(path) || copies().contains_key(&key(path))
}

fn copies() -> MutexGuard<'static, BTreeMap<PathBuf, Opened>> {
    COPIES.lock().unwrap_or_else(PoisonError::into_inner)
}

fn key(path: &Path) -> PathBuf {
    match is_standard_input(path) {
        true => STANDARD_INPUT[0].into(),
        false => std::path::absolute(path).unwrap_or_else(|_| path.to_owned()),
    }
}

fn is_standard_input(path: &Path) -> bool {
    STANDARD_INPUT.iter().any(|name| path == Path::new(name))
}

impl Opened {
    /// The first use of a pipe waits for its end.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        Self::open_up_to(path, u64::MAX)
    }

    /// For a caller that refuses an input of `most` bytes, so that no more of a pipe is waited for.
    pub(super) fn open_up_to(path: &Path, most: u64) -> Result<Self> {
        if !is_pipe(path) {
            let (file, len) = files::open(path)?;
            return Ok(Self { file: file.into(), len, position: 0 });
        }
        let (key, mut copies) = (key(path), copies());
        if let Some(copy) = copies.get(&key) {
            return Ok(copy.clone());
        }
        let copy = Self::copy_pipe(path, most)?;
        Ok(copies.entry(key).or_insert(copy).clone())
    }

    fn copy_pipe(path: &Path, most: u64) -> Result<Self> {
        let pipe: Box<dyn Read> = if !is_standard_input(path) {
            Box::new(File::open(path).map_err(Error::reading(path))?)
        } else if io::stdin().is_terminal() {
            return Err(Error::file(
                path,
                "standard input is a terminal; pipe the data in, or name a file",
            ));
        } else {
            Box::new(io::stdin())
        };
        let folder = std::env::temp_dir();
        let failed = Error::changing("keep the piped data in", &folder);
        let mut file = tempfile::tempfile_in(&folder).map_err(&failed)?;
        let len = io::copy(&mut pipe.take(most), &mut file).map_err(&failed)?;
        if len == most {
            return Err(Error::file(path, format!("it is over {} MiB", most >> 20)));
        }
        Ok(Self { file: file.into(), len, position: 0 })
    }

    pub(super) fn at(&self, position: u64) -> Self {
        Self { position, ..self.clone() }
    }
}

impl Read for Opened {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = files::read_some_at(&self.file, self.position, buffer)?;
        self.position += read as u64;
        Ok(read)
    }
}
