//! `config.json`, in the spellings of transformers 4 and 5.

use neox_config::{Activation, Init, Model, Norm, Positions};
use serde_json::{Value, json};

use crate::Dtype;

pub(crate) const FILE: &str = "config.json";
const ARCHITECTURE: &str = "GPTNeoXForCausalLM";
const MODEL_TYPE: &str = "gpt_neox";

/// These limits are far above any real model. Tables of these sizes are made before a weight is
/// read, so a wrong number must not ask for all memory.
const MAX_LAYERS: usize = 1 << 12;
const MAX_POSITIONS: usize = 1 << 20;
const MAX_WIDTH: usize = 1 << 24;

const DEFAULT_BASE: f64 = 10_000.0;

/// An export uses the first name of each function, which is the one that most readers know.
const ACTIVATIONS: [(&str, Activation); 13] = [
    ("gelu", Activation::Gelu),
    ("gelu_python", Activation::Gelu),
    ("gelu_new", Activation::GeluTanh),
    ("gelu_fast", Activation::GeluTanh),
    ("gelu_accurate", Activation::GeluTanh),
    ("gelu_pytorch_tanh", Activation::GeluTanh),
    ("gelu_python_tanh", Activation::GeluTanh),
    ("relu", Activation::Relu),
    ("silu", Activation::Silu),
    ("swish", Activation::Silu),
    ("mish", Activation::Mish),
    ("sigmoid", Activation::Sigmoid),
    ("linear", Activation::Identity),
];

/// transformers' name for `activation`, if it has the function.
pub(crate) fn activation_name(activation: Activation) -> Option<&'static str> {
    ACTIVATIONS.iter().find_map(|&(name, known)| (known == activation).then_some(name))
}

/// The network and the rows of its token table. An absent key has transformers' default.
pub(crate) fn read(json: &Value) -> Result<(Model, usize), String> {
    let keys = Keys(json);
    check_architecture(json)?;
    let vocab = keys.size("vocab_size", 50_432, MAX_WIDTH)?;
    let hidden = keys.size("hidden_size", 6144, MAX_WIDTH)?;
    let heads = keys.size("num_attention_heads", 64, MAX_WIDTH)?;
    if !hidden.is_multiple_of(heads) {
        return Err(format!(
            "`num_attention_heads` {heads} does not divide `hidden_size` {hidden}"
        ));
    }
    let dropout =
        |key| keys.number(key, 0.0, "at least 0 and below 1", |p| (0.0..1.0).contains(&p));
    let std = keys.number("initializer_range", 0.02, "at least 0", |std| std >= 0.0)?;
    let model = Model {
        layers: keys.size("num_hidden_layers", 44, MAX_LAYERS)?,
        hidden,
        heads,
        kv_heads: heads,
        window: None,
        qk_norm: false,
        attention_bias: keys.flag("attention_bias", true)?,
        mlp_bias: true,
        intermediate: keys.size("intermediate_size", 24_576, MAX_WIDTH)?,
        max_positions: keys.size("max_position_embeddings", 2048, MAX_POSITIONS)?,
        vocab_multiple: vocab,
        positions: positions(keys, hidden / heads)?,
        stable_tokens: false,
        stable_positions: false,
        parallel_residual: keys.flag("use_parallel_residual", true)?,
        shared_norm: false,
        tied_head: keys.flag("tie_word_embeddings", false)?,
        activation: activation(keys)?,
        gated: false,
        norm: Norm::Layer { bias: true },
        norm_epsilon: keys.positive("layer_norm_eps", 1e-5)?,
        hidden_dropout: dropout("hidden_dropout")?,
        attention_dropout: dropout("attention_dropout")?,
        init: Init::Normal { std },
        output_init: Init::Normal { std },
    };
    Ok((model, vocab))
}

fn check_architecture(json: &Value) -> Result<(), String> {
    let (classes, kind) = (&json["architectures"], &json["model_type"]);
    let found = match classes.as_array().filter(|classes| !classes.is_empty()) {
        Some(names) if !names.contains(&ARCHITECTURE.into()) => {
            format!("`architectures` is {classes}")
        }
        _ if kind.is_null() => "`model_type` is not set".to_owned(),
        _ if kind != MODEL_TYPE => format!("`model_type` is {kind}"),
        _ if !json["quantization_config"].is_null() => {
            return Err("`quantization_config` is set; neox8 reads only unquantised weights".into());
        }
        _ => return Ok(()),
    };
    Err(format!("{found}; neox8 reads only {ARCHITECTURE} ({MODEL_TYPE})"))
}

fn activation(keys: Keys) -> Result<Activation, String> {
    let expected = format!("one of {}", ACTIVATIONS.map(|(name, _)| name).join(", "));
    keys.get("hidden_act", Activation::Gelu, &expected, |value| {
        ACTIVATIONS.iter().find_map(|&(name, activation)| (value == name).then_some(activation))
    })
}

