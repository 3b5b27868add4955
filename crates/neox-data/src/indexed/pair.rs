//! Reading a `.bin`/`.idx` pair.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::index::Index;
use super::layout::pair_paths;
use crate::files::{self, with_suffix};
use crate::{Error, Result};

/// The fingerprint reads this many blocks of each file,
const FINGERPRINT_BLOCKS: u64 = 256;
/// of this many bytes.
const FINGERPRINT_BLOCK_LEN: u64 = 16 << 10;
const SPOT_CHECKS: usize = 64;
const SPOT_CHECK_LEN: u64 = 4096;

/// An open `.bin`/`.idx` pair. It maps nothing: a run's resident memory would grow with every page
/// that it had read, and a file cut short under it would kill it.
#[derive(Debug)]
pub(crate) struct Pair {
    prefix: PathBuf,
    data: File,
    data_path: PathBuf,
    index: Index,
}

impl Pair {
    /// Checks the whole index against the data's length, and adds the fingerprint of both files to
    /// `digest`. Either file's name may be the prefix.
    pub(crate) fn open(prefix: &Path, digest: &mut Sha256) -> Result<Self> {
        files::allow_many_open();
        let prefix = without_pair_extension(prefix);
        let [data_path, index_path] = pair_paths(&prefix);
        let (index_file, index_size) = files::open(&index_path)?;
        let index = Index::read(&index_file, index_size, &index_path)?;
        let ((data, found), needed) = (files::open(&data_path)?, index.bytes());
        if found != needed {
            let fault = if found < needed { "truncated" } else { "too long" };
            let cause = format!(
                "{fault}, or from another pair: {} describes {needed} bytes, but the file has \
                 {found}",
                index_path.display()
            );
            return Err(Error::file(&data_path, cause));
        }
        hash(&index_file, index_size, digest).map_err(Error::reading(&index_path))?;
        hash(&data, found, digest).map_err(Error::reading(&data_path))?;
        Ok(Self { prefix, data, data_path, index })
    }

    /// Whether `path` names a pair, or what is left of one, and not text.
    pub(crate) fn is_meant_by(path: &Path) -> bool {
        let present = pair_paths(path).map(|file| file.exists());
        present == [true, true]
            || has_pair_extension(path)
            || (present.contains(&true) && !path.exists())
    }

    pub(crate) fn prefix(&self) -> &Path {
        &self.prefix
    }

    pub(crate) fn documents(&self) -> usize {
        self.index.lengths.len()
    }

    pub(crate) fn tokens(&self) -> u64 {
        self.index.tokens
    }

    /// Tokens in `document`.
    pub(crate) fn len_of(&self, document: usize) -> u64 {
        self.index.lengths[document].into()
    }

    /// The numbers stored `within` a document.
    pub(crate) fn values(&self, document: usize, within: Range<u64>) -> Result<Vec<i64>> {
        let (id_type, width) = (self.index.id_type, self.index.id_type.width());
        let offset = (self.index.start_of(document) + within.start) * width as u64;
        let stored =
            files::read_at(&self.data, offset, (within.end - within.start) as usize * width)
                .map_err(Error::reading(&self.data_path))?;
        Ok(id_type.decode(&stored))
    }

    /// Some documents from all over it, with the last few thousand places of each: enough to tell
    /// what kind of pair it is, without reading it.
    pub(crate) fn spot_checks(&self) -> impl Iterator<Item = (usize, Range<u64>)> {
        let step = self.documents().div_ceil(SPOT_CHECKS).max(1);
        (0..self.documents()).step_by(step).map(|document| {
            let len = self.len_of(document);
            (document, len.saturating_sub(SPOT_CHECK_LEN)..len)
        })
    }

    /// Whether either file of a pair is at `prefix`.
    pub(crate) fn is_at(prefix: &Path) -> bool {
        pair_paths(prefix).iter().any(|file| file.exists())
    }

    /// A document that starts shortly before token number `position`, and the tokens between them.
    pub(crate) fn locate(&self, position: u64) -> (usize, u64) {
        self.index.locate(position)
    }

    /// The error for a `document` that holds what it should not.
    pub(crate) fn fault(&self, document: usize, found: String) -> Error {
        Error::file(&self.data_path, format!("document {document} holds {found}"))
    }
}

/// Adds the `size` of `file`, and evenly spread blocks of it, to `digest`.
fn hash(file: &File, size: u64, digest: &mut Sha256) -> std::io::Result<()> {
    digest.update(size.to_le_bytes());
    let stride = size.div_ceil(FINGERPRINT_BLOCKS).max(FINGERPRINT_BLOCK_LEN);
    for start in (0..size).step_by(stride as usize) {
        let len = FINGERPRINT_BLOCK_LEN.min(size - start);
        digest.update(files::read_at(file, start, len as usize)?);
    }
    Ok(())
}

fn has_pair_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "bin" || extension == "idx")
}

fn without_pair_extension(path: &Path) -> PathBuf {
    if has_pair_extension(path) && !with_suffix(path, ".idx").exists() {
        path.with_extension("")
    } else {
        path.to_owned()
    }
}
