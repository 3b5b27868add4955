//! A config's values under the names that `--set` and messages use.

use std::collections::BTreeMap;

use serde_json::Value;

/// Every value that is set in `config`, a [`Config::to_json`](crate::Config::to_json), by its
/// dotted key.
pub fn dotted_keys(config: &Value) -> BTreeMap<String, Value> {
    let mut keys = BTreeMap::new();
    for (name, value) in config.as_object().into_iter().flatten() {
        match value {
            Value::Object(_) => keys.extend(
                dotted_keys(value).into_iter().map(|(key, value)| (format!("{name}.{key}"), value)),
            ),
            Value::Null => {}
            _ => drop(keys.insert(name.clone(), value.clone())),
        }
    }
    keys
}
