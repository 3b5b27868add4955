//! Attention in the manner of FlashAttention-2, on NVIDIA's tensor cores.
//!
//! Each warp owns 16 rows of one head, and the other side of the product streams past it through
//! shared memory. The backward pass is two kernels, one that owns queries and one that owns keys.
//! That computes the scores twice, but needs no atomics, so that every run gives the same bits.

mod fragment;
mod hopper;
mod kernels;
mod launch;
mod plan;
mod stage;

use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{DType, Shape, Tensor};

use super::boundaries::{Extents, extents};
use super::{Boundaries, Setup};
use crate::autodiff::{raw, with_backward};
use crate::{Dropout, Reach};
pub use plan::Plan;

#[backend_extension(Cube, Fusion)]
trait FlashKernels: Backend {
    /// The output, and for each query its largest score and the logarithm of its softmax's sum.
    /// They stay apart: added together, a large score would round the logarithm away.
    #[fusion(meta = |qkv, _, _, _, _| (
        TensorSpec::new(output_shape(&qkv.shape), qkv.dtype),
        TensorSpec::new([2 * queries(&qkv.shape)].into(), DType::F32),
    ))]
    fn attend(
        qkv: FloatTensor<Self>,
        #[extension_type] extents: Extents<Self>,
        reach: Reach,
        dropout: Dropout,
        plan: Plan,
    ) -> (FloatTensor<Self>, FloatTensor<Self>);

    #[allow(clippy::too_many_arguments)]
    #[fusion(dtype = qkv, shape = qkv)]
    fn attend_gradient(
        qkv: FloatTensor<Self>,
        output: FloatTensor<Self>,
        statistics: FloatTensor<Self>,
        grad: FloatTensor<Self>,
        #[extension_type] extents: Extents<Self>,
        reach: Reach,
        dropout: Dropout,
        plan: Plan,
    ) -> FloatTensor<Self>;
}

fn output_shape(qkv: &Shape) -> Shape {
    [qkv[0], qkv[1], qkv[2], qkv[3] / 3].into()
}

fn queries(qkv: &Shape) -> usize {
    qkv[0] * qkv[1] * qkv[2]
}

pub fn attention(
    qkv: Tensor<4>,
    setup: Setup,
    boundaries: Option<Boundaries>,
    plan: Plan,
) -> Tensor<4> {
    let Setup { reach, dropout, .. } = setup;
    let (saved, bounds) = (raw(qkv.clone()), move || extents(boundaries.as_ref()));
    let (output, statistics) = Dispatch::attend(saved.clone(), bounds(), reach, dropout, plan);
    with_backward(Tensor::from_dispatch(output.clone()), [qkv.into_dispatch()], move |grad| {
        let (grad, bounds) = (raw(grad), bounds());
        [Dispatch::attend_gradient(saved, output, statistics, grad, bounds, reach, dropout, plan)]
    })
}
