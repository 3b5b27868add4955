//! Gemma 3's text model: Gemma 2 with QK norm in place of the cap on scores, and with rotary
//! frequencies of their own in the layers that have a window.

use neox_config::Model;
use serde_json::{Value, json};

use super::family::Family;
use super::{gemma2, llama};
use crate::config::keys::{Keys, MAX_LAYERS, Result, joined};
use crate::config::rope::{self, Block};
use crate::gguf::architecture::{Architecture, Has};

pub(super) const FAMILY: Family = Family {
    model_type: "gemma3_text",
    class: "Gemma3ForCausalLM",
    defaults,
    read,
    write,
    overflows_fp16: true,
    names: gemma2::NAMES,
    gguf: Architecture {
        name: "gemma3",
        head: Has::IfGiven,
        window_period: Some(6),
        window_base: true,
        score_cap: Has::Never,
        logit_cap: Has::IfGiven,
        wide_scale_depth: Some(62),
        ..gemma2::FAMILY.gguf
    },
};

fn defaults() -> Value {
    let own = json!({
        "vocab_size": 262_208, "max_position_embeddings": 131_072, "sliding_window_pattern": 6,
        "rope_theta": 1_000_000, "rope_local_base_freq": 10_000,
        "attn_logit_softcapping": null, "final_logit_softcapping": null,
    });
    joined([gemma2::defaults(), own])
}

fn read(keys: Keys) -> Result<Model> {
    if !keys.value("attn_logit_softcapping").is_null() {
        return Err(
            "`attn_logit_softcapping` is set, but transformers ignores it in Gemma 3".into()
        );
    }
    let model = gemma2::read_shape(keys, keys.whole("sliding_window_pattern", 1, MAX_LAYERS)?)?;
    let by_kind = keys.value("rope_parameters");
    let blocks = [
        ("rope_scaling", keys.value("rope_scaling")),
        ("rope_parameters", by_kind),
        ("rope_parameters", &by_kind["full_attention"]),
    ];
    if let Some((key, value)) = blocks.iter().find(|(_, it)| !it.is_null() && !it.is_object()) {
        return Err(format!("`{key}` has {value}; neox8 takes a block of keys"));
    }
    let block = |name, keys_of_kind| Block { config: keys, name, keys: keys_of_kind };
    // transformers lays `rope_scaling` over the keys of the layers without a window.
    let full = [&by_kind["full_attention"], keys.value("rope_scaling")];
    let full = &full
        .into_iter()
        .filter_map(Value::as_object)
        .flatten()
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect();
    let sliding =
        block("rope_parameters", &by_kind["sliding_attention"]).rope("rope_local_base_freq")?;
    let model = Model { head_norms: true, window_rope: model.window.and(Some(sliding)), ..model };
    llama::turn_whole_heads(model, block(Block::of(keys).name, full))
}

fn write(model: &Model) -> Value {
    let full = rope::rope_of(model);
    let sliding = model.window_rope.unwrap_or(full);
    let own = json!({
        "attn_logit_softcapping": null,
        "rope_local_base_freq": sliding.base,
        "rope_parameters": {
            "full_attention": rope::parameters(full),
            "sliding_attention": rope::parameters(sliding),
        },
    });
    joined([gemma2::write_shape(model), rope::write(full, "rope_theta"), own])
}
