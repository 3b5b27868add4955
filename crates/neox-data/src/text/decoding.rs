//! From bytes to text, in the one way that all text is read.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::compression::decompressed;
use super::newlines::UnixNewlines;
use super::opened::{Opened, is_pipe};
use crate::{Error, Result};

/// A record is tokenised whole, in many times its own size of memory.
pub(super) const MAX_RECORD_LEN: usize = 64 << 20;
/// Of a file that is read whole. The largest tokenizers have about 35 MB.
const MAX_WHOLE_LEN: u64 = 256 << 20;

/// The text of `raw` as UTF-8, with `\n` line ends. A byte-order mark is followed and dropped. Bad
/// UTF-8 passes through, for the reader to report where it lies.
pub fn decode_text<R: Read>(raw: R) -> impl BufRead + use<R> {
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(raw);
    BufReader::with_capacity(64 << 10, UnixNewlines::new(text))
}

/// The whole of a file or a pipe, decompressed and decoded as a data file is.
pub fn read_text(path: &Path) -> Result<String> {
    let file: Box<dyn Read + Send> = match is_pipe(path) {
        true => Box::new(Opened::open_up_to(path, MAX_WHOLE_LEN + 1)?),
        false => Box::new(File::open(path).map_err(Error::reading(path))?),
    };
    let mut bytes = Vec::new();
    copy_whole(decoded(file, 0, path)?, &mut bytes, path)?;
    Ok(checked(&bytes, path, 1)?.to_owned())
}

/// The same for a tokenizer's file. It is measured first, so that a corpus given in its place is
/// never held.
pub(crate) fn read_to_string(path: &Path) -> Result<String> {
    copy_whole(open_decoded(path)?, &mut io::sink(), path)?;
    read_text(path)
}

pub(super) fn open_decoded(path: &Path) -> Result<impl BufRead + use<>> {
    let input = Opened::open(path)?;
    let size = input.len;
    decoded(input, size, path)
}

/// The text of `raw`, which is the file at `path`, of `size` bytes.
pub(super) fn decoded<'a, R: Read + Send + 'a>(
    raw: R,
    size: u64,
    path: &Path,
) -> Result<impl BufRead + use<'a, R>> {
    Ok(decode_text(decompressed(raw, size).map_err(Error::reading(path))?))
}

/// `bytes` as text, or an error that names the line at fault. They start on `first_line`.
pub(super) fn checked<'a>(bytes: &'a [u8], path: &Path, first_line: u64) -> Result<&'a str> {
    checked_as(bytes, path, first_line, "UTF-8 text")
}

/// The same, where the file is to be saved as `format`.
pub(super) fn checked_as<'a>(
    bytes: &'a [u8],
    path: &Path,
    first_line: u64,
    format: &str,
) -> Result<&'a str> {
    let fault_at = |position: usize, fault: &str| {
        let line = first_line + count_lines(&bytes[..position]);
        Error::line(path, line, format!("{fault}; save the file as {format}"))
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

pub(super) fn count_lines(bytes: &[u8]) -> u64 {
    bytes.iter().filter(|&&byte| byte == b'\n').count() as u64
}

fn copy_whole(text: impl Read, sink: &mut impl io::Write, path: &Path) -> Result<()> {
    let len = io::copy(&mut text.take(MAX_WHOLE_LEN + 1), sink).map_err(Error::reading(path))?;
    if len > MAX_WHOLE_LEN {
        let cause = format!("it is over {} MiB, too much to read whole", MAX_WHOLE_LEN >> 20);
        return Err(Error::file(path, cause));
    }
    Ok(())
}
