//! Reading a `.bin`/`.idx` pair.

use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use sha2::{Digest, Sha256};

use super::layout::{HEADER_LEN, Header, IdType, bytes_at, pair_paths};
use crate::files::{self, with_suffix};
use crate::{Error, Result, Tokenizer, cache};

/// The fingerprint reads this many blocks of each file,
const FINGERPRINT_BLOCKS: usize = 256;
/// of this many bytes.
const FINGERPRINT_BLOCK_LEN: usize = 16 << 10;

/// Tokenised documents in a memory-mapped `.bin`/`.idx` pair.
///
/// The files must not be changed in place while they are open. Replacing them is safe.
#[derive(Debug)]
pub struct Corpus {
    prefix: PathBuf,
    data: Mmap,
    index: Mmap,
    id_type: IdType,
    documents: usize,
}

impl Corpus {
    /// Opens `<prefix>.bin` and `<prefix>.idx`, and checks the whole index against the data's
    /// length. The name of either file may stand for the prefix.
    pub fn open(prefix: &Path) -> Result<Self> {
        let prefix = without_pair_extension(prefix);
        let [data_path, index_path] = pair_paths(&prefix);
        let index = map(&index_path)?;
        let header = Header::parse(&index).map_err(|cause| Error::file(&index_path, cause))?;
        let (id_type, documents) = (header.id_type, header.documents as usize);
        let corpus = Self { prefix, data: map(&data_path)?, index, id_type, documents };

        let needed = corpus.indexed_bytes().map_err(|cause| Error::file(&index_path, cause))?;
        let found = corpus.data.len() as u64;
        if found != needed {
            let fault = if found < needed { "truncated" } else { "too long" };
            let cause = format!(
                "{fault}, or from another pair: {} describes {needed} bytes, but the file has \
                 {found}",
                index_path.display()
            );
            return Err(Error::file(&data_path, cause));
        }
        Ok(corpus)
    }

    /// Opens a prefix as [`open`](Self::open) does, or else tokenises a text or JSON Lines file,
    /// with an end-of-document token after each document.
    ///
    /// The tokens are kept under `cache_dir`, by the file's content and the tokenizer, so each
    /// pairing is tokenised once. `None` stands for `NEOX8_CACHE`, or else `neox8` in the user's
    /// cache folder. [`Preprocess`](crate::Preprocess) says how files become documents.
    pub fn open_or_tokenize(
        path: &Path,
        tokenizer: &Tokenizer,
        cache_dir: Option<&Path>,
    ) -> Result<Self> {
        let present = pair_paths(path).map(|file| file.exists());
        if present == [true, true] || has_pair_extension(path) {
            Self::open(path)
        } else if path.try_exists().map_err(Error::reading(path))? {
            cache::tokenized(path, tokenizer, cache_dir)
        } else if present.contains(&true) {
            // Its error names the missing half.
            Self::open(path)
        } else {
            Err(nothing_at(path))
        }
    }

    /// The number of documents.
    pub fn documents(&self) -> usize {
        self.documents
    }

    /// The number of tokens in all documents.
    pub fn tokens(&self) -> u64 {
        (self.data.len() / self.id_type.width()) as u64
    }

    /// The token ids of document `index`.
    pub fn document(&self, index: usize) -> Result<Vec<u32>> {
        if index >= self.documents {
            let cause = format!("there is no document {index} among {}", self.documents);
            return Err(Error::file(&self.prefix, cause));
        }
        let mut ids = Vec::new();
        self.read(index, 0..self.document_len(index), u64::MAX, &mut ids)?;
        Ok(ids)
    }

    /// A hex digest for noticing that the data changed; moving or copying the pair keeps it.
    ///
    /// It covers both lengths and all of a file up to 4 MiB. Of a larger file it covers 4 MiB, in
    /// evenly spread blocks, so an edit between them that keeps every length can escape it.
    pub fn fingerprint(&self) -> String {
        let mut digest = Sha256::new();
        for file in [&self.index, &self.data] {
            digest.update((file.len() as u64).to_le_bytes());
            let stride = file.len().div_ceil(FINGERPRINT_BLOCKS).max(FINGERPRINT_BLOCK_LEN);
            for stretch in file.chunks(stride) {
                digest.update(&stretch[..stretch.len().min(FINGERPRINT_BLOCK_LEN)]);
            }
        }
        format!("{:x}", digest.finalize())
    }

    /// The path of the pair, less `.bin` and `.idx`. For tokenised text it lies in the cache.
    pub fn prefix(&self) -> &Path {
        &self.prefix
    }

    /// Tokens in `document`.
    pub(crate) fn document_len(&self, document: usize) -> u64 {
        u32::from_le_bytes(bytes_at(&self.index, HEADER_LEN + 4 * document)).into()
    }

    /// Appends tokens `within` a document to `ids`, refusing any outside `0..vocab_size`.
    pub(crate) fn read(
        &self,
        document: usize,
        within: Range<u64>,
        vocab_size: u64,
        ids: &mut Vec<u32>,
    ) -> Result<()> {
        let width = self.id_type.width();
        let byte = |token: u64| self.document_offset(document) as usize + token as usize * width;
        for stored in self.data[byte(within.start)..byte(within.end)].chunks_exact(width) {
            let id = self.id_type.decode(stored);
            let fault = match u32::try_from(id) {
                Ok(id) if u64::from(id) < vocab_size => {
                    ids.push(id);
                    continue;
                }
                Ok(_) => format!(
                    "but the vocabulary has {vocab_size} entries; \
                     use the tokenizer that made this file"
                ),
                Err(_) => "which no tokenizer gives; the file is damaged".to_owned(),
            };
            let cause = format!("document {document} holds token id {id}, {fault}");
            return Err(Error::file(&with_suffix(&self.prefix, ".bin"), cause));
        }
        Ok(())
    }

    fn document_offset(&self, document: usize) -> u64 {
        u64::from_le_bytes(bytes_at(&self.index, HEADER_LEN + 4 * self.documents + 8 * document))
    }

    /// Checks that the documents lie back to back, which is what keeps `read` in bounds, and
    /// gives their total size.
    fn indexed_bytes(&self) -> Result<u64, String> {
        (0..self.documents).try_fold(0_u64, |end, document| {
            let (offset, length) = (self.document_offset(document), self.document_len(document));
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

fn nothing_at(path: &Path) -> Error {
    let mut cause = "there is no such file, and no .bin/.idx pair with this prefix".to_owned();
    // People pass what they gave `preprocess`, which added to it.
    let preprocessed = with_suffix(path, "_text_document");
    if with_suffix(&preprocessed, ".idx").exists() {
        cause += &format!("; did you mean {}?", preprocessed.display());
    }
    Error::file(path, cause)
}
