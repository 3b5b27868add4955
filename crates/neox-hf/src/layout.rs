//! Where a model's parameters lie among a family's tensors.

use std::ops::Range;

use neox_config::{Parameter, Projection, Role};

use crate::Tensor;
use crate::families::Names;

pub(crate) const TABLE: &str = "embed_in.weight";
pub(crate) const HEAD: &str = "embed_out.weight";

/// Masks and rotary tables, which old releases saved although they follow from the config.
const BUFFERS: [&str; 6] = [
    ".attention.bias",
    ".attn.bias",
    ".masked_bias",
    "rotary_emb.inv_freq",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
];

/// One of a file's tensors: a parameter, or some of its rows.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    /// For a family, as every release of transformers saves it.
    pub name: String,
    pub shape: Vec<usize>,
    /// `None` for all, in order.
    pub rows: Option<Vec<Range<usize>>>,
    pub is_transposed: bool,
}

/// The tensors that `parameter` is in a family that has these `names`.
pub(crate) fn pieces(names: &Names, parameter: &Parameter) -> Vec<Piece> {
    let kind = &parameter.path[parameter.layer().len()..];
    let is_transposed = names.is_transposed && parameter.role == Role::Matrix;
    let part = |projection @ Projection { layer, rows, .. }: &Projection| {
        let mut shape = parameter.shape.clone();
        shape[0] = projection.outputs();
        if is_transposed {
            shape.reverse();
        }
        let is_all =
            projection.outputs() == parameter.shape[0] && rows.is_sorted_by_key(|it| it.start);
        Piece {
            name: format!("{layer}{kind}"),
            shape,
            rows: (!is_all).then(|| rows.clone()),
            is_transposed,
        }
    };
    if !parameter.projections.is_empty() {
        return parameter.projections.iter().map(part).collect();
    }
    let (name, shape) = (layer_name(names, parameter.layer()) + kind, parameter.shape.clone());
    vec![Piece { name, shape, rows: None, is_transposed }]
}

/// The family's path for a `layer` of ours that it does not divide.
pub(crate) fn layer_name(names: &Names, layer: &str) -> String {
    let &Names { prefix, blocks, head, renamed, .. } = names;
    let theirs = |ours: &str| {
        renamed
            .iter()
            .find(|(name, _)| *name == ours)
            .map_or(ours, |&(_, theirs)| theirs)
            .to_owned()
    };
    match layer.strip_prefix("layers.").and_then(|rest| rest.split_once('.')) {
        Some((block, layer)) => format!("{prefix}{blocks}.{block}.{}", theirs(layer)),
        None if layer == "embed_out" => head.to_owned(),
        None => format!("{prefix}{}", theirs(layer)),
    }
}

/// One spelling for all those that a tensor may have in a file; `None` if it is an old buffer.
pub(crate) fn short_name<'a>(names: &Names, stored: &'a str) -> Option<&'a str> {
    match stored.strip_suffix(".weight") {
        Some(layer) if layer == names.head || layer == "lm_head" => Some(HEAD),
        _ if BUFFERS.iter().any(|buffer| stored.ends_with(buffer)) => None,
        _ => Some(stored.strip_prefix(names.prefix).unwrap_or(stored)),
    }
}

impl Piece {
    /// Whether it is the parameter as that lies.
    pub fn is_whole(&self) -> bool {
        self.rows.is_none() && !self.is_transposed
    }

    pub fn cut_from(&self, parameter: &Tensor) -> Tensor {
        let rows = self.rows.as_ref().map(|rows| parameter.rows(rows));
        match self.is_transposed {
            true => rows.as_ref().unwrap_or(parameter).transposed(),
            false => rows.unwrap_or_else(|| parameter.clone()),
        }
    }

    /// Writes `piece`, which has the type of `parameter`, to its rows there.
    pub fn paste(&self, piece: Tensor, parameter: &mut Tensor) {
        let piece = if self.is_transposed { piece.transposed() } else { piece };
        let Some(rows) = &self.rows else { return *parameter = piece };
        let (row_len, mut rest) = (parameter.row_len(), &piece.bytes[..]);
        for Range { start, end } in rows {
            let run = rest.split_off(..(end - start) * row_len).expect("its shape was checked");
            parameter.bytes[start * row_len..end * row_len].copy_from_slice(run);
        }
    }
}
