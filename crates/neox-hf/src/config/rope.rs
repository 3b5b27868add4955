//! Rotary positions, in the spellings of transformers 4 and 5.

use neox_config::{Model, Positions, Rope, RopeScaling};
use serde_json::{Value, json};

use super::keys::{Keys, MAX_POSITIONS, Result, joined};

/// A block of rotary keys.
#[derive(Clone, Copy)]
pub(crate) struct Block<'a> {
    /// The whole config, where transformers 4 has some of them.
    pub config: Keys<'a>,
    pub name: &'a str,
    pub keys: &'a Value,
}

impl<'a> Block<'a> {
    /// As in transformers, `rope_scaling` replaces `rope_parameters`.
    pub fn of(config: Keys<'a>) -> Self {
        let scaling = config.value("rope_scaling");
        let is_scaled = !scaling.is_null() && *scaling != json!({});
        let name = if is_scaled { "rope_scaling" } else { "rope_parameters" };
        Self { config, name, keys: config.value(name) }
    }

    /// Its frequencies. `old_base` is the config's own key for the base.
    pub fn rope(self, old_base: &str) -> Result<Rope> {
        let Self { name, keys, .. } = self;
        // A block for each kind of layer would otherwise pass for one without keys.
        if !keys.is_null() && keys.as_object().is_none_or(|it| it.values().any(Value::is_object)) {
            return Err(format!("`{name}` is {keys}; neox8 takes one block of keys"));
        }
        let (holder, key) = self.spelling("rope_theta", old_base);
        let scaling = self.scaling().map_err(|problem| format!("in `{name}`, {problem}"))?;
        Ok(Rope { base: holder.positive(key)?, scaling })
    }

    /// How many dimensions of a head turn. `old_share` is the config's own key for their share.
    pub fn dims(self, old_share: &str, head_size: usize) -> Result<usize> {
        let (holder, key) = self.spelling("partial_rotary_factor", old_share);
        let share = match holder.value(key) {
            Value::Null => 1.0,
            _ => holder.number(key, "from 0 to 1", |share| (0.0..=1.0).contains(&share))?,
        };
        match rounded_down(head_size, share) {
            dims if dims.is_multiple_of(2) => Ok(dims),
            _ if holder.value(key).is_null() => Err(format!(
                "heads are {head_size} wide, but rotary positions need an even number of dimensions"
            )),
            dims => Err(format!(
                "`{key}` {share} of a head of {head_size} is {dims}, \
                 but rotary positions need an even number of dimensions"
            )),
        }
    }

    fn spelling<'k>(self, new: &'k str, old: &'k str) -> (Keys<'a>, &'k str) {
        match self.keys[new] {
            Value::Null => (self.config, old),
            _ => (Keys { given: self.keys, defaults: &Value::Null }, new),
        }
    }

    fn scaling(self) -> Result<Option<RopeScaling>> {
        const ORIGINAL: &str = "original_max_position_embeddings";
        let most = self.config.value("max_position_embeddings");
        let defaults =
            &json!({ ORIGINAL: most, "beta_slow": 1, "beta_fast": 32, "truncate": true });
        let keys = Keys { given: self.keys, defaults };
        let original = || {
            let holder = if self.config.value(ORIGINAL).is_null() { keys } else { self.config };
            holder.whole(ORIGINAL, 1, MAX_POSITIONS)
        };
        let turns = |few, many| match [keys.positive(few)?, keys.positive(many)?] {
            turns if turns[0] < turns[1] => Ok(turns),
            _ => Err(format!("`{few}` is not below `{many}`")),
        };
        let key = if keys.value("rope_type").is_null() { "type" } else { "rope_type" };
        Ok(Some(match keys.value(key) {
            kind if kind.is_null() || kind == "default" => return Ok(None),
            kind if kind == "linear" => RopeScaling::Linear { factor: keys.positive("factor")? },
            kind if kind == "llama3" => RopeScaling::Llama3 {
                factor: keys.positive("factor")?,
                original_positions: original()?,
                turns: turns("low_freq_factor", "high_freq_factor")?,
            },
            kind if kind == "yarn" => {
                let original_positions = original()?;
                let implied = most.as_f64().unwrap_or_default() / original_positions as f64;
                let factor = keys.optional("factor", Keys::positive)?.unwrap_or(implied);
                RopeScaling::Yarn {
                    factor,
                    original_positions,
                    turns: turns("beta_slow", "beta_fast")?,
                    truncate: keys.flag("truncate")?,
                    magnitude: yarn_magnitude(keys, factor)?,
                }
            }
            kind => return Err(format!("`{key}` is {kind}; neox8 takes linear, llama3 or yarn")),
        }))
    }
}