fn positions(keys: Keys, head_size: usize) -> Result<Positions, String> {
    // As in transformers, `rope_scaling` replaces `rope_parameters`, and both win over the old keys.
    let scaled = !keys.0["rope_scaling"].is_null() && keys.0["rope_scaling"] != json!({});
    let block = if scaled { "rope_scaling" } else { "rope_parameters" };
    let empty = serde_json::Map::new();
    let rope = keys.get(block, &empty, "a block of keys", Value::as_object)?;
    if let Some(kind) = rope.get("rope_type").or(rope.get("type"))
        && kind != "default"
    {
        return Err(format!(
            "`{block}` has the type {kind}; neox8 does not scale rotary positions"
        ));
    }
    let spelling = |new, old| match rope.get(new) {
        Some(_) => (Keys(&keys.0[block]), new),
        None => (keys, old),
    };
    let (holder, key) = spelling("rope_theta", "rotary_emb_base");
    let base = holder.positive(key, DEFAULT_BASE)?;
    let (holder, key) = spelling("partial_rotary_factor", "rotary_pct");
    let share = holder.number(key, 0.25, "from 0 to 1", |share| (0.0..=1.0).contains(&share))?;
    match rotary_dims(head_size, share) {
        0 => Ok(Positions::None),
        dims if dims.is_multiple_of(2) => Ok(Positions::Rotary { dims, base }),
        dims => Err(format!(
            "`{key}` {share} of a head of {head_size} is {dims}, \
             but rotary positions need an even number of dimensions"
        )),
    }
}

fn rotary_dims(head_size: usize, share: f64) -> usize {
    (head_size as f64 * share) as usize
}

/// The config of a model that `GPTNeoXForCausalLM` can express, in both spellings.
pub(crate) fn write(model: &Model, vocab: usize, dtype: Dtype) -> Value {
    let (dims, base) = match model.positions {
        Positions::Rotary { dims, base } => (dims, base),
        _ => (0, DEFAULT_BASE),
    };
    let head_size = model.hidden / model.heads;
    let mut share = dims as f64 / head_size as f64;
    // Readers round the product down, and the quotient may have been rounded down too.
    if rotary_dims(head_size, share) < dims {
        share = share.next_up();
    }
    // Some readers insist on an integer.
    let whole_base = if base == base as u64 as f64 { json!(base as u64) } else { json!(base) };
    json!({
        "architectures": [ARCHITECTURE],
        "model_type": MODEL_TYPE,
        "vocab_size": vocab,
        "hidden_size": model.hidden,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "intermediate_size": model.intermediate,
        "hidden_act": activation_name(model.activation),
        "max_position_embeddings": model.max_positions,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": base,
            "partial_rotary_factor": share,
        },
        "rotary_emb_base": whole_base,
        "rotary_pct": share,
        "layer_norm_eps": model.norm_epsilon,
        "use_parallel_residual": model.parallel_residual,
        "tie_word_embeddings": model.tied_head,
        "attention_bias": model.attention_bias,
        "attention_dropout": model.attention_dropout,
        "hidden_dropout": model.hidden_dropout,
        "use_cache": true,
        "dtype": dtype.to_string(),
        "torch_dtype": dtype.to_string(),
    })
}

/// Typed access to one block of keys. Null counts as absent.
#[derive(Clone, Copy)]
struct Keys<'a>(&'a Value);

impl<'a> Keys<'a> {
    fn get<T>(
        self,
        key: &str,
        default: T,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<T, String> {
        match &self.0[key] {
            Value::Null => Ok(default),
            value => {
                convert(value).ok_or_else(|| format!("`{key}` is {value}; neox8 takes {expected}"))
            }
        }
    }

    fn flag(self, key: &str, default: bool) -> Result<bool, String> {
        self.get(key, default, "true or false", Value::as_bool)
    }

    fn size(self, key: &str, default: usize, most: usize) -> Result<usize, String> {
        self.get(key, default, &format!("a whole number from 1 to {most}"), |value| {
            usize::try_from(value.as_u64()?).ok().filter(|size| (1..=most).contains(size))
        })
    }

    fn number(
        self,
        key: &str,
        default: f64,
        range: &str,
        admit: fn(f64) -> bool,
    ) -> Result<f64, String> {
        let expected = format!("a number {range}");
        self.get(key, default, &expected, |value| value.as_f64().filter(|&number| admit(number)))
    }

    fn positive(self, key: &str, default: f64) -> Result<f64, String> {
        self.number(key, default, "above 0 in FP32", |n| n > 0.0 && (n as f32).is_normal())
    }
}
