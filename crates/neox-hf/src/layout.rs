//! The tensors of a `GPTNeoXForCausalLM`, and their names in its files.

use neox_config::Model;

pub(crate) const TABLE: &str = "embed_in.weight";
pub(crate) const HEAD: &str = "embed_out.weight";
const PREFIX: &str = "gpt_neox.";

/// Masks and rotary tables, which old releases saved although they follow from the config.
const BUFFERS: [&str; 5] = [
    "attention.bias",
    "attention.masked_bias",
    "rotary_emb.inv_freq",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
];

/// Each tensor's name and shape, for a `model` that transformers can express as it is.
pub(crate) fn tensors(model: &Model, vocab: usize) -> Vec<(String, Vec<usize>)> {
    let &Model { hidden, intermediate, attention_bias, .. } = model;
    let mut tensors = vec![(TABLE.to_owned(), vec![vocab, hidden])];
    let mut add = |module: &str, shape: &[usize], bias: bool| {
        tensors.push((format!("{module}.weight"), shape.to_vec()));
        tensors.extend(bias.then(|| (format!("{module}.bias"), vec![shape[0]])));
    };
    for layer in 0..model.layers {
        let mut add = |module, shape: &[usize], bias| {
            add(&format!("layers.{layer}.{module}"), shape, bias);
        };
        add("input_layernorm", &[hidden], true);
        add("attention.query_key_value", &[3 * hidden, hidden], attention_bias);
        add("attention.dense", &[hidden, hidden], attention_bias);
        add("post_attention_layernorm", &[hidden], true);
        add("mlp.dense_h_to_4h", &[intermediate, hidden], true);
        add("mlp.dense_4h_to_h", &[hidden, intermediate], true);
    }
    add("final_layer_norm", &[hidden], true);
    tensors.extend((!model.tied_head).then(|| (HEAD.to_owned(), vec![vocab, hidden])));
    tensors
}

/// The name that a tensor has in the files of every release of transformers.
pub(crate) fn stored_name(name: &str) -> String {
    if name == HEAD { name.to_owned() } else { format!("{PREFIX}{name}") }
}

/// Our name for a tensor in a file; `None` if it is an old buffer.
pub(crate) fn own_name(stored: &str) -> Option<&str> {
    match stored {
        "lm_head.weight" => Some(HEAD),
        _ if BUFFERS.iter().any(|buffer| stored.ends_with(buffer)) => None,
        _ => Some(stored.strip_prefix(PREFIX).unwrap_or(stored)),
    }
}
