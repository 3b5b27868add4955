//! A JSON Lines file of rows in the order of their `step`, which a resumed run carries on.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::Error;

pub(crate) struct Rows {
    path: PathBuf,
    file: File,
}

impl Rows {
    pub fn path(folder: &Path, name: &str) -> PathBuf {
        folder.join(format!("{name}.jsonl"))
    }

    /// Opens the file to carry on after `step`, and shows `at_step` each line of that step.
    ///
    /// Rows past that step are about to be trained again. They move to a file of their own,
    /// whose path is returned, so that each step is in this one once and none is lost.
    pub fn open(
        folder: &Path,
        name: &str,
        step: u64,
        at_step: impl FnMut(&[u8]),
    ) -> Result<(Self, Option<PathBuf>), Error> {
        let path = Self::path(folder, name);
        let open = || {
            fs::create_dir_all(folder)?;
            let mut file = OpenOptions::new()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .open(&path)?;
            let kept = scan(&file, step, at_step)?;
            let moved = (kept < file.metadata()?.len())
                .then(|| move_tail(&mut file, kept, folder, name))
                .transpose()?;
            file.seek(SeekFrom::End(0))?;
            Ok((Self { path: path.clone(), file }, moved))
        };
        open().map_err(Error::writing(&path))
    }

    pub fn append(&mut self, row: &serde_json::Value) -> Result<(), Error> {
        self.file.write_all(format!("{row}\n").as_bytes()).map_err(Error::writing(&self.path))
    }

    pub fn sync(&mut self) -> Result<(), Error> {
        put_back(&mut self.file, &self.path)
            .and_then(|()| self.file.sync_data())
            .map_err(Error::writing(&self.path))
    }
}

/// If nothing is at `path` any more, copies the open `file` there and goes on with the copy.
pub(crate) fn put_back(file: &mut File, path: &Path) -> io::Result<()> {
    if path.symlink_metadata().is_ok() {
        return Ok(());
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut old = std::mem::replace(file, File::create_new(path)?);
    old.rewind().and_then(|()| io::copy(&mut old, file)).map(drop)
}

/// The length of the whole rows up to `step`.
fn scan(file: &File, step: u64, mut at_step: impl FnMut(&[u8])) -> io::Result<u64> {
    #[derive(Deserialize)]
    struct Row {
        step: u64,
    }
    let (mut reader, mut line, mut kept) = (BufReader::new(file), Vec::new(), 0);
    while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        // A line that is not a row is somebody's edit, and stays.
        match serde_json::from_slice::<Row>(&line) {
            Ok(row) if row.step > step => break,
            Ok(row) if row.step == step => at_step(&line),
            _ => {}
        }
        kept += line.len() as u64;
        line.clear();
    }
    Ok(kept)
}

fn move_tail(file: &mut File, kept: u64, folder: &Path, name: &str) -> io::Result<PathBuf> {
    let path = crate::unused_path(|n| Rows::path(folder, &format!("{name}.superseded-{n}")));
    file.seek(SeekFrom::Start(kept))?;
    let mut tail = File::create_new(&path)?;
    io::copy(file, &mut tail)?;
    tail.sync_data()?;
    file.set_len(kept)?;
    Ok(path)
}
