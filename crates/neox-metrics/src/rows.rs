use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::files::put_back;
use crate::{EvaluationRow, HeldOut, WriteError, unused_path};

/// The file with a [`Row`](crate::Row) for each step and each evaluation.
pub const METRICS: &str = "metrics.jsonl";
/// The file with the readings of the precision monitor.
pub const PRECISION: &str = "precision.jsonl";

/// The validation losses in the metrics of `folder` by step, if it has any metrics.
pub fn validation_losses(folder: &Path) -> Option<HashMap<u64, f64>> {
    let lines = BufReader::new(File::open(folder.join(METRICS)).ok()?).split(b'\n');
    let rows = lines.map_while(Result::ok).filter_map(|line| EvaluationRow::finite_in(&line));
    let validations = rows.filter(|row| row.result().0 == HeldOut::Validation);
    Some(validations.map(|row| (row.step, row.result().1)).collect())
}

/// A JSON Lines file of rows in the order of their `step`, which a resumed run carries on.
pub struct Rows {
    path: PathBuf,
    file: File,
}

impl Rows {
    /// Opens the file to carry on after `step`, and shows `at_step` each line of that step.
    ///
    /// Rows past that step are about to be trained again. They move to a file of their own,
    /// whose path is returned, so that each step is in this one once and none is lost.
    pub fn open(
        path: PathBuf,
        step: u64,
        at_step: impl FnMut(&[u8]),
    ) -> Result<(Self, Option<PathBuf>), WriteError> {
        let open = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            let mut file =
                File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
            let kept = scan(&file, step, at_step)?;
            let moved = (kept < file.metadata()?.len())
                .then(|| move_tail(&mut file, kept, &path))
                .transpose()?;
            file.seek(SeekFrom::End(0))?;
            Ok((Self { path: path.clone(), file }, moved))
        };
        open().map_err(WriteError::at(&path))
    }

    /// Adds a line.
    pub fn append(&mut self, row: &impl Serialize) -> Result<(), WriteError> {
        let line = format!("{}\n", serde_json::json!(row));
        self.file.write_all(line.as_bytes()).map_err(WriteError::at(&self.path))
    }

    /// Makes it durable. If it has been moved or removed, it is first put back, whole.
    pub fn sync(&mut self) -> Result<(), WriteError> {
        put_back(&mut self.file, &self.path)
            .and_then(|()| self.file.sync_data())
            .map_err(WriteError::at(&self.path))
    }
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

fn move_tail(file: &mut File, kept: u64, path: &Path) -> io::Result<PathBuf> {
    let path = unused_path(|n| path.with_extension(format!("superseded-{n}.jsonl")));
    file.seek(SeekFrom::Start(kept))?;
    let mut tail = File::create_new(&path)?;
    io::copy(file, &mut tail)?;
    tail.sync_data()?;
    file.set_len(kept)?;
    Ok(path)
}
