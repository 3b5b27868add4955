//! JSON Lines: an object a line, whose named fields are documents.

use std::io::{BufRead, Read};

use serde_json::Value;

use super::{Record, Source};
use crate::{Error, Result};

/// A line is tokenised whole, in many times its own size of memory.
const MAX_LINE_LEN: usize = 64 << 20;
const EXPECTED: &str = "JSON Lines has one whole object on each line";

/// The lines of `text` that are not blank.
pub(super) fn lines<'a>(
    source: &'a Source<'a>,
    mut text: impl BufRead,
) -> impl Iterator<Item = Result<Record<'a>>> {
    let mut line = 0;
    let mut next = move || loop {
        line += 1;
        let mut bytes = Vec::new();
        let mut limited = Read::take(&mut text, MAX_LINE_LEN as u64 + 1);
        if limited.read_until(b'\n', &mut bytes).map_err(Error::reading(source.path))? == 0 {
            return Ok(None);
        }
        if bytes.len() > MAX_LINE_LEN {
            let cause = format!("the line is over {} MiB; {EXPECTED}", MAX_LINE_LEN >> 20);
            return Err(Error::line(source.path, line, cause));
        }
        if !bytes.trim_ascii().is_empty() {
            return Ok(Some(Record { source, line, bytes }));
        }
    };
    std::iter::from_fn(move || next().transpose())
}

/// The text under each of `keys` in one line. A null is empty text.
pub(super) fn fields(line: &str, keys: &[String]) -> Result<Vec<String>, String> {
    // Files joined with `cat` keep their byte-order marks.
    let line = line.trim_start_matches('\u{feff}').trim_end();
    let value = serde_json::from_str(line).map_err(|error| {
        // Its own line number is always 1.
        let message = error.to_string();
        let cause = message.split(" at line ").next().unwrap_or_default();
        format!("bad JSON at column {}: {cause}; {EXPECTED}", error.column())
    })?;
    let Value::Object(object) = value else {
        return Err(format!("found {}; {EXPECTED}", kind(&value)));
    };
    let field = |key: &String| match object.get(key) {
        Some(Value::String(text)) => Ok(text.clone()),
        Some(Value::Null) => Ok(String::new()),
        Some(other) => Err(format!("the field {key:?} is {}, not a string", kind(other))),
        None => Err(format!(
            "there is no field {key:?}, only {:?}; \
             `preprocess` takes another with --jsonl-keys",
            object.keys().take(20).collect::<Vec<_>>()
        )),
    };
    keys.iter().map(field).collect()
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
