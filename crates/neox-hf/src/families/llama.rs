//! Llama 1 to 3, SmolLM2 and TinyLlama. Most other families are this one with a few changes.

use neox_config::{Model, Norm, Part};
use serde_json::{Value, json};

use super::family::{Family, Names};
use crate::config::keys::{Keys, MAX_LAYERS, MAX_POSITIONS, Result, activation_name, joined};
use crate::config::rope;
use crate::gguf::architecture::Architecture;

pub(super) const FAMILY: Family = Family {
    model_type: "llama",
    class: "LlamaForCausalLM",
    defaults,
    read,
    write,
    overflows_fp16: false,
    names: NAMES,
    gguf: Architecture {
        name: "llama",
        turns_neighbours: true,
        rope_factors: true,
        own_head_size: true,
        output_bias: true,
        ..Architecture::USUAL
    },
};

pub(super) const NAMES: Names = Names {
    prefix: "model.",
    blocks: "layers",
    head: "lm_head",
    renamed: &[
        ("embed_in", "embed_tokens"),
        ("attention.q_norm", "self_attn.q_norm"),
        ("attention.k_norm", "self_attn.k_norm"),
        ("final_layer_norm", "norm"),
    ],
    linears: &[
        ("self_attn.q_proj", &[Part::Queries]),
        ("self_attn.k_proj", &[Part::Keys]),
        ("self_attn.v_proj", &[Part::Values]),
        ("self_attn.o_proj", &[Part::AttentionOutput]),
        ("mlp.gate_proj", &[Part::Gate]),
        ("mlp.up_proj", &[Part::Up]),
        ("mlp.down_proj", &[Part::Down]),
    ],
    is_transposed: false,
};

pub(super) fn defaults() -> Value {
    json!({
        "vocab_size": 32_000, "hidden_size": 4096, "intermediate_size": 11_008,
        "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
        "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10_000,
    })
}

fn read(keys: Keys) -> Result<Model> {
    let (attention_bias, mlp_bias) = (keys.flag("attention_bias")?, keys.flag("mlp_bias")?);
    Ok(Model { attention_bias, mlp_bias, ..read_decoder(keys)? })
}

fn write(model: &Model) -> Value {
    let biases = json!({ "attention_bias": model.attention_bias, "mlp_bias": model.mlp_bias });
    joined([write_decoder(model), biases])
}

/// All that it has but biases.
pub(super) fn read_decoder(keys: Keys) -> Result<Model> {
    turn_whole_heads(read_shape(keys, "hidden_act")?, rope::Block::of(keys))
}

pub(super) fn write_decoder(model: &Model) -> Value {
    let activation = json!({ "hidden_act": activation_name(model.activation) });
    joined([write_shape(model), activation, rope::write(rope::rope_of(model), "rope_theta")])
}

/// All that it has but biases and positions.
pub(super) fn read_shape(keys: Keys, activation: &str) -> Result<Model> {
    const HEADS: &str = "num_attention_heads";
    let (hidden, own_size) = (keys.width("hidden_size")?, keys.optional("head_dim", Keys::width)?);
    let heads = match own_size {
        Some(_) => keys.whole(HEADS, 1, Model::MOST_PUBLISHED_HEADS)?,
        None => keys.heads(HEADS, "hidden_size", hidden)?,
    };
    let kv_heads =
        keys.optional("num_key_value_heads", |keys, key| keys.heads(key, HEADS, heads))?;
    Ok(Model {
        layers: keys.whole("num_hidden_layers", 1, MAX_LAYERS)?,
        hidden,
        heads,
        kv_heads: kv_heads.unwrap_or(heads),
        head_size: own_size.filter(|size| size * heads != hidden),
        intermediate: keys.width("intermediate_size")?,
        max_positions: keys.whole("max_position_embeddings", 1, MAX_POSITIONS)?,
        activation: keys.activation(activation)?,
        gated: true,
        norm: Norm::Rms,
        norm_epsilon: keys.positive("rms_norm_eps")?,
        ..Model::default()
    })
}

pub(super) fn write_shape(model: &Model) -> Value {
    json!({
        "hidden_size": model.hidden,
        "intermediate_size": model.intermediate,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size(),
        "max_position_embeddings": model.max_positions,
        "rms_norm_eps": model.norm_epsilon,
        "attention_dropout": model.attention_dropout,
    })
}

/// Given a smaller share, transformers either ignores it or fails.
pub(super) fn turn_whole_heads(model: Model, block: rope::Block) -> Result<Model> {
    match block.dims("partial_rotary_factor", model.head_size())? {
        dims if dims == model.head_size() => {
            Ok(rope::turning(model, block.rope("rope_theta")?, dims))
        }
        _ => Err("`partial_rotary_factor` is below 1, but this family turns whole heads".into()),
    }
}
