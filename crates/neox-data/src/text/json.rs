//! JSON values, as Python writes them too.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Map, Value};

/// A record's fields by name.
pub(super) type Object = Map<String, Value>;

/// A string, which is matched so that nothing inside it is, or a float that JSON cannot spell.
static STRING_OR_NON_FINITE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#""(?:[^"\\]|\\.)*"|NaN|-?Infinity"#).expect("the pattern is well formed")
});

/// Parses one value. `NaN` and `Infinity` are null: pandas has the first for a missing cell.
pub(super) fn parse(text: &str) -> serde_json::Result<Value> {
    serde_json::from_str(text).or_else(|_| serde_json::from_str(&with_nulls(text)))
}

fn with_nulls(text: &str) -> Cow<'_, str> {
    STRING_OR_NON_FINITE.replace_all(text, |found: &Captures| match &found[0] {
        string if string.starts_with('"') => string.to_owned(),
        number => format!("{:1$}", "null", number.len()),
    })
}

pub(super) fn kind(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "an array",
        Value::Object(_) => "an object",
    }
}
