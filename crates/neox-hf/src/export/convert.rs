//! Rewrites a model as the `GPTNeoXForCausalLM` that computes the same function.

use neox_config::{Fill, Model, Norm, Parameter, Positions};

use crate::config::activation_name;
use crate::layout::{HEAD, TABLE};
use crate::{Dtype, Error, Result, Tensor};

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

/// Makes `wanted`, a parameter of the [`equivalent`] model, from those of `model`.
pub(super) fn tensor<E>(
    model: &Model,
    vocab: usize,
    wanted: &Parameter,
    fetch: &mut impl FnMut(&Parameter) -> Result<Tensor, E>,
) -> Result<Tensor, E> {
    let (stage, path) = match &*wanted.path {
        HEAD if model.tied_head => (0, TABLE.to_owned()),
        path if model.shared_norm => {
            (wanted.stage, path.replace("post_attention_layernorm", "input_layernorm"))
        }
        path => (wanted.stage, path.to_owned()),
    };
    let listed = model.stage_parameters(stage, vocab);
    match (listed.iter().find(|own| own.path == path), wanted.fill) {
        (Some(table), _) if wanted.path == TABLE && table.is_stable => {
            let (gain, bias) = (fetch(&listed[1])?.values(), fetch(&listed[2])?.values());
            let mut values = fetch(table)?.values();
            values.chunks_mut(model.hidden).for_each(|row| normalise(row, &gain, &bias));
            Ok(Tensor::from_values(&values, &wanted.shape, Dtype::F32))
        }
        (Some(own), _) => Ok(ungroup(fetch(own)?, model, &wanted.shape)),
        // A gain or a bias that the model lacks changes nothing at its first value.
        (None, Fill::Constant(value)) => {
            Ok(Tensor::from_values(&vec![value; wanted.elements()], &wanted.shape, Dtype::F32))
        }
        (None, _) => unreachable!("both models have `{path}`"),
    }
}

/// From all queries, all keys and all values to each head's query, key and value in turn, so that
/// every head has a copy of its group's. Any other tensor has its `shape` already.
pub(super) fn ungroup(grouped: Tensor, model: &Model, shape: &[usize]) -> Tensor {
    if grouped.shape == shape {
        return grouped;
    }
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
    let deviation = (variance + Model::STABLE_EPSILON).sqrt();
    for ((x, gain), bias) in row.iter_mut().zip(gain).zip(bias) {
        *x = ((f64::from(*x) - mean) / deviation) as f32 * gain + bias;
    }
}
