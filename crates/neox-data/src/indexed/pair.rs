//! Reading a `.bin`/`.idx` pair.

use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use sha2::{Digest, Sha256};

use super::layout::{HEADER_LEN, Header, IdType, bytes_at, pair_paths};
use crate::files::{self, with_suffix};
use crate::{Error, Result};

/// The fingerprint reads this many blocks of each file,
const FINGERPRINT_BLOCKS: usize = 256;
/// of this many bytes.
const FINGERPRINT_BLOCK_LEN: usize = 16 << 10;

/// A memory-mapped `.bin`/`.idx` pair.
#[derive(Debug)]
pub(crate) struct Pair {
    prefix: PathBuf,
    data: Mmap,
    index: Mmap,
    id_type: IdType,
    documents: usize,
}

impl Pair {
    /// Checks the whole index against the data's length. Either file's name may be the prefix.
    pub(crate) fn open(prefix: &Path) -> Result<Self> {
        let prefix = without_pair_extension(prefix);
        let [data_path, index_path] = pair_paths(&prefix);
        let index = map(&index_path)?;
        let header = Header::parse(&index).map_err(|cause| Error::file(&index_path, cause))?;
        let (id_type, documents) = (header.id_type, header.documents as usize);
        let pair = Self { prefix, data: map(&data_path)?, index, id_type, documents };

        let needed = pair.indexed_bytes().map_err(|cause| Error::file(&index_path, cause))?;
        let found = pair.data.len() as u64;
        if found != needed {
            let fault = if found < needed { "truncated" } else { "too long" };
            let cause = format!(
                "{fault}, or from another pair: {} describes {needed} bytes, but the file has \
                 {found}",
                index_path.display()
            );
            return Err(Error::file(&data_path, cause));
        }
        Ok(pair)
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
        self.documents
    }

    pub(crate) fn tokens(&self) -> u64 {
        (self.data.len() / self.id_type.width()) as u64
    }

    /// Tokens in `document`.
    pub(crate) fn len_of(&self, document: usize) -> u64 {
        u32::from_le_bytes(bytes_at(&self.index, HEADER_LEN + 4 * document)).into()
    }

    /// The numbers stored `within` a document.
    pub(crate) fn values(&self, document: usize, within: Range<u64>) -> impl Iterator<Item = i64> {
        let width = self.id_type.width();
        let byte = |token: u64| self.document_offset(document) as usize + token as usize * width;
        let stored = self.data[byte(within.start)..byte(within.end)].chunks_exact(width);
        stored.map(|bytes| self.id_type.decode(bytes))
    }

    /// The document that holds the pair's token number `position`, and the tokens before it there.
    pub(crate) fn locate(&self, position: u64) -> (usize, u64) {
        let width = self.id_type.width() as u64;
        let (offsets, _) = self.index[HEADER_LEN + 4 * self.documents..].as_chunks::<8>();
        let starts_before = |&offset: &[u8; 8]| u64::from_le_bytes(offset) <= position * width;
        let document = offsets[..self.documents].partition_point(starts_before) - 1;
        (document, position - self.document_offset(document) / width)
    }

    /// Adds both lengths and evenly spread blocks of both files to `digest`.
    pub(crate) fn hash(&self, digest: &mut Sha256) {
        for file in [&self.index, &self.data] {
            digest.update((file.len() as u64).to_le_bytes());
            let stride = file.len().div_ceil(FINGERPRINT_BLOCKS).max(FINGERPRINT_BLOCK_LEN);
            for stretch in file.chunks(stride) {
                digest.update(&stretch[..stretch.len().min(FINGERPRINT_BLOCK_LEN)]);
            }
        }
    }

    /// The error for a `document` that holds what it should not.
    pub(crate) fn fault(&self, document: usize, found: String) -> Error {
        let cause = format!("document {document} holds {found}");
        Error::file(&with_suffix(&self.prefix, ".bin"), cause)
    }

    fn document_offset(&self, document: usize) -> u64 {
        u64::from_le_bytes(bytes_at(&self.index, HEADER_LEN + 4 * self.documents + 8 * document))
    }

    /// Checks that the documents lie back to back, which is what keeps `values` in bounds, and
    /// gives their total size.
    fn indexed_bytes(&self) -> Result<u64, String> {
        (0..self.documents).try_fold(0_u64, |end, document| {
            let (offset, length) = (self.document_offset(document), self.len_of(document));
            if i32::try_from(length).is_err() {
                return Err(format!("damaged: document {document} has a negative length"));
            }
            if offset != end {
                return Err(format!(
                    "damaged: document {document} starts at byte {offset}, \
                     but those before it end at {end}"
                ));
            }
            Ok(end.saturating_add(length * self.id_type.width() as u64))
        })
    }
}

fn map(path: &Path) -> Result<Mmap> {
    let (file, _) = files::open(path)?;
    // SAFETY: a map is sound while nobody changes the file in place. This crate only ever replaces
    // a pair by renaming, and `Corpus` documents the same demand on others.
    unsafe { Mmap::map(&file) }.map_err(Error::reading(path))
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
