//! The families that neox8 reads and writes, a file each.

mod family;
mod gemma;
mod gemma2;
mod gemma3;
mod gpt2;
mod gpt_neox;
mod llama;
mod mistral;
mod phi3;
mod qwen2;
mod qwen3;

use serde_json::Value;

use crate::config::keys::Result;
pub(crate) use family::{Family, Names};

/// A model that came from none of them is exported as the first that computes its function.
pub(crate) const ALL: &[Family] = &[
    gpt_neox::FAMILY,
    llama::FAMILY,
    mistral::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    gemma::FAMILY,
    gemma2::FAMILY,
    gemma3::FAMILY,
    phi3::FAMILY,
    gpt2::FAMILY,
];

/// The family that `config` names.
pub(crate) fn of_config(config: &Value) -> Result<&'static Family> {
    let (classes, kind) = (&config["architectures"], &config["model_type"]);
    let Some(family) = ALL.iter().find(|family| kind == family.model_type) else {
        let known: Vec<_> = ALL.iter().map(|family| family.model_type).collect();
        let found = if kind.is_null() { "not set".to_owned() } else { kind.to_string() };
        return Err(format!("`model_type` is {found}; neox8 reads {}", known.join(", ")));
    };
    // The first Llama conversions spelt it `LLaMAForCausalLM`.
    let is_ours =
        |class: &Value| class.as_str().is_some_and(|it| it.eq_ignore_ascii_case(family.class));
    if classes.as_array().is_some_and(|names| !names.is_empty() && !names.iter().any(is_ours)) {
        return Err(format!(
            "`architectures` is {classes}; of {kind}, neox8 reads {}",
            family.class
        ));
    } else if !config["quantization_config"].is_null() {
        return Err("`quantization_config` is set; neox8 reads only unquantised weights".into());
    }
    Ok(family)
}
