//! GPT-NeoX and Pythia, whose names and layout are ours.

use neox_config::{Activation, Model};
use serde_json::{Value, json};

use super::family::{Family, Names};
use crate::config::keys::{Keys, MAX_LAYERS, MAX_POSITIONS, Result, activation_name, joined};
use crate::config::rope;
use crate::gguf::architecture::{Architecture, Has};

pub(super) const FAMILY: Family = Family {
    model_type: "gpt_neox",
    class: "GPTNeoXForCausalLM",
    defaults,
    read,
    write,
    overflows_fp16: false,
    names: Names {
        prefix: "gpt_neox.",
        blocks: "layers",
        head: "embed_out",
        renamed: &[],
        linears: &[],
        is_transposed: false,
    },
    gguf: Architecture {
        name: "gptneox",
        linears: Architecture::FUSED,
        activation: Activation::GeluTanh,
        partial_rotary: true,
        output_bias: true,
        head: Has::Always,
        // The rows of Pythia's share a large part, which takes up their codes.
        delicate_head: true,
        ..Architecture::USUAL
    },
};

fn defaults() -> Value {
    json!({
        "vocab_size": 50_432, "hidden_size": 6144, "intermediate_size": 24_576,
        "num_hidden_layers": 44, "num_attention_heads": 64, "max_position_embeddings": 2048,
        "hidden_act": "gelu", "layer_norm_eps": 1e-5, "rotary_emb_base": 10_000, "rotary_pct": 0.25,
        "use_parallel_residual": true, "attention_bias": true,
    })
}

fn read(keys: Keys) -> Result<Model> {
    let (hidden, block) = (keys.width("hidden_size")?, rope::Block::of(keys));
    let heads = keys.heads("num_attention_heads", "hidden_size", hidden)?;
    let model = Model {
        layers: keys.whole("num_hidden_layers", 1, MAX_LAYERS)?,
        hidden,
        heads,
        kv_heads: heads,
        attention_bias: keys.flag("attention_bias")?,
        mlp_bias: true,
        intermediate: keys.width("intermediate_size")?,
        max_positions: keys.whole("max_position_embeddings", 1, MAX_POSITIONS)?,
        parallel_residual: keys.flag("use_parallel_residual")?,
        activation: keys.activation("hidden_act")?,
        norm_epsilon: keys.positive("layer_norm_eps")?,
        ..Model::default()
    };
    let dims = block.dims("rotary_pct", hidden / heads)?;
    Ok(rope::turning(model, block.rope("rotary_emb_base")?, dims))
}

fn write(model: &Model) -> Value {
    let (mut rotary, share) =
        (rope::write(rope::rope_of(model), "rotary_emb_base"), rope::share(model));
    rotary["rope_parameters"]["partial_rotary_factor"] = json!(share);
    let own = json!({
        "hidden_size": model.hidden,
        "num_hidden_layers": model.layers,
        "num_attention_heads": model.heads,
        "intermediate_size": model.intermediate,
        "hidden_act": activation_name(model.activation),
        "max_position_embeddings": model.max_positions,
        "rotary_pct": share,
        "layer_norm_eps": model.norm_epsilon,
        "use_parallel_residual": model.parallel_residual,
        "attention_bias": true,
        "attention_dropout": model.attention_dropout,
        "hidden_dropout": model.hidden_dropout,
    });
    joined([own, rotary])
}
