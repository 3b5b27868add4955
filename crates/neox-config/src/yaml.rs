//! From files and text to JSON values, in the dialect that GPT-NeoX configs are written in.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde_json::{Map, Value};
use serde_saphyr::{NonFiniteFloatPolicy, UserMessageFormatter};

use crate::Error;

/// Keeps a corpus that is given in place of a config from being read whole.
const MAX_FILE_MIB: usize = 4;

pub(crate) fn read_file(path: &Path) -> Result<String, Error> {
    read_text(path).map_err(|cause| Error::Read { path: path.to_owned(), cause })
}

fn read_text(path: &Path) -> io::Result<String> {
    let limit = MAX_FILE_MIB << 20;
    let mut bytes = Vec::new();
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        return Err(io::Error::other(format!("it is larger than {MAX_FILE_MIB} MiB")));
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = 1 + valid.iter().filter(|&&byte| byte == b'\n').count();
        io::Error::other(format!("line {line} is not UTF-8 text"))
    })
}

/// Parses any YAML value. `place` names the text in errors.
pub(crate) fn parse_value(place: &str, text: &str) -> Result<Value, Error> {
    let options = serde_saphyr::options! {
        // JSON has no NaN. As text it reaches the range checks, which know the key.
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        // PyYAML reads YAML 1.1, where 010 is 8.
        legacy_octal_numbers: true,
        emit_comments: false,
        with_snippet: false,
    };
    serde_saphyr::from_str_with_options(text, options).map_err(|error| Error::Syntax {
        place: place.to_owned(),
        problem: error.render_with_formatter(&UserMessageFormatter),
    })
}

/// Parses a whole config. One that holds only comments has no keys.
pub(crate) fn parse_keys(file: &str, text: &str) -> Result<Map<String, Value>, Error> {
    match parse_value(file, text)? {
        Value::Object(keys) => Ok(keys),
        Value::Null => Ok(Map::new()),
        other => Err(Error::Syntax {
            place: file.to_owned(),
            problem: format!("expected a map of keys, found {}", quote(&other)),
        }),
    }
}

/// A value as it appears in messages: JSON, cut short if it is long.
pub(crate) fn quote(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(60) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
