//! Settings for parameters that are picked by their path.

use serde_json::{Map, Value};

use super::precision::weight_format;
use super::rule;
use crate::reader::{Bounds, Reader, choose};
use crate::yaml::quote;
use crate::{Error, Optimizer, ParameterGroup, Precision, StateFormat};

const KEY: &str = "quantization.groups";
const FIELDS: [&str; 6] = ["match", "optimizer", "lr_scale", "weight_decay", "state", "weights"];
const SETTINGS: &str = "`optimizer`, `lr_scale`, `weight_decay`, `state` and `weights`";
const EXAMPLE: &str = "{match: embed_in, state: 32bit}";

/// A group's rule has its own defaults, and the run's `weight_decay`.
pub(super) fn read(
    keys: &mut Reader,
    precision: Precision,
    weight_decay: f64,
) -> Result<Vec<ParameterGroup>, Error> {
    let entries = keys.parse(KEY, &format!("a list such as [{EXAMPLE}]"), Value::as_array)?;
    let mut groups = Vec::new();
    for (entry, number) in entries.into_iter().flatten().zip(1..) {
        let mut group = group(entry, precision).map_err(|problem| {
            keys.error(KEY, format!("entry {number}, {}: {problem}", quote(entry)))
        })?;
        group.rule.iter_mut().for_each(|rule| rule.set("weight_decay", weight_decay));
        groups.push(group);
    }
    Ok(groups)
}

/// In FP32, only a choice between floats and INT8 has an effect.
pub(super) fn report_idle_weights(keys: &mut Reader, optimizer: &Optimizer, precision: Precision) {
    let is_given = optimizer.groups.iter().any(|group| group.weights.is_some());
    if precision == Precision::Fp32 && is_given && !optimizer.has_int8_weights() {
        keys.report_idle(&format!("{KEY}[].weights"));
    }
}

fn group(entry: &Value, precision: Precision) -> Result<ParameterGroup, String> {
    let fields = entry.as_object().ok_or_else(|| format!("expected a map such as {EXAMPLE}"))?;
    if let Some(name) = fields.keys().find(|name| !FIELDS.contains(&name.as_str())) {
        return Err(format!("unknown field `{name}`; a group takes `match`, {SETTINGS}"));
    }
    let group = ParameterGroup {
        patterns: field(fields, "match", patterns)?.ok_or("`match` is needed")?,
        rule: field(fields, "optimizer", |name| choose(name, &rule::names()))?,
        lr_scale: field(fields, "lr_scale", |value| Bounds::NonNegative.check(value))?,
        weight_decay: field(fields, "weight_decay", |value| Bounds::NonNegative.check(value))?,
        state: field(fields, "state", |name| choose(name, StateFormat::ALL))?,
        weights: field(fields, "weights", |name| weight_format(name, precision))?,
    };
    if fields.values().filter(|value| !value.is_null()).count() == 1 {
        return Err(format!("sets nothing; give at least one of {SETTINGS}"));
    }
    Ok(group)
}

/// Null counts as unset, as it does for keys.
fn field<T>(
    fields: &Map<String, Value>,
    name: &str,
    convert: impl FnOnce(&Value) -> Result<T, String>,
) -> Result<Option<T>, String> {
    let value = fields.get(name).filter(|value| !value.is_null());
    value.map(convert).transpose().map_err(|problem| format!("`{name}`: {problem}"))
}

pub(super) fn patterns(value: &Value) -> Result<Vec<String>, String> {
    let texts = match value {
        Value::Array(list) if !list.is_empty() => list.as_slice(),
        single => std::slice::from_ref(single),
    };
    let pattern = |text: &Value| match text.as_str() {
        Some("") => Err("a text is empty".to_owned()),
        Some(text) => Ok(text.to_owned()),
        None => Err(format!("expected a text or a list of texts, found {}", quote(value))),
    };
    texts.iter().map(pattern).collect()
}
