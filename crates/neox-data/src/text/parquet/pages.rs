//! The pages of a column, within a limit. The library allocates whatever a page's header claims.

use std::io::{BufRead, BufReader, Read};
use std::sync::Arc;

use bytes::Bytes;
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;

use crate::text::opened::Opened;

/// Writers aim at 1 MiB, but Arrow's looks only after 1,024 rows, and those can be whole books.
const MAX_PAGE_LEN: u64 = 1 << 30;
/// In Thrift's compact protocol, this starts a 32-bit field whose number is the next.
const NEXT_I32: u8 = 0x15;

#[derive(Debug, thiserror::Error)]
#[error(
    "a page claims {} MiB, over the limit of {} MiB; the file is damaged, or needs smaller pages",
    .0 >> 20,
    MAX_PAGE_LEN >> 20
)]
pub(super) struct OverLimit(u64);

pub(super) struct Pages(SerializedPageReader<CheckedHeaders>);

impl Pages {
    pub(super) fn new(file: Opened, chunk: &ColumnChunkMetaData, rows: usize) -> Result<Self> {
        SerializedPageReader::new(Arc::new(CheckedHeaders(file)), chunk, rows, None).map(Self)
    }
}

impl PageReader for Pages {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        match self.0.get_next_page()? {
            // Each string of a dictionary starts with four bytes of length.
            Some(Page::DictionaryPage { buf, num_values, .. })
                if num_values as usize > buf.len() / 4 =>
            {
                Err(ParquetError::General("a dictionary claims more than it holds".to_owned()))
            }
            page => Ok(page),
        }
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.0.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.0.skip_next_page()
    }
}

impl Iterator for Pages {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

impl Length for Opened {
    fn len(&self) -> u64 {
        self.len
    }
}

impl ChunkReader for Opened {
    type T = BufReader<Self>;

    fn get_read(&self, start: u64) -> Result<Self::T> {
        Ok(BufReader::new(self.at(start)))
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        if length as u64 > self.len.saturating_sub(start) {
            return Err(ParquetError::EOF(format!("{length} bytes at {start} pass the end")));
        }
        let mut bytes = vec![0; length];
        self.at(start).read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}

/// A file for a page reader, which asks for a stream at each header and for bytes at each body.
struct CheckedHeaders(Opened);

impl Length for CheckedHeaders {
    fn len(&self) -> u64 {
        self.0.len()
    }
}

impl ChunkReader for CheckedHeaders {
    type T = BufReader<Opened>;

    fn get_read(&self, start: u64) -> Result<Self::T> {
        let mut header = self.0.get_read(start)?;
        match claimed_len(header.fill_buf()?) {
            Some(..=MAX_PAGE_LEN) => Ok(header),
            Some(len) => Err(ParquetError::External(Box::new(OverLimit(len)))),
            None => Err(ParquetError::General("a page has no header".to_owned())),
        }
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        self.0.get_bytes(start, length)
    }
}

/// The larger of the two sizes that follow the page's type at the start of `header`.
fn claimed_len(mut header: &[u8]) -> Option<u64> {
    let mut field = || {
        let rest = header.strip_prefix(&[NEXT_I32])?;
        let digits;
        (digits, header) = rest.split_at(rest.iter().take(5).position(|byte| *byte < 0x80)? + 1);
        let zigzag = digits.iter().rev().fold(0, |sum, digit| sum << 7 | u64::from(digit & 0x7f));
        Some(zigzag >> 1)
    };
    let (_kind, uncompressed, compressed) = (field()?, field()?, field()?);
    Some(uncompressed.max(compressed))
}
