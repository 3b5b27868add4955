//! Fills a new folder, whose files appear only once all are whole.

use std::fs::{self, DirEntry, File};
use std::io::{self, Write};
use std::path::Path;

use super::draft::{self, Draft};
use super::shards::Shards;
use crate::{Error, Result, Tensor, TensorInfo, write_safetensors};

/// Fills the folder `to`, which must be new or empty. The first of `texts` is the one that makes it
/// a model. `fetch` gives each of `tensors` by its index, in any float type.
pub(super) fn write<E: From<Error>>(
    to: &Path,
    texts: &[(&str, String)],
    (shards, tensors): (&Shards, &[TensorInfo]),
    mut fetch: impl FnMut(usize) -> Result<Tensor, E>,
) -> Result<(), E> {
    let absolute = std::path::absolute(to).map_err(|error| cannot_export(to, error))?;
    absolute.ancestors().take(2).for_each(draft::remove_abandoned);
    // A folder that is there already is kept: it may be a mount point, or someone's `.`.
    let existed = exists_empty(to)?;
    let parent = absolute.parent().filter(|_| !existed).unwrap_or(&absolute);
    let draft = Draft::create(parent).map_err(Error::writing(to))?;

    for (name, text) in texts {
        write_text(&draft.path().join(name), text).map_err(Error::writing(&to.join(name)))?;
    }
    let mut finite_bytes = |index: usize| {
        let TensorInfo { name, dtype, .. } = &tensors[index];
        let tensor = fetch(index).map_err(Fault::Tensor)?.cast(*dtype);
        if !tensor.is_finite() {
            let problem = format!("it has a value that is not finite in {dtype}");
            return Err(Fault::Tensor(Error::input(format!("tensor `{name}`"), problem).into()));
        }
        Ok(tensor.bytes)
    };
    for (file, run) in shards {
        let fetch = |index| finite_bytes(run.start + index);
        match write_safetensors(&draft.path().join(file), &tensors[run.clone()], fetch) {
            Err(Fault::Disk(cause)) => Err(Error::writing(&to.join(file))(cause))?,
            Err(Fault::Tensor(error)) => Err(error)?,
            Ok(()) => {}
        }
    }
    let moved = match existed {
        true => draft.move_out(texts[0].0),
        false => fs::rename(draft.path(), &absolute),
    };
    Ok(moved.map_err(Error::writing(to))?)
}

enum Fault<E> {
    Disk(io::Error),
    Tensor(E),
}

impl<E> From<io::Error> for Fault<E> {
    fn from(error: io::Error) -> Self {
        Self::Disk(error)
    }
}

/// Whether the folder is there. One that holds anything but drafts is refused.
fn exists_empty(to: &Path) -> Result<bool> {
    let is_draft = |entry: io::Result<DirEntry>| entry.is_ok_and(|it| draft::is_draft(&it));
    match fs::read_dir(to).map(|mut entries| entries.all(is_draft)) {
        Ok(true) => Ok(true),
        Ok(false) => Err(Error::file(to, "this folder is not empty; export to a new one")),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(cannot_export(to, error)),
    }
}

fn cannot_export(to: &Path, error: io::Error) -> Error {
    Error::file(to, format!("cannot export to this folder: {error}"))
}

fn write_text(path: &Path, text: &str) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()
}
