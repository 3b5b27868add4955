//! Text, JSON and Parquet files, read as a stream of records.

mod compression;
mod encoding;
mod fields;
mod folder;
mod json_array;
mod json_lines;
mod newlines;
mod panics;
mod parquet;
mod plain;
mod source;

use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use indicatif::ProgressBar;

use crate::example::Example;
use crate::{Error, Result, files};
pub use fields::Fields;
use newlines::UnixNewlines;
use source::Format;
pub(crate) use source::Source;

/// A record is tokenised whole, in many times its own size of memory.
const MAX_RECORD_LEN: usize = 64 << 20;
/// Of a file that is read whole. The largest tokenizers have about 35 MB.
const MAX_WHOLE_LEN: u64 = 256 << 20;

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
    Object(Vec<u8>),
    /// A row's cells, one for each of the source's fields.
    Row(Vec<Vec<u8>>),
}

impl Record<'_> {
    /// The memory that it holds.
    pub(crate) fn size(&self) -> usize {
        size_of::<Self>()
            + match &self.content {
                Content::Piece(bytes) | Content::Object(bytes) => bytes.capacity(),
                Content::Row(cells) => {
                    cells.iter().map(|cell| size_of_val(cell) + cell.len()).sum()
                }
            }
    }

    pub(crate) fn example(&self) -> Result<Example> {
        let mut texts = match &self.content {
            Content::Piece(bytes) => vec![self.as_text(bytes)?.to_owned()],
            Content::Object(bytes) => json_lines::parse(self.as_text(bytes)?)
                .and_then(|object| json_lines::texts(object, self.source))
                .map_err(|cause| self.error(cause))?,
            Content::Row(cells) => cells
                .iter()
                .map(|cell| String::from_utf8(cell.clone()))
                .collect::<Result<_, _>>()
                .map_err(|_| self.error("the text is not UTF-8"))?,
        };
        let text = texts.pop().unwrap_or_default();
        Ok(match texts.pop() {
            Some(prompt) => Example::prompted(prompt, text),
            None => Example::text(text),
        })
    }

    pub(crate) fn error(&self, cause: impl std::fmt::Display) -> Error {
        match self.content {
            Content::Row(_) => Error::row(&self.source.path, self.line, cause),
            _ => Error::line(&self.source.path, self.line, cause),
        }
    }

    fn as_text<'b>(&self, bytes: &'b [u8]) -> Result<&'b str> {
        let fault_at = |position: usize, fault: &str| {
            let line = self.line + count_lines(&bytes[..position]);
            Error::line(&self.source.path, line, format!("{fault}; save the file as UTF-8 text"))
        };
        let text = str::from_utf8(bytes).map_err(|error| {
            let position = error.valid_up_to();
            fault_at(position, &format!("byte {:#04x} is not UTF-8", bytes[position]))
        })?;
        match text.find('\0') {
            Some(position) => Err(fault_at(position, "a zero byte, as in binary data or UTF-16")),
            None => Ok(text),
        }
    }
}

type Records<'a> = Box<dyn Iterator<Item = Result<Record<'a>>> + Send + 'a>;

/// The records of all `sources` in order. `progress` advances by the bytes read from disk.
pub(crate) fn records<'a>(sources: &'a [Source], progress: &'a ProgressBar) -> Result<Records<'a>> {
    let piece_len = plain::piece_len(sources)?;
    let open = move |source: &'a Source| -> Result<Records<'a>> {
        let text = || decoded(progress.wrap_read(files::open(&source.path)?.0), &source.path);
        Ok(match source.format {
            Format::JsonArray => Box::new(json_array::rows(source, text()?)),
            Format::JsonLines => Box::new(json_lines::lines(source, text()?)),
            Format::Parquet => Box::new(parquet::Rows::open(source, progress)?),
            Format::Plain => Box::new(plain::pieces(source, text()?, piece_len)),
        })
    };
    Ok(Box::new(sources.iter().flat_map(move |source| {
        open(source).unwrap_or_else(|error| Box::new(std::iter::once(Err(error))))
    })))
}

/// Reads a tokenizer's file whole, less its byte-order mark, with `\n` line ends.
pub(crate) fn read_to_string(path: &Path) -> Result<String> {
    // Measured first, so that a corpus given in its place is never held.
    let mut start = open_decoded(path)?.take(MAX_WHOLE_LEN + 1);
    let len = io::copy(&mut start, &mut io::sink()).map_err(Error::reading(path))?;
    if len > MAX_WHOLE_LEN {
        let cause = format!("it is over {} MiB, which no tokenizer is", MAX_WHOLE_LEN >> 20);
        return Err(Error::file(path, cause));
    }
    let mut text = String::with_capacity(len as usize);
    open_decoded(path)?.read_to_string(&mut text).map_err(Error::reading(path))?;
    Ok(text)
}

fn open_decoded(path: &Path) -> Result<impl BufRead + use<>> {
    decoded(files::open(path)?.0, path)
}

/// Decompresses, follows and drops a byte-order mark, and makes line ends `\n`. Bad UTF-8 passes
/// through, to be reported with its line.
fn decoded<'a, R: Read + Send + 'a>(raw: R, path: &Path) -> Result<impl BufRead + use<'a, R>> {
    let raw = compression::decompressed(raw).map_err(Error::reading(path))?;
    let text = encoding::as_utf8(raw).map_err(Error::reading(path))?;
    Ok(BufReader::with_capacity(64 << 10, UnixNewlines::new(text)))
}

fn count_lines(bytes: &[u8]) -> u64 {
    bytes.iter().filter(|&&byte| byte == b'\n').count() as u64
}
