//! The pages of a column, within a limit. The library allocates whatever a page's header claims.

use std::io::{BufRead, BufReader, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use parquet::basic::Type;
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;

use crate::text::opened::Opened;

/// Writers aim at 1 MiB, but Arrow's looks only after 1,024 rows, and those can be whole books.
const MAX_PAGE_LEN: u64 = 1 << 30;
/// A few bytes can repeat an element without end, and a row is decoded whole.
const MAX_ELEMENTS: u64 = 1 << 24;
/// In Thrift's compact protocol, this starts a 32-bit field whose number is the next.
const NEXT_I32: u8 = 0x15;

#[derive(Debug, thiserror::Error)]
pub(super) enum OverLimit {
    #[error(
        "a page claims {} MiB, over the limit of {} MiB; the file is damaged, or needs smaller pages",
        .0 >> 20,
        MAX_PAGE_LEN >> 20
    )]
    Bytes(u64),
    #[error(
        "the pages of one row claim over {MAX_ELEMENTS} elements of a list; the file is damaged, or \
         needs smaller pages"
    )]
    Elements,
}

/// The elements of lists in the pages that the current row has opened.
#[derive(Clone, Default)]
pub(super) struct Claimed(Arc<AtomicU64>);

impl Claimed {
    pub(super) fn reset(&self) {
        self.0.store(0, Ordering::Relaxed);
    }

    fn add(&self, elements: u64) -> u64 {
        self.0.fetch_add(elements, Ordering::Relaxed) + elements
    }
}

pub(super) struct Pages {
    pages: SerializedPageReader<CheckedHeaders>,
    /// If its column is in a list.
    claimed: Option<Claimed>,
    /// The fewest bytes that an entry of a dictionary has. A string starts with four of length.
    entry_len: usize,
}

impl Pages {
    pub(super) fn new(
        file: Opened,
        chunk: &ColumnChunkMetaData,
        rows: usize,
        claimed: Claimed,
    ) -> Result<Self> {
        let pages = SerializedPageReader::new(Arc::new(CheckedHeaders(file)), chunk, rows, None)?;
        let leaf = chunk.column_descr();
        let entry_len = if leaf.physical_type() == Type::FIXED_LEN_BYTE_ARRAY { 1 } else { 4 };
        Ok(Self { pages, claimed: (leaf.max_rep_level() > 0).then_some(claimed), entry_len })
    }
}

impl PageReader for Pages {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        match self.pages.get_next_page()? {
            Some(Page::DictionaryPage { buf, num_values, .. })
                if num_values as usize > buf.len() / self.entry_len =>
            {
                Err(ParquetError::General("a dictionary claims more than it holds".to_owned()))
            }
            Some(page)
                if page.is_data_page()
                    && self
                        .claimed
                        .as_ref()
                        .is_some_and(|it| it.add(page.num_values().into()) > MAX_ELEMENTS) =>
            {
                Err(ParquetError::External(Box::new(OverLimit::Elements)))
            }
            page => Ok(page),
        }
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.pages.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.pages.skip_next_page()
    }

    /// The next page's levels tell as well. After a peek at its header, the library would ask for
    /// a stream at its body.
    fn at_record_boundary(&mut self) -> Result<bool> {
        Ok(false)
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
            Some(len) => Err(ParquetError::External(Box::new(OverLimit::Bytes(len)))),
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
