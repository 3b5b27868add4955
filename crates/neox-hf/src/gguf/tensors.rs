//! A model's parameters as the tensors of one of llama.cpp's architectures.

use std::ops::Range;

use neox_config::{Model, Parameter, Part, Role, RopeScaling};

use super::architecture::Architecture;
use crate::layout::Piece;
use crate::{Dtype, Tensor};

pub(super) const TABLE: &str = "token_embd.weight";
pub(super) const HEAD: &str = "output.weight";
pub(super) const POSITIONS: &str = "position_embd.weight";

const QKV: &str = "attention.query_key_value";
/// The outputs of each of our linear layers.
const LINEARS: [(&str, &[Part]); 4] = [
    (QKV, &[Part::Queries, Part::Keys, Part::Values]),
    ("attention.dense", &[Part::AttentionOutput]),
    ("mlp.dense_h_to_4h", &[Part::Up, Part::Gate]),
    ("mlp.dense_4h_to_h", &[Part::Down]),
];
/// Our name and llama.cpp's for every other layer, which is the same in all architectures.
const RENAMED: [(&str, &str); 10] = [
    ("embed_in", "token_embd"),
    ("embed_positions", "position_embd"),
    ("input_layernorm", "attn_norm"),
    ("attention.q_norm", "attn_q_norm"),
    ("attention.k_norm", "attn_k_norm"),
    ("attention_output_norm", "post_attention_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp_output_norm", "post_ffw_norm"),
    ("final_layer_norm", "output_norm"),
    ("embed_out", "output"),
];

/// The tensors that `parameter` of `model` is in `architecture`.
pub(super) fn pieces(
    architecture: &Architecture,
    model: &Model,
    parameter: &Parameter,
) -> Vec<Piece> {
    let (path, kind) = parameter.path.split_at(parameter.layer().len());
    let (block, layer) = match path.strip_prefix("layers.").and_then(|rest| rest.split_once('.')) {
        Some((number, layer)) => (format!("blk.{number}."), layer),
        None => (String::new(), path),
    };
    let Some((_, own)) = LINEARS.iter().find(|(ours, _)| *ours == layer) else {
        let name = RENAMED.iter().find(|(ours, _)| *ours == layer).map_or(layer, |names| names.1);
        let (name, shape) = (format!("{block}{name}{kind}"), parameter.shape.clone());
        return vec![Piece { name, shape, rows: None, is_transposed: false }];
    };
    let piece = |(name, parts): &(&str, &[Part])| {
        let rows: Vec<_> = parts.iter().flat_map(|&part| rows(architecture, model, part)).collect();
        let mut shape = parameter.shape.clone();
        shape[0] = rows.iter().map(Range::len).sum();
        Piece {
            name: format!("{block}{name}{kind}"),
            shape,
            rows: Some(rows),
            is_transposed: false,
        }
    };
    architecture.linears.iter().filter(|(_, parts)| own.contains(&parts[0])).map(piece).collect()
}

/// We turn dimension `i` of a head with `i + size / 2`. An architecture that turns neighbours gives
/// the same scores if the queries and the keys both have those two side by side.
fn rows(architecture: &Architecture, model: &Model, part: Part) -> Vec<Range<usize>> {
    let (runs, size) = (model.rows_of(part), model.head_size());
    if !architecture.turns_neighbours || !matches!(part, Part::Queries | Part::Keys) {
        return runs;
    }
    let heads = runs.into_iter().flat_map(|run| run.step_by(size));
    let rows = heads.flat_map(|head| (0..size).map(move |at| head + at / 2 + at % 2 * (size / 2)));
    rows.map(|row| row..row + 1).collect()
}

/// The values that the file has for `parameter`, given those that `model` has.
pub(super) fn adjust(model: &Model, parameter: &Parameter, tensor: Tensor) -> Tensor {
    let mut values;
    if parameter.role == Role::Gain && model.gains_from_one {
        values = tensor.values();
        values.iter_mut().for_each(|gain| *gain += 1.0);
    } else if parameter.role == Role::Bias && parameter.layer().ends_with(QKV) && !model.head_norms
    {
        // Where a key is not turned, its bias adds the same to all scores of a query, which softmax
        // cancels. Pythia's is large enough to cost llama.cpp's FP16 keys their digits.
        values = tensor.values();
        for keys in model.rows_of(Part::Keys) {
            let heads = values[keys].chunks_mut(model.head_size());
            heads.for_each(|head| head[model.rotary_dims()..].fill(0.0));
        }
    } else {
        return tensor;
    }
    Tensor::from_values(&values, &tensor.shape, Dtype::F32)
}

/// Llama 3's RoPE scaling, which is a tensor: what each pair's frequency is divided by.
pub(super) fn rope_factors(model: &Model) -> Option<(&'static str, Tensor)> {
    let rope = model.rope().filter(|it| matches!(it.scaling, Some(RopeScaling::Llama3 { .. })))?;
    let dims = model.rotary_dims();
    let factors: Vec<_> = (0..dims / 2).map(|pair| rope.slowing(pair, dims) as f32).collect();
    Some(("rope_freqs.weight", Tensor::from_values(&factors, &[factors.len()], Dtype::F32)))
}