fn yarn_magnitude(keys: Keys, factor: f64) -> Result<f64> {
    let magnitude = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let weight = |key| keys.optional(key, |keys, key| keys.number(key, "at least 0", |n| n >= 0.0));
    let implied = match (weight("mscale")?, weight("mscale_all_dim")?) {
        (Some(turned), Some(all)) if turned * all > 0.0 => magnitude(turned) / magnitude(all),
        _ => magnitude(1.0),
    };
    Ok(keys.optional("attention_factor", Keys::positive)?.unwrap_or(implied))
}

fn rounded_down(head_size: usize, share: f64) -> usize {
    (head_size as f64 * share) as usize
}

/// `model`, with `dims` dimensions of each head turning by `rope`.
pub(crate) fn turning(model: Model, rope: Rope, dims: usize) -> Model {
    match dims {
        0 => Model { positions: Positions::None, rope_scaling: None, ..model },
        _ => {
            let positions = Positions::Rotary { dims, base: rope.base };
            Model { positions, rope_scaling: rope.scaling, ..model }
        }
    }
}

/// The frequencies of `model`, or the usual ones if it has none.
pub(crate) fn rope_of(model: &Model) -> Rope {
    model.rope().unwrap_or(Rope { base: 10_000.0, scaling: None })
}

/// The share of a head that turns.
pub(crate) fn share(model: &Model) -> f64 {
    let (dims, head_size) = (model.rotary_dims(), model.head_size());
    let share = dims as f64 / head_size as f64;
    // Readers round the product down, and the quotient may have been rounded down too.
    if rounded_down(head_size, share) < dims { share.next_up() } else { share }
}

/// `rope` in both spellings. `old_base` is transformers 4's key for the base.
pub(crate) fn write(rope: Rope, old_base: &str) -> Value {
    // Some readers insist on an integer.
    let Rope { base, scaling } = rope;
    let whole_base = if base == base as u64 as f64 { json!(base as u64) } else { json!(base) };
    let mut keys = json!({ "rope_parameters": parameters(rope), old_base: whole_base });
    if scaling.is_some() {
        keys["rope_scaling"] = scaling_keys(scaling);
    }
    keys
}

/// transformers 5's block for `rope`.
pub(crate) fn parameters(rope: Rope) -> Value {
    joined([scaling_keys(rope.scaling), json!({ "rope_theta": rope.base })])
}

fn scaling_keys(scaling: Option<RopeScaling>) -> Value {
    match scaling {
        None => json!({ "rope_type": "default" }),
        Some(RopeScaling::Linear { factor }) => json!({ "rope_type": "linear", "factor": factor }),
        Some(RopeScaling::Llama3 { factor, original_positions, turns: [few, many] }) => json!({
            "rope_type": "llama3",
            "factor": factor,
            "original_max_position_embeddings": original_positions,
            "low_freq_factor": few,
            "high_freq_factor": many,
        }),
        Some(RopeScaling::Yarn { factor, original_positions, turns, truncate, magnitude }) => {
            json!({
                "rope_type": "yarn",
                "factor": factor,
                "original_max_position_embeddings": original_positions,
                "beta_slow": turns[0],
                "beta_fast": turns[1],
                "truncate": truncate,
                "attention_factor": magnitude,
            })
        }
    }
}
