//! Attention in the manner of FlashAttention-2, on NVIDIA's tensor cores.
//!
//! Each warp owns 16 rows of one head, and the other side of the product streams past it through
//! shared memory. The backward pass is two kernels, one that owns queries and one that owns keys.
//! That computes the scores twice, but needs no atomics, so that every run gives the same bits.
//! Where heads share a key, its owner goes through them in turn.

mod fragment;
mod hopper;
mod kernels;
mod launch;
mod plan;
mod stage;
mod turn;

use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{DType, Shape, Tensor};

use super::boundaries::{Extents, extents};
use super::{Boundaries, Heads, Setup};
use crate::RotaryTable;
use crate::autodiff::{raw, release, with_backward};
use crate::optional::{Optional, optional};
pub use plan::Plan;
pub use turn::can_turn;

#[backend_extension(Cube, Fusion)]
trait FlashKernels: Backend {
    /// `qkv` as any rotary `table` has turned it, the output, and for each query its largest score and the
    /// logarithm of its softmax's sum. Those stay apart: added together, a large score would round the
    /// logarithm away.
    #[fusion(meta = |qkv, _, _, work| (
        TensorSpec::new(qkv.shape.clone(), qkv.dtype),
        TensorSpec::new(output_shape(&qkv.shape, work.0.heads), qkv.dtype),
        TensorSpec::new([2 * queries(&qkv.shape, work.0.heads)].into(), DType::F32),
    ))]
    fn attend(
        qkv: FloatTensor<Self>,
        #[extension_type] extents: Extents<Self>,
        #[extension_type] table: Optional<Self>,
        work: (Setup, Plan),
    ) -> (FloatTensor<Self>, FloatTensor<Self>, FloatTensor<Self>);

    /// With a rotary `table`, it is the gradient of `qkv` before that was turned.
    #[fusion(dtype = qkv, shape = qkv)]
    fn attend_gradient(
        qkv: FloatTensor<Self>,
        output: FloatTensor<Self>,
        statistics: FloatTensor<Self>,
        grad: FloatTensor<Self>,
        #[extension_type] extents: Extents<Self>,
        #[extension_type] table: Optional<Self>,
        work: (Setup, Plan),
    ) -> FloatTensor<Self>;
}

fn output_shape(qkv: &Shape, heads: Heads) -> Shape {
    [qkv[0], qkv[1], heads.queries() * heads.size()].into()
}

fn queries(qkv: &Shape, heads: Heads) -> usize {
    qkv[0] * qkv[1] * heads.queries()
}

/// A `rotary` table must be one that the kernels [can turn](can_turn) by.
pub fn attention(
    qkv: Tensor<3>,
    setup: Setup,
    boundaries: Option<Boundaries>,
    rotary: Option<&RotaryTable>,
    plan: Plan,
) -> Tensor<3> {
    let table = rotary.map(|table| table.values.clone());
    let (values, input) = match &table {
        Some(table) => release(qkv, table.clone()),
        None => (raw(qkv.clone()), qkv.into_dispatch()),
    };
    let (work, bounds) = ((setup, plan), move || extents(boundaries.as_ref()));
    let (qkv, output, sums) = Dispatch::attend(values, bounds(), optional(table.clone()), work);
    with_backward(Tensor::from_dispatch(output.clone()), [input], move |grad| {
        [Dispatch::attend_gradient(qkv, output, sums, raw(grad), bounds(), optional(table), work)]
    })
}
