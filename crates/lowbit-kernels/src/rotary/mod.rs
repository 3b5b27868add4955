//! Rotary position embeddings.

#[cfg(feature = "cubecl")]
pub(crate) mod cube;
mod host;

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use crate::Heads;
use crate::autodiff::{raw, release, with_backward};

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait RotaryKernels: Backend {
    /// Works in place.
    #[fusion(dtype = qkv, shape = qkv)]
    fn rotate(
        qkv: FloatTensor<Self>,
        table: FloatTensor<Self>,
        heads: Heads,
        turn: Turn,
    ) -> FloatTensor<Self>;
}

#[derive(Clone, Copy, Debug)]
struct Turn {
    /// 1, or -1 for the transpose, which takes a gradient back.
    direction: f32,
    /// After so many tokens, the table starts again.
    period: usize,
}

/// The cosines and sines of every position's angles.
///
/// They stay in FP32 whatever the model's type: in FP16, an angle near 1000 is off by up to half
/// a radian.
#[derive(Clone, Debug)]
pub struct RotaryTable {
    /// `[positions, dims]`: a row's cosines, then its sines.
    pub(crate) values: Tensor<2>,
}

impl RotaryTable {
    /// Pair j of the first `dims` dimensions turns by position · base^(−2j / dims).
    ///
    /// # Panics
    /// If `dims` is zero or odd.
    pub fn new(positions: usize, dims: usize, base: f64, device: &Device) -> Self {
        assert!(dims > 0 && dims.is_multiple_of(2), "rotary dimensions come in pairs");
        let frequencies: Vec<f32> =
            (0..dims / 2).map(|pair| base.powf(-2.0 * pair as f64 / dims as f64) as f32).collect();
        Self::from_frequencies(positions, &frequencies, 1.0, device)
    }

    /// Pair j turns by position · `frequencies[j]`, and is multiplied by `magnitude`, as in YaRN.
    ///
    /// # Panics
    /// If there are no frequencies.
    pub fn from_frequencies(
        positions: usize,
        frequencies: &[f32],
        magnitude: f32,
        device: &Device,
    ) -> Self {
        assert!(!frequencies.is_empty(), "a rotary table turns at least one pair");
        let dims = 2 * frequencies.len();
        let mut values = Vec::with_capacity(positions * dims);
        for position in 0..positions {
            // An FP32 product, as in the code that trained the published models.
            let angles = frequencies.iter().map(|frequency| f64::from(position as f32 * frequency));
            values.extend(angles.clone().map(|angle| angle.cos() as f32 * magnitude));
            values.extend(angles.map(|angle| angle.sin() as f32 * magnitude));
        }
        let data = TensorData::new(values, [positions, dims]);
        Self { values: Tensor::from_data(data, (&device.clone().inner(), DType::F32)) }
    }

    /// How many dimensions of a head it turns.
    pub fn dims(&self) -> usize {
        self.values.dims()[1]
    }

    /// The table for a sequence that begins at position `first`.
    ///
    /// # Panics
    /// If the table ends before that.
    pub fn starting_at(&self, first: usize) -> Self {
        Self { values: self.values.clone().slice(first..) }
    }

    /// The table for a sequence whose tokens have these `positions`, as packed examples' do.
    pub fn at(&self, positions: Tensor<1, Int>) -> Self {
        Self { values: self.values.clone().select(0, positions) }
    }

    /// Panics unless it serves `heads` for so many `tokens`.
    pub(crate) fn check(&self, heads: Heads, tokens: usize) {
        let [covered, dims] = self.values.dims();
        assert!(tokens <= covered, "the rotary table ends at position {covered}");
        assert!(dims <= heads.size(), "the rotary table is wider than a head");
    }
}

/// Turns the queries and keys in `qkv`, of shape `[batch, positions, width]` with rows as `heads`
/// lays them out. Dimension j pairs with j + dims / 2.
pub fn rotary(qkv: Tensor<3>, heads: Heads, table: &RotaryTable) -> Tensor<3> {
    let [_, positions, width] = qkv.dims();
    assert_eq!(width, heads.width(), "a row is not {heads:?}");
    table.check(heads, positions);
    rotate(qkv, heads, table, positions)
}

/// The same, unchecked, with a table that starts again after `period` tokens.
pub(crate) fn rotate(
    qkv: Tensor<3>,
    heads: Heads,
    table: &RotaryTable,
    period: usize,
) -> Tensor<3> {
    let ((values, input), table) = (release(qkv, table.values.clone()), raw(table.values.clone()));
    let turn =
        move |x, direction| Dispatch::rotate(x, table.clone(), heads, Turn { direction, period });
    with_backward(Tensor::from_dispatch(turn(values, 1.0)), [input], move |grad| {
        [turn(raw(grad), -1.0)]
    })
}
