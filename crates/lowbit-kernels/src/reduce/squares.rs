//! Sums of squares, as for a gradient's norm.

use burn::backend::{DispatchTensor, Flex};
use burn::tensor::{Device, Tensor};

use crate::autodiff::{primitive, raw};

/// Takes the FP32 sum of every element's square for many tensors at once: on a GPU, a launch for
/// each would take longer than the sums do. Not differentiable.
///
/// One infinity or NaN in a tensor makes its sum non-finite, so this doubles as the overflow check.
#[derive(Debug, Default)]
pub struct SquareSums {
    /// Runs of tensors that are on one device.
    runs: Vec<(Device, Vec<DispatchTensor>)>,
}

impl SquareSums {
    /// Adds a tensor, of any float type and on any device.
    pub fn push<const D: usize>(&mut self, x: Tensor<D>) {
        let device = x.device().inner();
        match self.runs.last_mut() {
            Some((last, run)) if *last == device => run.push(raw(x)),
            _ => self.runs.push((device, vec![raw(x)])),
        }
    }

    /// The sums in their tensors' order, on the device of the first. `None` if there is none.
    pub fn finish(self) -> Option<Tensor<1>> {
        self.runs.into_iter().map(sum_squares).reduce(|sums, more| {
            let more = more.to_device(&sums.device());
            Tensor::cat(vec![sums, more], 0)
        })
    }
}

/// One sum for each of `tensors`, of which there is at least one.
fn sum_squares((device, tensors): (Device, Vec<DispatchTensor>)) -> Tensor<1> {
    #[cfg(feature = "cubecl")]
    if crate::cube::client_of(&device).is_some() {
        let sums = vec![([tensors.len()].into(), burn::tensor::DType::F32)];
        let work = |tensors| vec![super::cube::sum_squares(tensors)];
        let sums = crate::fusion::register("sum_squares", tensors, sums, work).remove(0);
        return Tensor::from_primitive::<crate::fusion::Fused>(sums);
    }
    let _ = device;
    let sums = super::host::sum_squares(tensors.into_iter().map(primitive::<Flex, _>).collect());
    Tensor::from_primitive::<Flex>(sums)
}
