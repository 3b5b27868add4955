//! Fills a new folder, whose files appear only once all are whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::{Error, Result, Tensor, TensorInfo, write_safetensors};

/// Fills the folder `to`, which must be new or empty. The first of `texts` is the one that makes it
/// a model. `fetch` gives each of `tensors` by its index, in any float type.
pub(super) fn write<E: From<Error>>(
    to: &Path,
    texts: &[(&str, String)],
    (file, tensors): (&str, &[TensorInfo]),
    mut fetch: impl FnMut(usize) -> Result<Tensor, E>,
) -> Result<(), E> {
    let target = vacant(to)?;
    // A folder that is there already is kept: it may be a mount point, or someone's `.`.
    let existed = target.exists();
    let parent = target.parent().filter(|_| !existed).unwrap_or(&target);
    let draft = fs::create_dir_all(parent)
        .and_then(|()| tempfile::Builder::new().suffix(".partial").tempdir_in(parent))
        .map_err(Error::writing(to))?;

    for (name, text) in texts {
        write_text(&draft.path().join(name), text).map_err(Error::writing(&to.join(name)))?;
    }
    let written = write_safetensors(&draft.path().join(file), tensors, |index| {
        let TensorInfo { name, dtype, .. } = &tensors[index];
        let tensor = fetch(index).map_err(Fault::Tensor)?.cast(*dtype);
        if !tensor.is_finite() {
            let problem = format!("it has a value that is not finite in {dtype}");
            return Err(Fault::Tensor(Error::input(format!("tensor `{name}`"), problem).into()));
        }
        Ok(tensor.bytes)
    });
    match written {
        Err(Fault::Disk(cause)) => Err(Error::writing(&to.join(file))(cause))?,
        Err(Fault::Tensor(error)) => Err(error)?,
        Ok(()) => {}
    }
    let moved = match existed {
        true => move_files(draft.path(), &target, texts[0].0),
        false => fs::rename(&draft, &target),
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

/// `to`, if it is an empty folder; its absolute path, which has a parent, if nothing is there.
fn vacant(to: &Path) -> Result<PathBuf> {
    let found = match fs::read_dir(to).map(|mut entries| entries.next().is_none()) {
        Ok(true) => Ok(to.to_owned()),
        Ok(false) => return Err(Error::file(to, "this folder is not empty; export to a new one")),
        Err(error) if error.kind() == io::ErrorKind::NotFound => std::path::absolute(to),
        Err(error) => Err(error),
    };
    found.map_err(|error| Error::file(to, format!("cannot export to this folder: {error}")))
}

fn move_files(from: &Path, to: &Path, last: &str) -> io::Result<()> {
    let names = fs::read_dir(from)?.map(|entry| Ok(entry?.file_name()));
    let mut names = names.collect::<io::Result<Vec<_>>>()?;
    if names.iter().any(|name| to.join(name).exists()) {
        return Err(io::ErrorKind::DirectoryNotEmpty.into());
    }
    names.sort_by_key(|name| name == last);
    names.iter().try_for_each(|name| fs::rename(from.join(name), to.join(name)))
}

fn write_text(path: &Path, text: &str) -> io::Result<()> {
    let mut file = File::create_new(path)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()
}
