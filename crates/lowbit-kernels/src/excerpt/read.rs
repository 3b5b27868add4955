use burn::backend::{DispatchTensor, Flex};
use burn::tensor::Device;

use super::{Picks, host};
use crate::autodiff::primitive;

/// An excerpt that is still on its device.
#[derive(Debug)]
pub struct Excerpt {
    /// Of a float type or U8, all of which FP32 holds exactly.
    pub tensor: DispatchTensor,
    pub device: Device,
    pub picks: Picks,
}

/// The values of each excerpt. Neighbours on one device share a read.
pub fn read(excerpts: &[Excerpt]) -> Result<Vec<Vec<f32>>, String> {
    let mut values = Vec::new();
    for run in excerpts.chunk_by(|a, b| a.device == b.device) {
        let (tensors, picks): (Vec<_>, Vec<_>) =
            run.iter().map(|excerpt| (excerpt.tensor.clone(), excerpt.picks)).unzip();
        #[cfg(feature = "cubecl")]
        if crate::cube::client_of(&run[0].device).is_some() {
            values.extend(super::cube::read(tensors, picks, &run[0].device)?);
            continue;
        }
        values.extend(tensors.into_iter().map(primitive::<Flex, _>).zip(picks).map(host::pick));
    }
    Ok(values)
}
