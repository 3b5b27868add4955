//! A JSON array of objects, as many instruction sets come, read an element at a time.

use std::io::{BufRead, Read};

use serde_json::Value;

use super::Source;
use super::decoding::MAX_RECORD_LEN;
use super::json::{self, Object};
use super::record::{Content, Record};
use crate::{Error, Result};

const NOT_AN_OBJECT: &str = "this element of the array is not an object";

/// The elements of the array that `text` is.
pub(super) fn elements<'a>(
    source: &'a Source,
    mut text: impl BufRead,
) -> impl Iterator<Item = Result<Record<'a>>> {
    (1..).map_while(move |row| {
        let record = |bytes| Record { source, line: row, content: Content::Element(bytes) };
        let element = next_element(&mut text, row).transpose()?;
        Some(element.map(record).map_err(|cause| Error::row(&source.path, row, cause)))
    })
}

pub(super) fn parse(element: &[u8]) -> Result<Object, String> {
    let text = str::from_utf8(element)
        .map_err(|_| "the text is not UTF-8; save the file as UTF-8 text".to_owned())?;
    match json::parse(text) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => Err(NOT_AN_OBJECT.to_owned()),
        Err(error) if error.is_eof() => {
            Err(format!("the file ends inside it, or it is over {} MiB", MAX_RECORD_LEN >> 20))
        }
        Err(error) => Err(format!("bad JSON: {error} of the row")),
    }
}

/// Element number `row`, after the `[` or `,` before it; `None` after the `]` that ends the file.
fn next_element(text: &mut impl BufRead, row: u64) -> Result<Option<Vec<u8>>, String> {
    let mut mark = take_mark(text)?;
    if row == 1 && peek_mark(text)? == Some(b']') {
        mark = take_mark(text)?;
    }
    match (mark, row) {
        (Some(b'['), 1) | (Some(b','), 2..) => {}
        (Some(b']'), _) if take_mark(text)?.is_none() => return Ok(None),
        (Some(b']'), _) => return Err("more follows the end of the array".to_owned()),
        (Some(_), _) => return Err("bad JSON: a comma is missing before it".to_owned()),
        (None, _) => return Err("the file ends inside the array".to_owned()),
    }
    match peek_mark(text)? {
        Some(b'{') => take_object(text).map(Some),
        Some(b']') => Err("bad JSON: a comma is followed by no element".to_owned()),
        Some(_) => Err(NOT_AN_OBJECT.to_owned()),
        None => Err("the file ends inside the array".to_owned()),
    }
}

/// The bytes up to the brace that closes the one that `text` starts with.
fn take_object(text: &mut impl BufRead) -> Result<Vec<u8>, String> {
    let mut object = Vec::new();
    let (mut depth, mut in_string, mut is_escaped) = (0, false, false);
    for byte in text.take(MAX_RECORD_LEN as u64).bytes() {
        let byte = byte.map_err(|error| error.to_string())?;
        object.push(byte);
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => in_string = !in_string,
            b'{' if !in_string => depth += 1,
            b'}' if !in_string => depth -= 1,
            _ => {}
        }
        if depth == 0 {
            return Ok(object);
        }
    }
    // The parser tells a file that is cut from a quote that is missing.
    parse(&object).map(|_| object)
}

fn take_mark(text: &mut impl BufRead) -> Result<Option<u8>, String> {
    let mark = peek_mark(text)?;
    text.consume(mark.is_some().into());
    Ok(mark)
}

/// The next byte that is not whitespace.
fn peek_mark(text: &mut impl BufRead) -> Result<Option<u8>, String> {
    loop {
        match text.fill_buf().map_err(|error| error.to_string())?.first() {
            Some(byte) if byte.is_ascii_whitespace() => text.consume(1),
            mark => return Ok(mark.copied()),
        }
    }
}
