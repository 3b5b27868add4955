//! Refuses what is not a dense transformer, by the name that people know it by.

use serde_json::Value;

use crate::reader::{as_whole, choose};
use crate::yaml::quote;
use crate::{Config, Error};

const LAYERS: &str = "attention_config";
const SPARSE: &str = "block-sparse attention";
const ENGINE: &str = "Transformer Engine layers";

/// A key, the values that ask for another architecture, and its name.
const NAMED: &[(&str, &[&str], &str)] = &[
    (LAYERS, &["mamba"], "Mamba"),
    (LAYERS, &["rwkv"], "RWKV"),
    (LAYERS, &["gmlp", "amlp"], "gMLP"),
    (LAYERS, &["local", "sparse_fixed", "sparse_variable", "bigbird", "bslongformer"], SPARSE),
    ("norm", &["te_layernorm", "te_rmsnorm"], ENGINE),
    ("pos_emb", &["rpe"], "T5's relative position embeddings"),
];

const ENGINE_SWITCHES: [&str; 5] =
    ["te_columnparallel", "te_rowparallel", "te_layernorm_mlp", "te_mha", "te_fp8_mha"];

pub(super) fn check(config: &Config) -> Result<(), Error> {
    let refuse = |key, value: &Value, name| {
        let problem = format!("{} asks for {name}, which neox8 does not support", quote(value));
        Err(config.error(key, problem))
    };
    let layers = layer_kinds(config)?;
    for &(key, spellings, name) in NAMED {
        let values = if key == LAYERS { layers.clone() } else { Vec::from_iter(config.get(key)) };
        let is_listed = |text: &str| spellings.iter().any(|word| word.eq_ignore_ascii_case(text));
        if let Some(value) = values.into_iter().find(|value| value.as_str().is_some_and(is_listed))
        {
            return refuse(key, value, name);
        }
    }
    for key in ["moe_num_experts", "num_experts"] {
        if let Some(experts) = config.get(key).filter(|n| as_whole(n) > Some(1)) {
            return refuse(key, experts, "a mixture of experts");
        }
    }
    for key in ENGINE_SWITCHES {
        if let Some(on @ Value::Bool(true)) = config.get(key) {
            return refuse(key, on, ENGINE);
        }
    }
    // Both are the same maths, so the repeats need not add up to `num_layers`, and a model can be
    // shrunk by that key alone.
    layers
        .into_iter()
        .try_for_each(|kind| choose(kind, &[("global", ()), ("flash", ())]))
        .map_err(|problem| config.error(LAYERS, problem))
}

fn layer_kinds(config: &Config) -> Result<Vec<&Value>, Error> {
    let Some(value) = config.get(LAYERS) else {
        return Ok(Vec::new());
    };
    flatten(value).ok_or_else(|| {
        let example = r#"[[["global"], "all"]]"#;
        config.error(LAYERS, format!("expected a list such as {example}, found {}", quote(value)))
    })
}

/// Takes `[[kinds], repeats]` groups, or a flat list.
fn flatten(value: &Value) -> Option<Vec<&Value>> {
    let mut kinds = Vec::new();
    for item in value.as_array()? {
        match item.as_array().map(Vec::as_slice) {
            None => kinds.push(item),
            Some([Value::Array(pattern), repeats])
                if repeats == "all" || as_whole(repeats).is_some() =>
            {
                kinds.extend(pattern);
            }
            Some(_) => return None,
        }
    }
    (!kinds.is_empty()).then_some(kinds)
}
