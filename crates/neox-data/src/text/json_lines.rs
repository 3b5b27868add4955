//! JSON Lines: an object a line, whose named fields are documents.

use std::io::{BufRead, Read};

use encoding_rs::UTF_8;
use serde_json::Value;

use super::Source;
use super::decoding::MAX_RECORD_LEN;
use super::json::{self, Object};
use super::record::{Content, Record};
use crate::{Error, Result};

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
            return Ok(Some(Record { source, line, content: Content::Line(bytes) }));
        }
    };
    std::iter::from_fn(move || next().transpose())
}

pub(super) fn parse(line: &str) -> Result<Object, String> {
    // Any line may have started a file of its own, before `cat` joined them.
    let (line, _) = UTF_8.decode_with_bom_removal(line.as_bytes());
    match json::parse(line.trim_end()) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(other) => Err(format!("found {}; {EXPECTED}", json::kind(&other))),
        Err(_) if !line.trim_start().starts_with('{') => {
            let start: String = line.trim().chars().take(20).collect();
            Err(format!("bad JSON: the line starts with {start:?}; {EXPECTED}"))
        }
        Err(error) => {
            // Its own line number is always 1.
            let message = error.to_string();
            let cause = message.split(" at line ").next().unwrap_or_default();
            Err(format!("bad JSON at column {}: {cause}; {EXPECTED}", error.column()))
        }
    }
}
