//! From files and text to JSON values, in the dialect that GPT-NeoX configs are written in.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::UTF_8;
use serde_json::{Map, Value};
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{NonFiniteFloatPolicy, UserMessageFormatter};

use crate::Error;

/// Bounds a file, so that a corpus given in its place is not read whole, and the text that its
/// aliases expand to.
const MAX_MIB: usize = 4;
/// Keys, values, lists and maps, with every alias expanded.
const MAX_NODES: usize = 250_000;
/// Lists and maps inside one another. GPT-NeoX's own files reach five.
const MAX_DEPTH: usize = 32;

/// UTF-8, or the UTF-16 that a byte-order mark announces.
pub(crate) fn read_text(path: &Path) -> io::Result<String> {
    let limit = MAX_MIB << 20;
    let mut bytes = Vec::new();
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        return Err(io::Error::other(format!("it is larger than {MAX_MIB} MiB")));
    }
    let (text, encoding, is_malformed) = UTF_8.decode(&bytes);
    let is_fault = |c| c == '\0' || is_malformed && c == char::REPLACEMENT_CHARACTER;
    match text.find(is_fault) {
        None => Ok(text.into_owned()),
        Some(position) => Err(io::Error::other(format!(
            "line {} is not {} text; save the file as UTF-8",
            1 + text[..position].matches('\n').count(),
            encoding.name(),
        ))),
    }
}

/// Parses any YAML value, which is to lie inside `outer` maps. `place` names the text in errors.
pub(crate) fn parse_value(place: &str, text: &str, outer: usize) -> Result<Value, Error> {
    let refuse = |problem: String| Error::input(place, problem);
    if text.len() > MAX_MIB << 20 {
        return Err(refuse(format!("it is larger than {MAX_MIB} MiB")));
    }
    let max_depth = MAX_DEPTH.checked_sub(outer).ok_or_else(|| refuse(too_deep()))?;
    let options = serde_saphyr::options! {
        // JSON has no NaN. As text it reaches the range checks, which know the key.
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        // PyYAML reads YAML 1.1, where 010 is 8.
        legacy_octal_numbers: true,
        emit_comments: false,
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: max_depth,
            max_nodes: MAX_NODES,
            max_total_scalar_bytes: MAX_MIB << 20,
            // A long blend may well give every data set one weight, by its alias.
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_str_with_options(text, options)
        .map_err(|error| refuse(describe(&error) + &odd_space(text)))
}

/// Points out a no-break space, as comes with text from a web page. It looks just like a space.
fn odd_space(text: &str) -> String {
    let has_one = |line: &str| line.split('#').next().is_some_and(|it| it.contains('\u{a0}'));
    text.lines().position(has_one).map_or(String::new(), |index| {
        format!("; line {} has a no-break space, which YAML takes for a letter", index + 1)
    })
}

fn describe(error: &serde_saphyr::Error) -> String {
    let limit = match error.budget_breach() {
        Some(BudgetBreach::Depth { .. }) => too_deep(),
        Some(BudgetBreach::Nodes { .. }) => {
            format!("with its aliases expanded, it has more than {MAX_NODES} keys and values")
        }
        Some(BudgetBreach::ScalarBytes { .. }) => {
            format!("with its aliases expanded, it is larger than {MAX_MIB} MiB")
        }
        _ => return error.render_with_formatter(&UserMessageFormatter),
    };
    match error.location() {
        Some(location) => format!("{limit}, at line {}", location.line()),
        None => limit,
    }
}

fn too_deep() -> String {
    format!("lists and maps are nested more than {MAX_DEPTH} deep")
}

/// Parses a whole config. One that holds only comments has no keys.
pub(crate) fn parse_keys(file: &str, text: &str) -> Result<Map<String, Value>, Error> {
    match parse_value(file, &untabbed(text), 0)? {
        Value::Object(keys) => Ok(keys),
        Value::Null => Ok(Map::new()),
        other => {
            Err(Error::input(file, format!("expected a map of keys, found {}", quote(&other))))
        }
    }
}

/// YAML forbids indenting with tabs, since their width is unknown. That matters only beside lines
/// that start with spaces.
fn untabbed(text: &str) -> String {
    let has_content = |line: &str| line.trim_start().starts_with(|c| c != '#');
    if text.lines().any(|line| line.starts_with(' ') && has_content(line)) {
        return text.to_owned();
    }
    let spaced = |line: &str| {
        let rest = line.trim_start_matches('\t');
        "    ".repeat(line.len() - rest.len()) + rest
    };
    text.split_inclusive('\n').map(spaced).collect()
}

/// A value as it appears in messages: JSON, cut short if it is long.
pub(crate) fn quote(value: &Value) -> String {
    shorten(&value.to_string(), 60)
}

/// The first `most` characters of `text`, with dots if it has more.
pub(crate) fn shorten(text: &str, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}
