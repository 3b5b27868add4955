//! The names that parameters have in the files of a `GPTNeoXForCausalLM`.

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
