//! Qwen2 and 2.5: Llama with biases on queries, keys and values, and windows in its later layers.

use neox_config::Model;
use serde_json::{Value, json};

use super::family::Family;
use super::llama;
use crate::config::keys::{Keys, MAX_LAYERS, Result, joined};
use crate::config::windows;
use crate::gguf::architecture::Architecture;

pub(super) const FAMILY: Family = Family {
    model_type: "qwen2",
    class: "Qwen2ForCausalLM",
    defaults,
    read,
    write,
    overflows_fp16: false,
    names: llama::NAMES,
    gguf: Architecture { name: "qwen2", ..Architecture::USUAL },
};

pub(super) fn defaults() -> Value {
    let own = json!({
        "vocab_size": 151_936, "intermediate_size": 22_016, "num_key_value_heads": 32,
        "max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28,
    });
    joined([llama::defaults(), own])
}

fn read(keys: Keys) -> Result<Model> {
    Ok(Model { attention_bias: true, only_qkv_bias: true, ..read_decoder(keys)? })
}

/// All that it has but biases.
pub(super) fn read_decoder(keys: Keys) -> Result<Model> {
    let window = if keys.flag("use_sliding_window")? { windows::read(keys)? } else { None };
    let first =
        window.map_or(Ok(MAX_LAYERS), |_| keys.whole("max_window_layers", 0, MAX_LAYERS))?;
    windows::by_layer(keys, llama::read_decoder(keys)?, window, |block| block >= first)
}

pub(super) fn write(model: &Model) -> Value {
    let first = (0..model.layers).take_while(|&block| model.window_of(block).is_none()).count();
    let own = json!({ "use_sliding_window": model.window.is_some(), "max_window_layers": first });
    joined([
        llama::write_decoder(model),
        own,
        windows::write(model),
        windows::write_layer_types(model),
    ])
}
