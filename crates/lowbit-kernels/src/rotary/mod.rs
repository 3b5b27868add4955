//! Rotary position embeddings.

#[cfg(feature = "cubecl")]
mod cube;
mod host;

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use crate::autodiff::{raw, with_backward};

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait RotaryKernels: Backend {
    /// `direction` is 1, or -1 to turn back.
    #[fusion(dtype = qkv, shape = qkv)]
    fn rotate(
        qkv: FloatTensor<Self>,
        table: FloatTensor<Self>,
        direction: f32,
    ) -> FloatTensor<Self>;
}

/// The cosines and sines of every position's angles.
///
/// They stay in FP32 whatever the model's type: in FP16, an angle near 1000 is off by up to half
/// a radian.
#[derive(Clone, Debug)]
pub struct RotaryTable {
    /// `[positions, dims]`: a row's cosines, then its sines.
    values: Tensor<2>,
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
        let mut values = Vec::with_capacity(positions * dims);
        for position in 0..positions {
            // An FP32 product, as in the code that trained the published models.
            let angles = frequencies.iter().map(|frequency| f64::from(position as f32 * frequency));
            values.extend(angles.clone().map(|angle| angle.cos() as f32));
            values.extend(angles.map(|angle| angle.sin() as f32));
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
}

/// Turns the queries and keys in `qkv`, of shape `[batch, positions, heads, 3 · head size]` with
/// each head's query, key and value side by side. Dimension j pairs with j + dims / 2.
pub fn rotary(qkv: Tensor<4>, table: &RotaryTable) -> Tensor<4> {
    let ([_, positions, _, width], [covered, dims]) = (qkv.dims(), table.values.dims());
    assert!(positions <= covered, "the rotary table ends at position {covered}");
    assert!(width.is_multiple_of(3) && dims <= width / 3, "the rotary table is wider than a head");
    let table = raw(table.values.clone());
    let output = Tensor::from_dispatch(Dispatch::rotate(raw(qkv.clone()), table.clone(), 1.0));
    with_backward(output, [qkv.into_dispatch()], |grad| [Dispatch::rotate(raw(grad), table, -1.0)])
}
