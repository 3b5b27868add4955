//! GPT-2.

use neox_config::{Activation, Model, Part, Positions};
use serde_json::{Value, json};

use super::family::{Family, Names};
use crate::config::keys::{Keys, MAX_LAYERS, MAX_POSITIONS, Result, activation_name};
use crate::gguf::architecture::Architecture;

pub(super) const FAMILY: Family = Family {
    model_type: "gpt2",
    class: "GPT2LMHeadModel",
    defaults,
    read,
    write,
    overflows_fp16: false,
    names: Names {
        prefix: "transformer.",
        blocks: "h",
        head: "lm_head",
        renamed: &[
            ("embed_in", "wte"),
            ("embed_positions", "wpe"),
            ("input_layernorm", "ln_1"),
            ("post_attention_layernorm", "ln_2"),
            ("final_layer_norm", "ln_f"),
        ],
        linears: &[
            ("attn.c_attn", &[Part::Queries, Part::Keys, Part::Values]),
            ("attn.c_proj", &[Part::AttentionOutput]),
            ("mlp.c_fc", &[Part::Up]),
            ("mlp.c_proj", &[Part::Down]),
        ],
        is_transposed: true,
    },
    gguf: Architecture {
        name: "gpt2",
        linears: Architecture::FUSED,
        activation: Activation::GeluTanh,
        output_bias: true,
        ..Architecture::USUAL
    },
};

fn defaults() -> Value {
    json!({
        "vocab_size": 50_257, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024,
        "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": true, "tie_word_embeddings": true,
    })
}

fn read(keys: Keys) -> Result<Model> {
    keys.refuse("scale_attn_by_inverse_layer_idx", "attention scale that falls by layer")?;
    keys.refuse("add_cross_attention", "cross-attention")?;
    // transformers also takes the other families' names for these, and lets them win.
    let either = |own, usual| if keys.value(usual).is_null() { own } else { usual };
    let width = either("n_embd", "hidden_size");
    let hidden = keys.width(width)?;
    let heads = keys.heads(either("n_head", "num_attention_heads"), width, hidden)?;
    Ok(Model {
        layers: keys.whole(either("n_layer", "num_hidden_layers"), 1, MAX_LAYERS)?,
        hidden,
        heads,
        kv_heads: heads,
        attention_bias: true,
        mlp_bias: true,
        intermediate: keys.optional("n_inner", Keys::width)?.unwrap_or(4 * hidden),
        max_positions: keys.whole(
            either("n_positions", "max_position_embeddings"),
            1,
            MAX_POSITIONS,
        )?,
        positions: Positions::Learned,
        activation: keys.activation("activation_function")?,
        norm_epsilon: keys.positive("layer_norm_epsilon")?,
        score_scale: (!keys.flag("scale_attn_weights")?).then_some(1.0),
        ..Model::default()
    })
}

fn write(model: &Model) -> Value {
    json!({
        "n_embd": model.hidden,
        "n_layer": model.layers,
        "n_head": model.heads,
        "n_inner": model.intermediate,
        "n_positions": model.max_positions,
        "activation_function": activation_name(model.activation),
        "layer_norm_epsilon": model.norm_epsilon,
        "scale_attn_weights": model.score_scale.is_none(),
        "attn_pdrop": model.attention_dropout,
        "embd_pdrop": model.hidden_dropout,
        "resid_pdrop": model.hidden_dropout,
    })
}
