//! Sliding windows. transformers counts a query's own position in its window, and we do not.

use neox_config::Model;
use serde_json::{Value, json};

use super::keys::{Keys, MAX_POSITIONS, Result};

const SLIDING: &str = "sliding_attention";
const FULL: &str = "full_attention";

/// The config's `sliding_window`.
pub(crate) fn read(keys: Keys) -> Result<Option<usize>> {
    keys.optional("sliding_window", |keys, key| Ok(keys.whole(key, 2, MAX_POSITIONS)? - 1))
}

/// `model`, with `window` in the blocks that `layer_types` names, or else in those that `slide`.
pub(crate) fn by_layer(
    keys: Keys,
    model: Model,
    window: Option<usize>,
    slides: impl Fn(usize) -> bool,
) -> Result<Model> {
    let expected = format!("\"{SLIDING}\" or \"{FULL}\" for each of the {} layers", model.layers);
    let named = keys.optional("layer_types", |keys, key| {
        keys.get(key, &expected, |value| {
            let is_sliding =
                |kind: &Value| (kind == SLIDING || kind == FULL).then(|| kind == SLIDING);
            let kinds = value.as_array().filter(|kinds| kinds.len() == model.layers)?;
            kinds.iter().map(is_sliding).collect::<Option<Vec<_>>>()
        })
    })?;
    let slides = |block: usize| named.as_ref().map_or_else(|| slides(block), |named| named[block]);
    let global_layers: Vec<_> = (0..model.layers).filter(|&block| !slides(block)).collect();
    match window {
        _ if global_layers.len() == model.layers => Ok(model),
        Some(_) => Ok(Model { window, global_layers, ..model }),
        None => Err(format!("some layers are \"{SLIDING}\", but there is no `sliding_window`")),
    }
}

pub(crate) fn write(model: &Model) -> Value {
    json!({ "sliding_window": model.window.map(|window| window + 1) })
}

pub(crate) fn write_layer_types(model: &Model) -> Value {
    let kind = |block| if model.window_of(block).is_some() { SLIDING } else { FULL };
    json!({ "layer_types": (0..model.layers).map(kind).collect::<Vec<_>>() })
}
