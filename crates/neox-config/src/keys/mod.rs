//! What becomes of each key: every one that a config holds is found in the table or is an error.

mod foreign;
mod table;
mod unknown;

use serde_json::{Map, Value};

use crate::yaml::{quote, shorten};
use crate::{Config, Error};
use table::KEYS;
pub(crate) use unknown::unknown;

/// Longer than any key. No more of an unknown one is shown, or compared with those of the table.
pub(crate) const MAX_LEN: usize = 100;

/// What neox8 does with a key. Values in the table are written as in YAML, without quotes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    /// Read, and checked, in `resolve`.
    Honoured,
    /// Read in `resolve` for the batch arithmetic. What it asks for beyond that is not done.
    Counted,
    /// Sets nothing, and `resolve` sees that it agrees with the given key.
    Restates(&'static str),
    /// An older name of the given key, which is read under either.
    Renamed(&'static str),
    /// Holds keys that have rows of their own.
    Block,
    /// Cannot change the maths, whatever it holds.
    NoEffect,
    /// These values say what neox8 does anyway; any other is refused.
    Only(&'static [&'static str]),
    /// The block of a feature that neox8 lacks; refused unless it says `enabled: false`.
    Disabled,
    /// Refused when set, with this reason.
    Refused(&'static str),
    /// Upstream obeys the first field's key and not this one. It may repeat that key's value or
    /// hold the second field, its default.
    Shadows(&'static str, &'static str),
    /// Upstream refuses it too; the key given here does its job.
    Retired(&'static str),
}

impl Status {
    /// The key to write in place of `name`, which has this status.
    fn key(self, name: &'static str) -> &'static str {
        match self {
            Self::Restates(key) | Self::Renamed(key) | Self::Retired(key) => key,
            Self::Shadows(key, _) => key,
            _ => name,
        }
    }

    /// Whether `resolve` asks for the key by this name.
    pub(crate) fn is_read(self) -> bool {
        matches!(self, Self::Honoured | Self::Counted | Self::Restates(_))
    }
}

pub(crate) fn status(key: &str) -> Option<Status> {
    KEYS.iter().find_map(|&(name, status)| (name == key).then_some(status))
}

/// The name that `key` had in older releases, if it had another.
pub(crate) fn former_name(key: &str) -> Option<&'static str> {
    let is_former = |status| matches!(status, Status::Renamed(new) if new == key);
    KEYS.iter().find_map(|&(name, status)| is_former(status).then_some(name))
}

/// Whether a dotted key leads into a block whose keys have no rows.
pub(crate) fn is_inside_open_block(key: &str) -> bool {
    key.match_indices('.')
        .any(|(dot, _)| matches!(status(&key[..dot]), Some(Status::NoEffect | Status::Disabled)))
}

/// The keys that list data sets or their weights.
pub(crate) fn data_lists() -> impl Iterator<Item = &'static str> {
    KEYS.iter()
        .map(|&(key, _)| key)
        .filter(|key| key.ends_with("_data_paths") || key.ends_with("_data_weights"))
}

/// Refuses the first key that is unknown or unsupported. Otherwise returns, in the config's order,
/// the keys that have an effect only if `resolve` goes on to read them.
pub(crate) fn check(config: &Config) -> Result<Vec<String>, Error> {
    let mut pending = Vec::new();
    check_block(config, "", config.values(), &mut pending)?;
    Ok(pending)
}

fn check_block(
    config: &Config,
    prefix: &str,
    block: &Map<String, Value>,
    pending: &mut Vec<String>,
) -> Result<(), Error> {
    for (name, value) in block {
        let key = format!("{prefix}{name}");
        if name.contains('.') {
            // It could match a row of the table, yet never be read.
            let holder = prefix.strip_suffix('.').unwrap_or(name);
            let name = shorten(name, MAX_LEN);
            let problem = format!("`{name}` must be written as nested blocks, without dots");
            return Err(config.error(holder, problem));
        }
        let refuse = |problem: String| Err(config.error(&key, problem));
        match status(&key) {
            None => return refuse(unknown(&key)),
            Some(_) if value.is_null() => {}
            Some(Status::Honoured | Status::Counted | Status::Restates(_) | Status::NoEffect) => {
                pending.push(key);
            }
            Some(Status::Renamed(new)) => {
                if config.get(new).is_some_and(|new| new != value) && !config.overrules(new, &key) {
                    let other = config.origin(new);
                    return refuse(format!(
                        "is the older name of {other}, and differs; remove one"
                    ));
                }
                pending.push(key);
            }
            Some(Status::Block) => match value {
                Value::Object(inner) => check_block(config, &format!("{key}."), inner, pending)?,
                Value::Bool(_) if matches!(&*key, "fp16" | "bf16") => {
                    return refuse(format!(
                        "expected a block of keys, found {value}; use `{key}: {{enabled: {value}}}`"
                    ));
                }
                _ => return refuse(format!("expected a block of keys, found {}", quote(value))),
            },
            Some(Status::Only(accepted)) => {
                if !accepted.iter().any(|text| spells(text, value)) {
                    return refuse(unsupported(value, accepted));
                }
            }
            Some(Status::Disabled) => {
                let empty = value.as_object().is_some_and(Map::is_empty);
                if !empty && value["enabled"] != false {
                    return refuse("not supported; neox8 takes only `enabled: false`".to_owned());
                }
            }
            Some(Status::Refused(reason)) => return refuse(format!("not supported; {reason}")),
            Some(Status::Shadows(real, default)) => {
                let repeats = config
                    .get(real)
                    .is_some_and(|real| spells(real.as_str().unwrap_or(&real.to_string()), value));
                if !repeats && !spells(default, value) && !config.overrules(real, &key) {
                    return refuse(format!("GPT-NeoX ignores this key; use `{real}`"));
                }
                pending.push(key);
            }
            Some(Status::Retired(successor)) => {
                return refuse(format!("GPT-NeoX does not take this key; use `{successor}`"));
            }
        }
    }
    Ok(())
}

fn spells(text: &str, value: &Value) -> bool {
    match value {
        Value::Bool(flag) => text.parse() == Ok(*flag),
        Value::Number(number) => text.parse().ok() == number.as_f64(),
        Value::String(word) => text.eq_ignore_ascii_case(word),
        Value::Null | Value::Array(_) | Value::Object(_) => false,
    }
}

/// The message for a value outside a closed list.
pub(crate) fn unsupported(value: &Value, accepted: &[&str]) -> String {
    let list = match accepted {
        [rest @ .., last] if !rest.is_empty() => format!("{} or {last}", rest.join(", ")),
        _ => format!("only {}", accepted.concat()),
    };
    format!("{} is not supported; neox8 takes {list}", quote(value))
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use super::*;

    #[test]
    fn no_key_has_two_rows() {
        let mut seen = BTreeSet::new();
        for (key, _) in KEYS {
            assert!(seen.insert(key), "{key}");
        }
    }

    #[test]
    fn rows_point_only_to_keys_that_work() {
        for &(key, row) in KEYS {
            if let Some((parent, _)) = key.rsplit_once('.') {
                assert_eq!(status(parent), Some(Status::Block), "{key}");
            }
            let other = row.key(key);
            if other != key {
                let works = matches!(
                    status(other),
                    Some(Status::Honoured | Status::NoEffect | Status::Only(_))
                );
                assert!(works, "{key} points to {other}");
            }
        }
    }

    #[test]
    fn every_upstream_key_has_a_row() {
        let upstream = include_str!("../../tests/fixtures/upstream_keys.txt");
        let lacking: Vec<_> = upstream
            .lines()
            .filter(|key| matches!(status(key), None | Some(Status::Retired(_))))
            .collect();
        assert_eq!(lacking, [""; 0]);
        assert!(upstream.lines().count() > 300);
    }

    /// Under each heading of "Keys", a table row names its keys in the first cell with backticks.
    #[test]
    fn the_manual_gives_each_key_its_status() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/compatibility.md");
        let manual = std::fs::read_to_string(path).unwrap();
        let mut documented = BTreeMap::new();
        for section in manual.split_once("\n## Keys").unwrap().1.split("\n### ").skip(1) {
            let heading = section.lines().next().unwrap();
            let rows = section.lines().take_while(|line| !line.starts_with("## "));
            for row in rows.filter(|line| line.starts_with('|')) {
                let cell = row.split('|').find(|cell| cell.contains('`')).unwrap_or("");
                documented.extend(cell.split('`').skip(1).step_by(2).map(|key| (key, heading)));
            }
        }
        for &(key, status) in KEYS {
            let heading = match status {
                Status::Block => None,
                Status::Honoured => Some("Honoured"),
                Status::Counted => Some("In the batch arithmetic alone"),
                Status::Restates(_) => Some("Checked against another key"),
                Status::Renamed(_) => Some("Older names"),
                Status::NoEffect => Some("Without effect"),
                Status::Only(_) | Status::Disabled => Some("Accepted at one setting"),
                Status::Refused(_) => Some("Refused"),
                Status::Shadows(..) => Some("Ignored upstream"),
                Status::Retired(_) => Some("Retired"),
            };
            assert_eq!(documented.remove(key), heading, "{key}");
        }
        assert_eq!(documented, BTreeMap::new());
    }
}
