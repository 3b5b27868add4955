//! Where the tokens of a pass lie in their sequences.

use burn::tensor::{Device, Int, Tensor};
use lowbit_kernels::{Boundaries, RotaryTable, rotary};

use crate::tokens::ids_tensor;

/// Samples of one length, each a sequence or packed with several.
pub(crate) struct Sequences {
    /// The tokens in a sample.
    pub length: usize,
    pub boundaries: Option<Boundaries>,
    /// Where the samples begin; above 0 only in decoding.
    first_position: usize,
    /// A row for each token of a sample or, with `boundaries`, of the whole batch.
    rotary: Option<RotaryTable>,
}

impl Sequences {
    /// Samples that are one sequence each.
    pub fn whole(first_position: usize, length: usize, table: Option<&RotaryTable>) -> Self {
        let rotary = table.map(|table| table.starting_at(first_position));
        Self { length, boundaries: None, first_position, rotary }
    }

    pub fn packed(boundaries: &Boundaries, table: Option<&RotaryTable>, device: &Device) -> Self {
        let [samples, length] = boundaries.dims();
        let positions = || ids_tensor(boundaries.positions(), [samples * length], device);
        let rotary = table.map(|table| table.at(positions()));
        Self { length, boundaries: Some(boundaries.clone()), first_position: 0, rotary }
    }

    /// The position of each of the pass's `tokens`.
    pub fn positions(&self, tokens: usize, device: &Device) -> Tensor<1, Int> {
        let in_sample = |token| (self.first_position + token % self.length) as u32;
        match &self.boundaries {
            Some(boundaries) => ids_tensor(boundaries.positions(), [tokens], device),
            None => ids_tensor((0..tokens).map(in_sample), [tokens], device),
        }
    }

    /// Turns the queries and keys of `[samples, length, heads, 3 · head size]`, if the model does.
    pub fn rotate(&self, qkv: Tensor<4>) -> Tensor<4> {
        let dims @ [samples, length, heads, width] = qkv.dims();
        match (&self.rotary, &self.boundaries) {
            (None, _) => qkv,
            (Some(table), None) => rotary(qkv, table),
            (Some(table), Some(_)) => {
                rotary(qkv.reshape([1, samples * length, heads, width]), table).reshape(dims)
            }
        }
    }
}
