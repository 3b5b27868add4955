//! Text, JSON and Parquet files, read as a stream of records.

mod compression;
mod decoding;
mod fields;
pub(crate) mod folder;
mod json;
mod json_array;
mod json_lines;
mod listing;
mod newlines;
pub(crate) mod own_output;
mod panics;
mod parquet;
mod plain;
mod selection;
mod source;
mod split_names;

use indicatif::ProgressBar;

use crate::example::Example;
use crate::{Error, Result, files};
pub(crate) use decoding::read_to_string;
use decoding::{checked, count_lines, decoded, open_decoded};
pub use decoding::{decode_text, read_text};
pub use fields::Fields;
use json::Object;
pub(crate) use listing::Listing;
use source::Format;
pub(crate) use source::{Source, extension};

/// A record is tokenised whole, in many times its own size of memory.
const MAX_RECORD_LEN: usize = 64 << 20;

/// One document of a file, left unparsed so that workers can parse it.
pub(crate) struct Record<'a> {
    source: &'a Source,
    /// The line that it starts on, or its row; counted from 1.
    line: u64,
    content: Content,
}

enum Content {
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
        size_of::<Self>()
            + match &self.content {
                Content::Piece(bytes) | Content::Line(bytes) | Content::Element(bytes) => {
                    bytes.capacity()
                }
                Content::Row(cells) => {
                    size_of_val(&cells[..]) + cells.iter().flatten().map(Vec::len).sum::<usize>()
                }
            }
    }

    pub(crate) fn example(&self) -> Result<Example> {
        let Source { path, selection, first_names, .. } = self.source;
        if let Content::Piece(bytes) = &self.content {
            return Ok(Example::text(checked(bytes, path, self.line)?.to_owned()));
        }
        selection.example(self.object()?, first_names).map_err(|cause| self.error(cause))
    }

    pub(crate) fn error(&self, cause: impl std::fmt::Display) -> Error {
        match self.content {
            Content::Piece(_) | Content::Line(_) => {
                Error::line(&self.source.path, self.line, cause)
            }
            Content::Element(_) | Content::Row(_) => {
                Error::row(&self.source.path, self.line, cause)
            }
        }
    }

    /// Its fields by name. Plain text has none.
    fn object(&self) -> Result<Object> {
        match &self.content {
            Content::Piece(_) => Ok(Object::new()),
            Content::Line(bytes) => {
                json_lines::parse(checked(bytes, &self.source.path, self.line)?)
            }
            Content::Element(bytes) => json_array::parse(bytes),
            Content::Row(cells) => parquet::object(self.source, cells),
        }
        .map_err(|cause| self.error(cause))
    }
}

type Records<'a> = Box<dyn Iterator<Item = Result<Record<'a>>> + Send + 'a>;

/// The records of all `sources` in order. `progress` advances by the bytes read from disk.
pub(crate) fn records<'a>(sources: &'a [Source], progress: &'a ProgressBar) -> Result<Records<'a>> {
    let piece_len = plain::piece_len(sources)?;
    let open = move |source: &'a Source| -> Result<Records<'a>> {
        let Source { path, bytes, .. } = source;
        let text = || decoded(progress.wrap_read(files::open(path)?.0), *bytes, path);
        Ok(match source.format {
            Format::JsonArray => Box::new(json_array::elements(source, text()?)),
            Format::JsonLines => Box::new(json_lines::lines(source, text()?)),
            Format::Parquet => Box::new(parquet::Rows::open(source, progress)?),
            Format::Plain => Box::new(plain::pieces(source, text()?, piece_len)),
        })
    };
    Ok(Box::new(sources.iter().flat_map(move |source| {
        open(source).unwrap_or_else(|error| Box::new(std::iter::once(Err(error))))
    })))
}
