//! A micro batch on its device.

use burn::tensor::{DType, Device, Int, Tensor, TensorData};

/// Sequences of one length, with the token that follows each position.
#[derive(Clone, Debug)]
pub struct TokenBatch {
    /// `[samples, positions]`.
    pub inputs: Tensor<2, Int>,
    /// `[samples, positions]`: the inputs, one step on.
    pub targets: Tensor<2, Int>,
}

impl TokenBatch {
    /// Makes a batch of samples that lie back to back in `tokens`, `seq_length + 1` ids each.
    ///
    /// # Panics
    /// If `tokens` is empty or ends in the middle of a sample.
    pub fn new(tokens: &[u32], seq_length: usize, device: &Device) -> Self {
        let samples = tokens.chunks_exact(seq_length + 1);
        assert!(samples.len() > 0 && samples.remainder().is_empty(), "a batch is whole samples");
        let window = |skip: usize| {
            let ids = samples.clone().flat_map(|sample| &sample[skip..][..seq_length]);
            ids_tensor(ids.copied(), [samples.len(), seq_length], device)
        };
        Self { inputs: window(0), targets: window(1) }
    }
}

pub(crate) fn ids_tensor<const D: usize>(
    ids: impl Iterator<Item = u32>,
    shape: [usize; D],
    device: &Device,
) -> Tensor<D, Int> {
    let data = TensorData::new(ids.map(u32::cast_signed).collect(), shape);
    Tensor::from_data(data, (&device.clone().inner(), DType::I32))
}
