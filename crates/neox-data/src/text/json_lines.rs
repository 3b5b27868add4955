//! JSON Lines: an object a line, whose named fields are documents.

use std::io::{BufRead, Read};

use serde_json::{Map, Value};

use super::{Content, Fields, Record, Source, fields, open_decoded};
use crate::{Error, Result};

/// A record is tokenised whole, in many times its own size of memory.
pub(super) const MAX_RECORD_LEN: usize = 64 << 20;
const EXPECTED: &str = "JSON Lines has one whole object on each line";

/// The lines of `text` that are not blank.
pub(super) fn lines<'a>(
    source: &'a Source,
    mut text: impl BufRead,
) -> impl Iterator<Item = Result<Record<'a>>> {
    let mut line = 0;
    let mut next = move || loop {
        line += 1;
        let mut bytes = Vec::new();
        let mut limited = Read::take(&mut text, MAX_RECORD_LEN as u64 + 1);
        if limited.read_until(b'\n', &mut bytes).map_err(Error::reading(&source.path))? == 0 {
            return Ok(None);
        }
        if bytes.len() > MAX_RECORD_LEN {
            let cause = format!("the line is over {} MiB; {EXPECTED}", MAX_RECORD_LEN >> 20);
            return Err(Error::line(&source.path, line, cause));
        }
        if !bytes.trim_ascii().is_empty() {
            return Ok(Some(Record { source, line, content: Content::Object(bytes) }));
        }
    };
    std::iter::from_fn(move || next().transpose())
}

/// The names that `fields` means in this file, which its first line is checked to have.
pub(super) fn select(source: &Source, fields: &Fields) -> Result<Vec<String>> {
    let first = lines(source, open_decoded(&source.path)?).next().transpose()?;
    let Some(record @ Record { content: Content::Object(bytes), .. }) = &first else {
        return Ok(fields.select(&[]));
    };
    let in_line = |cause| record.error(cause);
    let mut object = parse(record.as_text(bytes)?).map_err(in_line)?;
    let names = fields.select(&object.keys().cloned().collect::<Vec<_>>());
    take_texts(&mut object, &names).map_err(in_line)?;
    Ok(names)
}

/// The text under each of `names` in one line. A null is empty text.
pub(super) fn texts(line: &str, names: &[String]) -> Result<Vec<String>, String> {
    take_texts(&mut parse(line)?, names)
}

/// Moves the text under each of `names` out of `object`.
pub(super) fn take_texts(
    object: &mut Map<String, Value>,
    names: &[String],
) -> Result<Vec<String>, String> {
    let text = |name: &String| match object.get_mut(name).map(Value::take) {
        Some(Value::String(text)) => Ok(text),
        Some(Value::Null) => Ok(String::new()),
        Some(other) => Err(format!("the field {name:?} is {}, not a string", kind(&other))),
        None => Err(fields::lacking(name, object.keys())),
    };
    names.iter().map(text).collect()
}

fn parse(line: &str) -> Result<Map<String, Value>, String> {
    // Files joined with `cat` keep their byte-order marks.
    let line = line.trim_start_matches('\u{feff}').trim_end();
    match serde_json::from_str(line) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(other) => Err(format!("found {}; {EXPECTED}", kind(&other))),
        Err(error) => {
            // Its own line number is always 1.
            let message = error.to_string();
            let cause = message.split(" at line ").next().unwrap_or_default();
            Err(format!("bad JSON at column {}: {cause}; {EXPECTED}", error.column()))
        }
    }
}

fn kind(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "an array",
        Value::Object(_) => "an object",
    }
}
