//! Where the examples that share a sample begin and end.

use std::sync::Arc;

#[cfg(feature = "cubecl")]
use burn::backend::{Backend, Dispatch, ExtensionType, tensor::IntTensor};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

#[cfg(feature = "cubecl")]
use crate::autodiff::raw;

/// Divides each sample of a batch into examples, of which none attends to another.
#[derive(Clone, Debug)]
pub struct Boundaries {
    /// For each token, the first and the last place of its example in its sample.
    extents: Arc<[[i32; 2]]>,
    /// The same on the device, flat.
    #[cfg_attr(not(feature = "cubecl"), expect(dead_code))]
    tensor: Tensor<1, Int>,
    length: usize,
}

impl Boundaries {
    /// `positions` has each token's position in its example, for samples of `length` tokens that
    /// lie back to back.
    ///
    /// # Panics
    /// If they are not whole samples, or an example's positions do not count up from 0.
    pub fn new(positions: &[u32], length: usize, device: &Device) -> Self {
        assert!(length > 0 && positions.len().is_multiple_of(length), "a batch is whole samples");
        let mut extents = Vec::with_capacity(positions.len());
        for sample in positions.chunks(length) {
            let mut first = 0;
            for example in sample.chunk_by(|&earlier, &later| later == earlier + 1) {
                assert_eq!(example[0], 0, "an example begins at position 0");
                let next = first + example.len() as i32;
                extents.extend(example.iter().map(|_| [first, next - 1]));
                first = next;
            }
        }
        let data = TensorData::new(extents.concat(), [2 * extents.len()]);
        let tensor = Tensor::from_data(data, (&device.clone().inner(), DType::I32));
        Self { extents: extents.into(), tensor, length }
    }

    /// `[samples, tokens in each]`.
    pub fn dims(&self) -> [usize; 2] {
        [self.extents.len() / self.length, self.length]
    }

    /// Each token's position in its example.
    pub fn positions(&self) -> impl Iterator<Item = u32> {
        let places = (0..self.length as i32).cycle();
        self.extents.iter().zip(places).map(|([first, _], place)| (place - first) as u32)
    }

    /// For each token of one sample, the first and the last place of its example.
    pub(crate) fn of_sample(&self, sample: usize) -> &[[i32; 2]] {
        &self.extents[sample * self.length..][..self.length]
    }
}

/// [`Boundaries`], or their absence, as a kernel takes them.
#[cfg(feature = "cubecl")]
#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "cubecl"))]
pub(crate) enum Extents<B: Backend> {
    WholeSamples,
    Examples(IntTensor<B>),
}

#[cfg(feature = "cubecl")]
pub(crate) fn extents(boundaries: Option<&Boundaries>) -> Extents<Dispatch> {
    boundaries.map_or(Extents::WholeSamples, |it| Extents::Examples(raw(it.tensor.clone())))
}
