//! Qwen3: Qwen2 with a norm on each head of queries and keys in place of its biases.

use neox_config::Model;
use serde_json::{Value, json};

use super::family::Family;
use super::{llama, qwen2};
use crate::config::keys::{Keys, Result, joined};
use crate::gguf::architecture::Architecture;

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3",
    class: "Qwen3ForCausalLM",
    defaults,
    read,
    write,
    overflows_fp16: false,
    names: llama::NAMES,
    gguf: Architecture { name: "qwen3", own_head_size: true, ..Architecture::USUAL },
};

fn defaults() -> Value {
    joined([qwen2::defaults(), json!({ "head_dim": 128 })])
}

fn read(keys: Keys) -> Result<Model> {
    let attention_bias = keys.flag("attention_bias")?;
    Ok(Model { attention_bias, head_norms: true, ..qwen2::read_decoder(keys)? })
}

fn write(model: &Model) -> Value {
    joined([qwen2::write(model), json!({ "attention_bias": model.attention_bias })])
}
