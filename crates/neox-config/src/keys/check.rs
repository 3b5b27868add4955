//! Holds a config's keys against the table.

use serde_json::{Map, Value};

use super::{MAX_LEN, Status, status, unknown};
use crate::yaml::{quote, shorten};
use crate::{Config, Error};

/// Refuses the first key that is unknown or unsupported. Otherwise returns, in the config's order,
/// the keys that have an effect only if `resolve` goes on to read them.
pub(crate) fn check(config: &Config) -> Result<Vec<String>, Error> {
    let mut pending = Vec::new();
    check_block(config, "", &config.values, &mut pending)?;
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
            Some(Status::Honoured | Status::Restates(_) | Status::NoEffect) => {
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
