//! Writes a new GGUF file, which appears only once it is whole.

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::Path;

use gguf_rs_lib::GGUFError;
use gguf_rs_lib::format::{GGUF_DEFAULT_ALIGNMENT, GGUFHeader};
use gguf_rs_lib::tensor::{TensorData, TensorInfo, TensorShape};
use gguf_rs_lib::writer::GGUFStreamWriter;
use tempfile::TempPath;

use super::encoding::GgmlType;
use super::metadata::Metadata;
use crate::export::draft::{self, Draft};
use crate::{Error, Result, Tensor};

const ALIGNMENT: u64 = GGUF_DEFAULT_ALIGNMENT as u64;

/// A tensor as the file lists it.
pub(super) struct Entry {
    pub name: String,
    /// Outermost first. The file has them the other way round.
    pub shape: Vec<usize>,
    pub ggml_type: GgmlType,
}

/// Writes the file `to`, which must be new. `fetch` gives each of `entries` by its index, in any
/// float type.
pub(super) fn write<E: From<Error>>(
    to: &Path,
    metadata: &Metadata,
    entries: &[Entry],
    mut fetch: impl FnMut(usize) -> Result<Tensor, E>,
) -> Result<(), E> {
    let cannot = |error| Error::file(to, format!("cannot export to this file: {error}"));
    let absolute = std::path::absolute(to).map_err(cannot)?;
    let parent = absolute.parent().unwrap_or(&absolute);
    draft::remove_abandoned(parent);
    match to.symlink_metadata() {
        Ok(_) => Err(Error::file(to, "this exists already; export to a new file"))?,
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        Err(error) => Err(cannot(error))?,
    }
    let draft = Draft::create(parent).map_err(Error::writing(to))?;
    let path = draft.path().join("model.gguf");
    let file = File::create_new(&path).map_err(Error::writing(to))?;

    let failed = |error| match error {
        GGUFError::Io(cause) => Error::writing(to)(cause),
        other => Error::file(to, other),
    };
    let mut writer = GGUFStreamWriter::new(BufWriter::new(&file));
    let infos = write_header(&mut writer, metadata, entries).map_err(failed)?;
    for (index, (Entry { name, ggml_type, .. }, info)) in entries.iter().zip(&infos).enumerate() {
        let Some(bytes) = ggml_type.encode(fetch(index)?) else {
            let problem = format!("it has a value that is not finite in {ggml_type}");
            return Err(Error::input(format!("tensor `{name}`"), problem).into());
        };
        writer.write_tensor_data(info, &TensorData::new_owned(bytes)).map_err(failed)?;
    }
    writer.finalize().map_err(failed)?;
    // ggml pads the last tensor too.
    let length = writer.position().next_multiple_of(ALIGNMENT);
    file.set_len(length).and_then(|()| file.sync_all()).map_err(Error::writing(to))?;
    let moved = TempPath::try_from_path(path).and_then(|it| Ok(it.persist_noclobber(to)?));
    Ok(moved.map_err(Error::writing(to))?)
}

fn write_header(
    writer: &mut GGUFStreamWriter<impl io::Write>,
    Metadata(metadata): &Metadata,
    entries: &[Entry],
) -> gguf_rs_lib::Result<Vec<TensorInfo>> {
    let (mut infos, mut offset) = (Vec::new(), 0);
    for Entry { name, shape, ggml_type } in entries {
        let shape = TensorShape::new(shape.iter().rev().map(|&extent| extent as u64).collect())?;
        let info = TensorInfo::new(name.clone(), shape, ggml_type.codes().0, offset);
        offset += info.checked_expected_data_size()?.next_multiple_of(ALIGNMENT);
        infos.push(info);
    }
    writer.write_header(&GGUFHeader::new(infos.len() as u64, metadata.len() as u64))?;
    writer.write_metadata(metadata)?;
    writer.write_tensor_infos(&infos)?;
    writer.align_for_tensor_data()?;
    Ok(infos)
}
