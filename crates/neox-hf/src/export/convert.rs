//! Rewrites a model's parameters as the tensors of the family that computes the same function.

use neox_config::{Fill, Model, Parameter, Role};

use super::equivalent;
use crate::families::Family;
use crate::layout::{self, HEAD, Piece, TABLE};
use crate::{Dtype, Result, Tensor};

/// A model as another program will have it.
pub(crate) struct Exported<'a> {
    pub family: &'static Family,
    /// Its shape in that family.
    pub model: Model,
    /// The family's tensors in order, each with the parameter of `model` that it is cut from.
    pub tensors: Vec<(Piece, Parameter)>,
    own: &'a Model,
    vocab: usize,
    /// Gives a parameter the values that the program expects.
    pub adjust: fn(&Model, &Parameter, Tensor) -> Tensor,
    /// The parameter that was last cut, since the next tensor often comes from it too.
    fused: Option<(String, Tensor)>,
}

impl<'a> Exported<'a> {
    /// For transformers.
    pub fn new(own: &'a Model, vocab: usize) -> Result<Self> {
        let (family, model) = equivalent::find(own)?;
        Ok(Self::cut(own, vocab, (family, model), |_, it| layout::pieces(&family.names, it)))
    }

    /// With the `pieces` that each parameter of the [equivalent](equivalent::find) model is.
    pub fn cut(
        own: &'a Model,
        vocab: usize,
        (family, model): (&'static Family, Model),
        pieces: impl Fn(&Model, &Parameter) -> Vec<Piece>,
    ) -> Self {
        let cut = |whole| pieces(&model, &whole).into_iter().map(move |it| (it, whole.clone()));
        let tensors = model.parameters(vocab).flat_map(cut).collect();
        Self { family, model, tensors, own, vocab, adjust: |_, _, it| it, fused: None }
    }

    /// Tensor number `index`, in any float type. `fetch` gives a parameter of the model as it was.
    pub fn tensor<E>(
        &mut self,
        index: usize,
        fetch: &mut impl FnMut(&Parameter) -> Result<Tensor, E>,
    ) -> Result<Tensor, E> {
        let (piece, wanted) = &self.tensors[index];
        let parameter = match self.fused.take().filter(|(path, _)| *path == wanted.path) {
            Some((_, parameter)) => parameter,
            None => {
                (self.adjust)(&self.model, wanted, parameter(self.own, self.vocab, wanted, fetch)?)
            }
        };
        if piece.is_whole() {
            return Ok(parameter);
        }
        Ok(piece.cut_from(&self.fused.insert((wanted.path.clone(), parameter)).1))
    }
}

/// Makes `wanted`, a parameter of the equivalent model, from those of `model`.
fn parameter<E>(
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
        (Some(table), _) if wanted.role == Role::Embedding && table.is_stable => {
            let norm = &listed[listed.element_offset(table).expect("it is listed") + 1..];
            let (gain, bias) = (fetch(&norm[0])?.values(), fetch(&norm[1])?.values());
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
