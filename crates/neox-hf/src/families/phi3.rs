//! Phi-3: Mistral with fused linear layers, and rotary positions on part of a head.

use neox_config::{Model, Part};
use serde_json::{Value, json};

use super::family::{Family, Names};
use super::llama;
use crate::config::keys::{Keys, Result, joined};
use crate::config::{rope, windows};
use crate::gguf::architecture::Architecture;

pub(super) const FAMILY: Family = Family {
    model_type: "phi3",
    class: "Phi3ForCausalLM",
    defaults,
    read,
    write,
    overflows_fp16: false,
    names: NAMES,
    gguf: Architecture {
        name: "phi3",
        linears: &[
            ("attn_qkv", &[Part::Queries, Part::Keys, Part::Values]),
            ("attn_output", &[Part::AttentionOutput]),
            ("ffn_up", &[Part::Gate, Part::Up]),
            ("ffn_down", &[Part::Down]),
        ],
        partial_rotary: true,
        ..Architecture::USUAL
    },
};

const NAMES: Names = Names {
    linears: &[
        ("self_attn.qkv_proj", &[Part::Queries, Part::Keys, Part::Values]),
        ("self_attn.o_proj", &[Part::AttentionOutput]),
        ("mlp.gate_up_proj", &[Part::Gate, Part::Up]),
        ("mlp.down_proj", &[Part::Down]),
    ],
    ..llama::NAMES
};

fn defaults() -> Value {
    let own = json!({
        "vocab_size": 32_064, "hidden_size": 3072, "intermediate_size": 8192,
        "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
    });
    joined([llama::defaults(), own])
}

fn read(keys: Keys) -> Result<Model> {
    let block = rope::Block::of(keys);
    // Here `su` and `yarn` are older names of `longrope`, the only scaling that the family has.
    if let Some(kind) = block.keys.get("rope_type").or(block.keys.get("type"))
        && kind != "default"
    {
        return Err(format!("`{}` has the type {kind}; neox8 has no LongRoPE", block.name));
    }
    let model = Model { window: windows::read(keys)?, ..llama::read_shape(keys, "hidden_act")? };
    let dims = block.dims("partial_rotary_factor", model.head_size())?;
    Ok(rope::turning(model, block.rope("rope_theta")?, dims))
}

fn write(model: &Model) -> Value {
    let mut config = llama::write_decoder(model);
    config["rope_parameters"]["partial_rotary_factor"] = json!(rope::share(model));
    let own = json!({
        "partial_rotary_factor": rope::share(model),
        "original_max_position_embeddings": model.max_positions,
    });
    joined([config, own, windows::write(model)])
}
