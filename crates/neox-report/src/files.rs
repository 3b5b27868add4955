//! Reads files that another process may be writing, and writes files that one may be reading.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;

use neox_metrics::WriteError;
use serde::de::DeserializeOwned;

use crate::Error;

/// The contents of a JSON file, or `None` if there is no such file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let parse = |file| serde_json::from_reader(file).map_err(|error| Error::read(path, error));
    open(path)?.map(parse).transpose()
}

/// Hands `take` each row of a JSON Lines file, and returns how many lines were not rows.
///
/// A missing file has no rows. A last line without its end is still being written, and is not
/// counted as damaged.
pub fn read_rows<T: DeserializeOwned>(path: &Path, mut take: impl FnMut(T)) -> Result<u64, Error> {
    let Some(mut file) = open(path)? else {
        return Ok(0);
    };
    let (mut line, mut damaged) = (Vec::new(), 0);
    while file.read_until(b'\n', &mut line).map_err(|error| Error::read(path, error))? > 0 {
        match serde_json::from_slice(&line).or_else(|_| serde_json::from_str(&as_json(&line))) {
            Ok(row) => take(row),
            Err(_) => damaged += u64::from(line.ends_with(b"\n") && !line.trim_ascii().is_empty()),
        }
        line.clear();
    }
    Ok(damaged)
}

/// Python writes these words for the numbers that JSON lacks. neox8 writes null.
fn as_json(line: &[u8]) -> String {
    let line = String::from_utf8_lossy(line).into_owned();
    ["NaN", "-Infinity", "Infinity"].iter().fold(line, |line, word| line.replace(word, "null"))
}

fn open(path: &Path) -> Result<Option<BufReader<File>>, Error> {
    match File::open(path) {
        Ok(file) => Ok(Some(BufReader::new(file))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::read(path, error)),
    }
}

/// Writes a file, and the folders above it, so that a reader sees all of the old or of the new.
pub fn replace_file(path: &Path, contents: &str) -> Result<(), Error> {
    let write = || {
        // A rename would put a plain file in the place of a link, a pipe or /dev/stdout.
        if path.symlink_metadata().is_ok_and(|existing| !existing.is_file()) {
            return fs::write(path, contents);
        }
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        // `File::create_new` follows the umask, where a temporary file would be its owner's alone.
        let mut draft = tempfile::Builder::new().make_in(folder, |name| File::create_new(name))?;
        draft.write_all(contents.as_bytes())?;
        draft.as_file().sync_all()?;
        Ok(draft.persist(path).map(drop)?)
    };
    Ok(write().map_err(WriteError::at(path))?)
}
