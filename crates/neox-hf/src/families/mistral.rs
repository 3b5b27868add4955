//! Mistral: Llama without biases, and with one window for all layers.

use neox_config::Model;
use serde_json::{Value, json};

use super::family::Family;
use super::llama;
use crate::config::keys::{Keys, Result, joined};
use crate::config::windows;

pub(super) const FAMILY: Family = Family {
    model_type: "mistral",
    class: "MistralForCausalLM",
    defaults,
    read,
    write,
    overflows_fp16: false,
    names: llama::NAMES,
    gguf: llama::FAMILY.gguf,
};

fn defaults() -> Value {
    let own = json!({
        "intermediate_size": 14_336, "num_key_value_heads": 8,
        "max_position_embeddings": 131_072, "sliding_window": 4096,
    });
    joined([llama::defaults(), own])
}

fn read(keys: Keys) -> Result<Model> {
    let (model, window) = (llama::read_decoder(keys)?, windows::read(keys)?);
    // With `layer_types`, transformers loads it as Ministral, which honours them.
    windows::by_layer(keys, model, window, |_| window.is_some())
}

fn write(model: &Model) -> Value {
    let by_layer =
        if model.global_layers.is_empty() { json!({}) } else { windows::write_layer_types(model) };
    joined([llama::write_decoder(model), windows::write(model), by_layer])
}
