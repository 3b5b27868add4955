//! What the reader of each format gives.

use super::json::Object;
use super::source::Source;
use crate::Error;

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
    /// A row of a table: the text of each column that may be used.
    Cells(Vec<String>),
    /// A row of Parquet, and about the memory that it holds.
    Row { object: Object, size: usize },
}

impl Record<'_> {
    /// The memory that it holds.
    pub(crate) fn size(&self) -> usize {
        let held = match &self.content {
            Content::Piece(bytes) | Content::Line(bytes) | Content::Element(bytes) => {
                bytes.capacity()
            }
            Content::Cells(cells) => {
                size_of_val(&cells[..]) + cells.iter().map(String::len).sum::<usize>()
            }
            Content::Row { size, .. } => *size,
        };
        size_of::<Self>() + held
    }

    pub(crate) fn error(&self, cause: impl std::fmt::Display) -> Error {
        let Self { source, line, content } = self;
        match content {
            Content::Piece(_) | Content::Line(_) | Content::Cells(_) => {
                Error::line(&source.path, *line, cause)
            }
            Content::Element(_) | Content::Row { .. } => Error::row(&source.path, *line, cause),
        }
    }
}
