//! Rewrites a model as the `GPTNeoXForCausalLM` that computes the same function.

use neox_config::{Model, Norm, Positions};

use crate::config::activation_name;
use crate::layout::{HEAD, TABLE};
use crate::{Dtype, Error, Result, Tensor};

/// The epsilon of a stable table's norm, whatever the model's other norms have.
const STABLE_EPSILON: f64 = 1e-5;

/// The shape of the equivalent model, or everything that stands in the way of one.
pub(super) fn equivalent(model: &Model) -> Result<Model> {
    let narrow_window = model.window.is_some_and(|window| window < model.max_positions - 1);
    let activation = format!("{:?} activation (`activation`)", model.activation).to_lowercase();
    let obstacles = [
        (model.norm == Norm::Rms, "RMSNorm (`norm`)"),
        (model.norm == Norm::Scale, "ScaleNorm (`norm`)"),
        (model.gated, "gated MLP (`activation`)"),
        (activation_name(model.activation).is_none(), activation.as_str()),
        (model.positions == Positions::Learned, "learned positions (`pos_emb`)"),
        (model.positions == Positions::Sinusoidal, "sinusoidal positions (`pos_emb`)"),
        (model.positions == Positions::Alibi, "ALiBi (`pos_emb`)"),
        (narrow_window, "sliding window (`sliding_window_width`)"),
        (model.qk_norm, "norm of queries and keys (`use_qk_layernorm`)"),
    ];
    let lacking: Vec<_> = obstacles
        .iter()
        .filter(|(present, _)| *present)
        .map(|(_, name)| name.to_string())
        .collect();
    if !lacking.is_empty() {
        return Err(Error::Inexpressible(lacking));
    }
    Ok(Model {
        kv_heads: model.heads,
        window: None,
        attention_bias: true,
        mlp_bias: true,
        shared_norm: false,
        norm: Norm::Layer { bias: true },
        stable_tokens: false,
        // The head reads the table as it was before its norm was folded in.
        tied_head: model.tied_head && !model.stable_tokens,
        ..model.clone()
    })
}

/// Makes one tensor of the [`equivalent`] model from those of `model`.
pub(super) fn tensor<E>(
    model: &Model,
    name: &str,
    shape: &[usize],
    fetch: &mut impl FnMut(&str, &[usize]) -> Result<Tensor, E>,
) -> Result<Tensor, E> {
    let is_bias = name.ends_with(".bias");
    let is_norm = name.contains("norm.");
    let has_bias = match model.norm {
        _ if name.contains(".attention.") => model.attention_bias,
        _ if name.contains(".mlp.") => model.mlp_bias,
        norm => norm == Norm::Layer { bias: true },
    };
    let constant = |value| Ok(Tensor::from_values(&vec![value; shape[0]], shape, Dtype::F32));
    match name {
        _ if is_bias && !has_bias => constant(0.0),
        _ if is_norm && model.norm == Norm::NonParametric => constant(1.0),
        _ if is_norm && model.shared_norm => {
            fetch(&name.replace("post_attention_layernorm", "input_layernorm"), shape)
        }
        _ if name.contains(".query_key_value.") && model.kv_heads < model.heads => {
            let mut grouped = shape.to_vec();
            grouped[0] = (model.heads + 2 * model.kv_heads) * (model.hidden / model.heads);
            Ok(ungroup(&fetch(name, &grouped)?, model, shape))
        }
        TABLE if model.stable_tokens => {
            let gain = fetch("embed_in.norm.weight", &shape[1..])?.values();
            let bias = fetch("embed_in.norm.bias", &shape[1..])?.values();
            let mut table = fetch(TABLE, shape)?.values();
            table.chunks_mut(model.hidden).for_each(|row| normalise(row, &gain, &bias));
            Ok(Tensor::from_values(&table, shape, Dtype::F32))
        }
        HEAD if model.tied_head => fetch(TABLE, shape),
        _ => fetch(name, shape),
    }
}

/// From all queries, all keys and all values to each head's query, key and value in turn, so that
/// every head has a copy of its group's.
fn ungroup(grouped: &Tensor, model: &Model, shape: &[usize]) -> Tensor {
    let &Model { heads, kv_heads, .. } = model;
    let blocks: Vec<_> =
        grouped.bytes.chunks(grouped.bytes.len() / (heads + 2 * kv_heads)).collect();
    let by_head = (0..heads).flat_map(|head| {
        let group = head / (heads / kv_heads);
        [blocks[head], blocks[heads + group], blocks[heads + kv_heads + group]]
    });
    let bytes = by_head.collect::<Vec<_>>().concat();
    Tensor { dtype: grouped.dtype, shape: shape.to_vec(), bytes }
}

fn normalise(row: &mut [f32], gain: &[f32], bias: &[f32]) {
    let width = row.len() as f64;
    let mean = row.iter().map(|&x| f64::from(x)).sum::<f64>() / width;
    let variance = row.iter().map(|&x| (f64::from(x) - mean).powi(2)).sum::<f64>() / width;
    let deviation = (variance + STABLE_EPSILON).sqrt();
    for ((x, gain), bias) in row.iter_mut().zip(gain).zip(bias) {
        *x = ((f64::from(*x) - mean) / deviation) as f32 * gain + bias;
    }
}
