//! FP32 sums of 16-bit tensors, in a fixed order and with no FP32 copy of the input.

#[cfg(feature = "cubecl")]
mod cube;
#[cfg(feature = "cubecl")]
mod fusion;
mod host;

#[cfg(feature = "cubecl")]
use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Backend, Dispatch, DispatchKindConversion, DispatchTensor, Flex, backend_extension,
};
use burn::tensor::{DType, Device, Tensor};

use crate::autodiff::raw;

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
pub(crate) trait ReduceKernels: Backend {
    #[fusion(meta = |x, dtype| TensorSpec::new([x.shape[1]].into(), *dtype))]
    fn sum_columns(x: FloatTensor<Self>, dtype: DType) -> FloatTensor<Self>;
}

/// `backend_extension` takes no list of tensors, so its dispatch and Fusion are written out.
trait SquareKernels: Backend {
    /// One sum for each of `tensors`, of which there is at least one.
    fn sum_squares(tensors: Vec<FloatTensor<Self>>) -> FloatTensor<Self>;
}

/// The FP32 sum down each column of `[rows, columns]`, rounded to `dtype`. Not differentiable.
pub fn column_sums(x: Tensor<2>, dtype: DType) -> Tensor<1> {
    Tensor::from_dispatch(Dispatch::sum_columns(raw(x), dtype))
}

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
        self.runs.into_iter().map(|(_, run)| dispatch(run)).reduce(|sums, more| {
            let more = more.to_device(&sums.device());
            Tensor::cat(vec![sums, more], 0)
        })
    }
}

fn dispatch(tensors: Vec<DispatchTensor>) -> Tensor<1> {
    fn on<B: SquareKernels>(tensors: Vec<Tensor<1>>) -> Tensor<1>
    where
        DispatchTensor: DispatchKindConversion<B>,
    {
        let primitive =
            |x: Tensor<1>| x.try_into_primitive::<B>().expect("this backend has kernels");
        Tensor::from_primitive::<B>(B::sum_squares(tensors.into_iter().map(primitive).collect()))
    }

    // The rank is only a type here: nothing below looks at it.
    let tensors: Vec<Tensor<1>> = tensors.into_iter().map(Tensor::from_dispatch).collect();
    #[cfg(feature = "cubecl")]
    if crate::cube::client_of(&tensors[0].device()).is_some() {
        return on::<burn::backend::fusion::Fusion<crate::cube::CubeBackend>>(tensors);
    }
    on::<Flex>(tensors)
}
