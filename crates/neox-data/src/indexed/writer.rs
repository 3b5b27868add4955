//! Writing a `.bin`/`.idx` pair.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;

use super::layout::{HEADER_LEN, Header, IdType, pair_paths};
use crate::files::{self, PartialFile};
use crate::{Error, Result};

/// Streams documents into a pair, in memory that does not grow with their number.
pub(crate) struct PairWriter {
    data: BufWriter<File>,
    index: BufWriter<File>,
    data_file: PartialFile,
    index_file: PartialFile,
    header: Header,
}

impl PairWriter {
    /// Starts a pair for ids below `vocab_size`. One already at `prefix` stays until `commit`.
    pub(crate) fn for_tokens(prefix: &Path, vocab_size: usize) -> Result<Self> {
        Self::create(prefix, IdType::for_vocabulary(vocab_size))
    }

    /// The same for labels, which can be negative.
    pub(crate) fn for_labels(prefix: &Path) -> Result<Self> {
        Self::create(prefix, IdType::I32)
    }

    fn create(prefix: &Path, id_type: IdType) -> Result<Self> {
        let [data_path, index_path] = pair_paths(prefix);
        let data_file = PartialFile::create(data_path)?;
        let index_file = PartialFile::create(index_path)?;
        let mut index = BufWriter::new(index_file.handle()?);
        // The header stays blank until the end, so an unfinished index is never taken for one.
        index.write_all(&[0; HEADER_LEN]).map_err(Error::writing(index_file.target()))?;
        Ok(Self {
            data: BufWriter::with_capacity(1 << 20, data_file.handle()?),
            index,
            data_file,
            index_file,
            header: Header { id_type, documents: 0 },
        })
    }

    pub(crate) fn push(&mut self, mut document: impl ExactSizeIterator<Item = i64>) -> Result<()> {
        let length = i32::try_from(document.len()).map_err(|_| {
            Error::file(self.index_file.target(), "a document is too long for the format")
        })?;
        let width = self.header.id_type.width();
        document
            .try_for_each(|id| self.data.write_all(&id.to_le_bytes()[..width]))
            .map_err(Error::writing(self.data_file.target()))?;
        self.header.documents += 1;
        self.index
            .write_all(&length.to_le_bytes())
            .map_err(Error::writing(self.index_file.target()))
    }

    /// Shows `visit` each document so far, read back from the disk.
    pub(crate) fn replay(&mut self, mut visit: impl FnMut(&[i64]) -> Result<()>) -> Result<()> {
        self.data.flush().map_err(Error::writing(self.data_file.target()))?;
        self.index.flush().map_err(Error::writing(self.index_file.target()))?;
        let mut data = BufReader::new(self.data_file.reopen()?);
        let mut lengths = BufReader::new(self.index_file.reopen()?);
        let failed = Error::reading(self.data_file.target());
        lengths.seek(SeekFrom::Start(HEADER_LEN as u64)).map_err(&failed)?;
        let id_type = self.header.id_type;
        for _ in 0..self.header.documents {
            let length = next_length(&mut lengths).map_err(&failed)?;
            let mut stored = vec![0; length as usize * id_type.width()];
            data.read_exact(&mut stored).map_err(&failed)?;
            let ids = stored.chunks_exact(id_type.width()).map(|bytes| id_type.decode(bytes));
            visit(&ids.collect::<Vec<_>>())?;
        }
        Ok(())
    }

    /// Completes `pairs` that belong together, and only then gives any file its name.
    pub(crate) fn commit(mut pairs: Vec<Self>) -> Result<()> {
        pairs.iter_mut().try_for_each(Self::complete)?;
        // Old indexes go first and each new one comes last: an index never meets other data.
        for pair in pairs.iter().rev() {
            files::remove_if_present(pair.index_file.target())?;
        }
        pairs.into_iter().try_for_each(|pair| {
            pair.data_file.commit()?;
            pair.index_file.commit()
        })
    }

    fn complete(&mut self) -> Result<()> {
        self.data.flush().map_err(Error::writing(self.data_file.target()))?;
        let lengths = self.index_file.reopen()?;
        complete_index(&mut self.index, lengths, self.header)
            .map_err(Error::writing(self.index_file.target()))?;
        self.data_file.sync()?;
        self.index_file.sync()
    }
}

fn next_length(index: &mut impl Read) -> io::Result<u32> {
    let mut length = [0; 4];
    index.read_exact(&mut length)?;
    Ok(u32::from_le_bytes(length))
}

/// Appends the two arrays that follow from the lengths, reading those back, and sets the header.
fn complete_index(index: &mut BufWriter<File>, lengths: File, header: Header) -> io::Result<()> {
    index.flush()?;
    let mut lengths = BufReader::new(lengths);
    lengths.seek(SeekFrom::Start(HEADER_LEN as u64))?;
    let mut offset = 0_u64;
    for _ in 0..header.documents {
        index.write_all(&offset.to_le_bytes())?;
        offset += u64::from(next_length(&mut lengths)?) * header.id_type.width() as u64;
    }
    for boundary in 0..=header.documents {
        index.write_all(&boundary.to_le_bytes())?;
    }
    index.rewind()?;
    index.write_all(&header.to_bytes())?;
    index.flush()
}
