//! Writing a `.bin`/`.idx` pair.

use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use super::layout::{HEADER_LEN, Header, IdType, pair_paths};
use crate::files::{self, PartialFile};
use crate::{Error, Result};

/// Streams documents into a pair, in memory that does not grow with their number.
pub(crate) struct PairWriter {
    data: PartialFile,
    index: PartialFile,
    header: Header,
}

impl PairWriter {
    /// Starts a pair for ids below `vocab_size`. One already at `prefix` stays until `commit`.
    pub(crate) fn for_tokens(prefix: &Path, vocab_size: usize) -> Result<Self> {
        // Upstream's choice, which stops a little short of what `u16` could hold.
        Self::create(prefix, if vocab_size < 65500 { IdType::U16 } else { IdType::I32 })
    }

    /// The same for labels, which can be negative.
    pub(crate) fn for_labels(prefix: &Path) -> Result<Self> {
        Self::create(prefix, IdType::I32)
    }

    fn create(prefix: &Path, id_type: IdType) -> Result<Self> {
        let [data, index] = pair_paths(prefix);
        let (data, mut index) = (PartialFile::create(data)?, PartialFile::create(index)?);
        // The header stays blank until the end, so an unfinished index is never taken for one.
        index.write(|index| index.write_all(&[0; HEADER_LEN]))?;
        Ok(Self { data, index, header: Header { id_type, documents: 0 } })
    }

    pub(crate) fn push(&mut self, mut ids: impl ExactSizeIterator<Item = i64>) -> Result<()> {
        let length = i32::try_from(ids.len()).map_err(|_| {
            Error::file(&self.index.target, "a document is too long for the format")
        })?;
        let width = self.header.id_type.width();
        self.data
            .write(|data| ids.try_for_each(|id| data.write_all(&id.to_le_bytes()[..width])))?;
        self.header.documents += 1;
        self.index.write(|index| index.write_all(&length.to_le_bytes()))
    }

    /// Shows `visit` each document so far, read back from the disk.
    pub(crate) fn replay(&mut self, mut visit: impl FnMut(&[i64]) -> Result<()>) -> Result<()> {
        let (mut data, mut lengths) = (self.data.read_back()?, self.index.read_back()?);
        let failed = Error::reading(&self.data.target);
        lengths.seek(SeekFrom::Start(HEADER_LEN as u64)).map_err(&failed)?;
        let id_type = self.header.id_type;
        for _ in 0..self.header.documents {
            let length = next_length(&mut lengths).map_err(&failed)?;
            let mut stored = vec![0; length as usize * id_type.width()];
            data.read_exact(&mut stored).map_err(&failed)?;
            visit(&id_type.decode(&stored))?;
        }
        Ok(())
    }

    /// Completes `pairs` that belong together, and only then gives any file its name.
    pub(crate) fn commit(mut pairs: Vec<Self>) -> Result<()> {
        pairs.iter_mut().try_for_each(Self::complete)?;
        // Old indexes go first and each new one comes last: an index never meets other data.
        for pair in pairs.iter().rev() {
            files::remove_if_present(&pair.index.target)?;
        }
        pairs.into_iter().try_for_each(|pair| {
            pair.data.commit()?;
            pair.index.commit()
        })
    }

    /// Appends the two arrays that follow from the lengths, read back, and sets the header.
    fn complete(&mut self) -> Result<()> {
        let Self { data, index, header } = self;
        data.sync()?;
        let mut lengths = index.read_back()?;
        index.write(|index| {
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
            index.write_all(&header.to_bytes())
        })?;
        index.sync()
    }
}

fn next_length(index: &mut impl Read) -> io::Result<u32> {
    let mut length = [0; 4];
    index.read_exact(&mut length)?;
    Ok(u32::from_le_bytes(length))
}
