//! A JSON array of objects, as many instruction sets come, read an element at a time.

use std::io::{self, BufRead, Read};

use serde_json::Value;

use super::json_lines::{Object, texts};
use super::{Content, MAX_RECORD_LEN, Record, Source, open_decoded};
use crate::{Error, Result};

/// The first object of the file, and its row.
pub(super) fn first(source: &Source) -> Result<Option<(u64, Object)>> {
    let first = next_object(&mut open_decoded(&source.path)?, 1);
    Ok(first.map_err(|cause| Error::row(&source.path, 1, cause))?.map(|object| (1, object)))
}

/// The elements of the array that `text` is.
pub(super) fn rows<'a>(
    source: &'a Source,
    mut text: impl BufRead,
) -> impl Iterator<Item = Result<Record<'a>>> {
    (1..).map_while(move |row| {
        let object = next_object(&mut text, row).transpose()?;
        let texts = object.and_then(|object| texts(object, source));
        let record = |texts: Vec<String>| {
            let cells = texts.into_iter().map(String::into_bytes).collect();
            Record { source, line: row, content: Content::Row(cells) }
        };
        Some(texts.map(record).map_err(|cause| Error::row(&source.path, row, cause)))
    })
}

/// Element number `row`, with the `[` or `,` before it; `None` after the `]` that ends the file.
fn next_object(text: &mut impl BufRead, row: u64) -> Result<Option<Object>, String> {
    let mut mark = take_mark(text)?;
    if row == 1 && peek_mark(text).map_err(|error| error.to_string())? == Some(b']') {
        mark = take_mark(text)?;
    }
    match (mark, row) {
        (Some(b'['), 1) | (Some(b','), 2..) => {}
        (Some(b']'), _) if take_mark(text)?.is_none() => return Ok(None),
        (Some(b']'), _) => return Err("more follows the end of the array".to_owned()),
        (Some(_), _) => return Err("bad JSON: a comma is missing before it".to_owned()),
        (None, _) => return Err("the file ends inside the array".to_owned()),
    }
    // An object ends itself, so the parser takes nothing that follows.
    let limited = text.take(MAX_RECORD_LEN as u64);
    match serde_json::Deserializer::from_reader(limited).into_iter().next() {
        Some(Ok(Value::Object(object))) => Ok(Some(object)),
        Some(Ok(_)) => Err("this element of the array is not an object".to_owned()),
        Some(Err(error)) if !error.is_eof() => Err(format!("bad JSON: {error} of the row")),
        _ => Err(format!("the file ends inside it, or it is over {} MiB", MAX_RECORD_LEN >> 20)),
    }
}

fn take_mark(text: &mut impl BufRead) -> Result<Option<u8>, String> {
    let mark = peek_mark(text).map_err(|error| error.to_string())?;
    text.consume(mark.is_some().into());
    Ok(mark)
}

/// The next byte that is not whitespace.
fn peek_mark(text: &mut impl BufRead) -> io::Result<Option<u8>> {
    loop {
        match text.fill_buf()?.first() {
            Some(byte) if byte.is_ascii_whitespace() => text.consume(1),
            mark => return Ok(mark.copied()),
        }
    }
}
