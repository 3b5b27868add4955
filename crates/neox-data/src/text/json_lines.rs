//! JSON Lines: an object a line, whose named fields are documents.

use std::io::{BufRead, Read};

use serde_json::{Map, Value};

use super::{Content, MAX_RECORD_LEN, Record, Source, fields, open_decoded};
use crate::{Error, Result};

pub(super) type Object = Map<String, Value>;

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

/// The first object of the file, and its line.
pub(super) fn first(source: &Source) -> Result<Option<(u64, Object)>> {
    let first = lines(source, open_decoded(&source.path)?).next().transpose()?;
    let Some(record @ Record { content: Content::Object(bytes), .. }) = &first else {
        return Ok(None);
    };
    let object = parse(record.as_text(bytes)?).map_err(|cause| record.error(cause))?;
    Ok(Some((record.line, object)))
}

/// The text under each of the source's fields. A null is empty text. So is a missing field, as
/// many exporters write a null, unless the text may be there under another name.
pub(super) fn texts(mut object: Object, source: &Source) -> Result<Vec<String>, String> {
    let may_be_renamed = |(name, value): (&String, &Value)| {
        (value.is_string() || value.is_array() || value.is_object())
            && !source.first_names.contains(name)
    };
    let text = |name: &String| match object.get_mut(name).map(Value::take) {
        Some(Value::String(text)) => Ok(text),
        None if object.iter().any(may_be_renamed) => Err(fields::lacking(name, object.keys())),
        Some(Value::Null) | None => Ok(String::new()),
        Some(other) => Err(format!("the field {name:?} is {}, not a string", kind(&other))),
    };
    source.fields.iter().map(text).collect()
}

pub(super) fn parse(line: &str) -> Result<Object, String> {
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
