//! The first Gemma: Llama with scaled embeddings, and gains that count from 1.

use neox_config::{Activation, Model};
use serde_json::{Value, json};

use super::family::Family;
use super::llama;
use crate::config::keys::{Keys, Result, joined};
use crate::gguf::architecture::{Architecture, Has};

pub(super) const FAMILY: Family = Family {
    model_type: "gemma",
    class: "GemmaForCausalLM",
    defaults,
    read,
    write,
    overflows_fp16: true,
    names: llama::NAMES,
    gguf: Architecture {
        name: "gemma",
        activation: Activation::GeluTanh,
        own_head_size: true,
        head: Has::Never,
        ..Architecture::USUAL
    },
};

fn defaults() -> Value {
    let own = json!({
        "vocab_size": 256_000, "hidden_size": 3072, "intermediate_size": 24_576,
        "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 256,
        "max_position_embeddings": 8192, "hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": true,
    });
    joined([llama::defaults(), own])
}

fn read(keys: Keys) -> Result<Model> {
    keys.refuse("use_bidirectional_attention", "attention to later tokens")?;
    let model = llama::read_decoder(keys)?;
    // Its published configs say `gelu`, and transformers takes that for the tanh form.
    let is_misnamed = keys.value("hidden_act") == "gelu";
    Ok(Model {
        activation: if is_misnamed { Activation::GeluTanh } else { model.activation },
        attention_bias: keys.flag("attention_bias")?,
        gains_from_one: true,
        scaled_embeddings: true,
        ..model
    })
}

fn write(model: &Model) -> Value {
    let mut config =
        joined([llama::write_decoder(model), json!({ "attention_bias": model.attention_bias })]);
    if model.activation == Activation::Gelu {
        config["hidden_act"] = json!("gelu_python");
    }
    config
}
