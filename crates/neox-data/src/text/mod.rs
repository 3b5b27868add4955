//! Text and JSON Lines files, read as a stream of records.

mod json_lines;
mod newlines;
mod plain;

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use indicatif::ProgressBar;

use crate::{Error, Result, files};
use newlines::UnixNewlines;

/// How a file divides into documents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    JsonLines,
    Plain,
}

/// An input file.
pub(crate) struct Source<'a> {
    pub path: &'a Path,
    pub format: Format,
    /// Size on disk.
    pub bytes: u64,
}

impl<'a> Source<'a> {
    /// Checks that `path` can be read, and finds its format.
    pub(crate) fn inspect(path: &'a Path) -> Result<Self> {
        let (_, bytes) = files::open(path)?;
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let format = match extension.as_str() {
            "jsonl" | "ndjson" | "json" => Format::JsonLines,
            "txt" => Format::Plain,
            "gz" | "zst" | "xz" | "bz2" | "zip" | "tar" | "parquet" | "arrow" => {
                let cause =
                    format!(".{extension} files are not read; unpack it to text or JSON Lines");
                return Err(Error::file(path, cause));
            }
            // Shards have names like `train.jsonl.00`, and as plain text they would train on JSON.
            _ if starts_with_json_object(path)? => Format::JsonLines,
            _ => Format::Plain,
        };
        Ok(Self { path, format, bytes })
    }
}

/// A line of JSON Lines or a piece of plain text, left unparsed so that workers can parse it.
pub(crate) struct Record<'a> {
    source: &'a Source<'a>,
    /// The line that it starts on.
    line: u64,
    bytes: Vec<u8>,
}

impl Record<'_> {
    /// The memory that it holds.
    pub(crate) fn size(&self) -> usize {
        size_of::<Self>() + self.bytes.capacity()
    }

    /// Its document under each of `keys`. Plain text has no fields, and is the same under all.
    pub(crate) fn texts(&self, keys: &[String]) -> Result<Vec<String>> {
        let text = self.as_text()?;
        match self.source.format {
            Format::JsonLines => json_lines::fields(text, keys).map_err(|cause| self.error(cause)),
            Format::Plain => Ok(vec![text.to_owned(); keys.len()]),
        }
    }

    pub(crate) fn error(&self, cause: impl std::fmt::Display) -> Error {
        Error::line(self.source.path, self.line, cause)
    }

    fn as_text(&self) -> Result<&str> {
        let fault_at = |position: usize, fault: &str| {
            let line = self.line + count_lines(&self.bytes[..position]);
            Error::line(self.source.path, line, format!("{fault}; save the file as UTF-8 text"))
        };
        let text = str::from_utf8(&self.bytes).map_err(|error| {
            let position = error.valid_up_to();
            fault_at(position, &format!("byte {:#04x} is not UTF-8", self.bytes[position]))
        })?;
        match text.find('\0') {
            Some(position) => Err(fault_at(position, "a zero byte, as in binary data or UTF-16")),
            None => Ok(text),
        }
    }
}

type Records<'a> = Box<dyn Iterator<Item = Result<Record<'a>>> + Send + 'a>;

/// The records of all `sources` in order. `progress` advances by the bytes read from disk.
pub(crate) fn records<'a>(
    sources: &'a [Source<'a>],
    progress: &'a ProgressBar,
) -> Result<Records<'a>> {
    let piece_len = plain::piece_len(sources)?;
    Ok(Box::new(sources.iter().flat_map(move |source| -> Records<'a> {
        let text = match files::open(source.path) {
            Ok((file, _)) => decoded(progress.wrap_read(file)),
            Err(error) => return Box::new(std::iter::once(Err(error))),
        };
        match source.format {
            Format::JsonLines => Box::new(json_lines::lines(source, text)),
            Format::Plain => Box::new(plain::pieces(source, text, piece_len)),
        }
    })))
}

/// Reads a whole small file, less its byte-order mark, with `\n` line ends.
pub(crate) fn read_to_string(path: &Path) -> Result<String> {
    let mut text = String::new();
    open_decoded(path)?.read_to_string(&mut text).map_err(Error::reading(path))?;
    Ok(text)
}

fn open_decoded(path: &Path) -> Result<impl BufRead + use<>> {
    Ok(decoded(files::open(path)?.0))
}

/// Follows and drops a byte-order mark, and makes line ends `\n`. Bad UTF-8 passes through, to be
/// reported with its line.
fn decoded<R: Read>(raw: R) -> impl BufRead {
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(raw);
    BufReader::with_capacity(64 << 10, UnixNewlines::new(text))
}

fn starts_with_json_object(path: &Path) -> Result<bool> {
    let mut start = Vec::new();
    open_decoded(path)?.take(256).read_to_end(&mut start).map_err(Error::reading(path))?;
    start.retain(|byte| !byte.is_ascii_whitespace());
    Ok(start.starts_with(b"{\""))
}

fn count_lines(bytes: &[u8]) -> u64 {
    bytes.iter().filter(|&&byte| byte == b'\n').count() as u64
}
