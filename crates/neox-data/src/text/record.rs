//! What the reader of each format gives.

use super::source::Source;
use crate::Error;

/// A record is tokenised whole, in many times its own size of memory.
pub(super) const MAX_RECORD_LEN: usize = 64 << 20;

/// One document of a file, left unparsed so that workers can parse it.
pub(crate) struct Record<'a> {
    pub(super) source: &'a Source,
    /// The line that it starts on, or its row; counted from 1.
    pub(super) line: u64,
    pub(super) content: Content,
}

pub(super) enum Content {
    /// A piece of plain text.
    Piece(Vec<u8>),
    /// A line of JSON Lines.
    Line(Vec<u8>),
    /// An element of a JSON array.
    Element(Vec<u8>),
    /// A row of Parquet: a cell or a null for each of the source's columns.
    Row(Vec<Option<Vec<u8>>>),
}

impl Record<'_> {
    /// The memory that it holds.
    pub(crate) fn size(&self) -> usize {
        let held = match &self.content {
            Content::Piece(bytes) | Content::Line(bytes) | Content::Element(bytes) => {
                bytes.capacity()
            }
            Content::Row(cells) => {
                size_of_val(&cells[..]) + cells.iter().flatten().map(Vec::len).sum::<usize>()
            }
        };
        size_of::<Self>() + held
    }

    pub(crate) fn error(&self, cause: impl std::fmt::Display) -> Error {
        let Self { source, line, content } = self;
        match content {
            Content::Piece(_) | Content::Line(_) => Error::line(&source.path, *line, cause),
            Content::Element(_) | Content::Row(_) => Error::row(&source.path, *line, cause),
        }
    }
}
