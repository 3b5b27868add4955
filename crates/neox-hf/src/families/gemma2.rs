//! Gemma 2: Llama with a norm after each branch too, soft caps, and a window in every other layer.

use neox_config::{Activation, Model};
use serde_json::{Value, json};

use super::family::{Family, Names};
use super::llama;
use crate::config::keys::{Keys, Result, activation_name, joined};
use crate::config::{rope, windows};
use crate::gguf::architecture::{Architecture, Has};

pub(super) const FAMILY: Family = Family {
    model_type: "gemma2",
    class: "Gemma2ForCausalLM",
    defaults,
    read,
    write,
    overflows_fp16: true,
    names: NAMES,
    gguf: Architecture {
        name: "gemma2",
        activation: Activation::GeluTanh,
        own_head_size: true,
        head: Has::Never,
        window_period: Some(2),
        score_cap: Has::Always,
        logit_cap: Has::Always,
        wide_scale_depth: Some(46),
        ..Architecture::USUAL
    },
};

pub(super) const NAMES: Names = Names {
    renamed: &[
        ("embed_in", "embed_tokens"),
        ("attention.q_norm", "self_attn.q_norm"),
        ("attention.k_norm", "self_attn.k_norm"),
        ("attention_output_norm", "post_attention_layernorm"),
        ("post_attention_layernorm", "pre_feedforward_layernorm"),
        ("mlp_output_norm", "post_feedforward_layernorm"),
        ("final_layer_norm", "norm"),
    ],
    ..llama::NAMES
};

pub(super) fn defaults() -> Value {
    json!({
        "vocab_size": 256_000, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "max_position_embeddings": 8192, "sliding_window": 4096, "rope_theta": 10_000,
        "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
        "query_pre_attn_scalar": 256, "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
    })
}

fn read(keys: Keys) -> Result<Model> {
    let model = llama::turn_whole_heads(read_shape(keys, 2)?, rope::Block::of(keys))?;
    Ok(Model { score_cap: keys.optional("attn_logit_softcapping", Keys::positive)?, ..model })
}

fn write(model: &Model) -> Value {
    joined([write_shape(model), rope::write(rope::rope_of(model), "rope_theta")])
}

/// All that it has but positions and the cap on scores. Unless the config says otherwise, the last
/// layer of every `period` has no window.
pub(super) fn read_shape(keys: Keys, period: usize) -> Result<Model> {
    keys.refuse("use_bidirectional_attention", "attention to later tokens")?;
    let model = Model {
        attention_bias: keys.flag("attention_bias")?,
        post_norms: true,
        gains_from_one: true,
        scaled_embeddings: true,
        score_scale: Some(keys.positive("query_pre_attn_scalar")?.sqrt().recip()),
        logit_cap: keys.optional("final_logit_softcapping", Keys::positive)?,
        ..llama::read_shape(keys, "hidden_activation")?
    };
    windows::by_layer(keys, model, windows::read(keys)?, |block| (block + 1) % period != 0)
}

pub(super) fn write_shape(model: &Model) -> Value {
    let scalar = model.score_scale.map_or(model.head_size() as f64, |scale| scale.powi(-2));
    let is_whole = (scalar - scalar.round()).abs() < 1e-9 * scalar;
    let own = json!({
        "hidden_activation": match model.activation {
            Activation::GeluTanh => Some("gelu_pytorch_tanh"),
            other => activation_name(other),
        },
        "attention_bias": model.attention_bias,
        // transformers insists on an integer.
        "query_pre_attn_scalar": if is_whole { json!(scalar.round() as u64) } else { json!(scalar) },
        "attn_logit_softcapping": model.score_cap,
        "final_logit_softcapping": model.logit_cap,
        // It makes the sliding layers' mask even if there are none.
        "sliding_window": model.window.map_or(model.max_positions.max(2), |window| window + 1),
    });
    joined([llama::write_shape(model), own, windows::write_layer_types(model)])
}
