//! Table look-up whose gradient is summed in FP32.

#[cfg(feature = "cubecl")]
mod cube;
mod host;

use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{Int, IntDType, Shape, Tensor};

use crate::Operand;
use crate::autodiff::{raw, with_backward};

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait EmbeddingKernels: Backend {
    /// A table in which each row is the sum of the rows of `grad` that have its id.
    #[fusion(dtype = grad, shape = table.clone())]
    fn sum_by_id(grad: FloatTensor<Self>, ids: IntTensor<Self>, table: Shape) -> FloatTensor<Self>;
}

/// The rows of `table` that `ids` names.
///
/// Burn's own embedding adds up a token's gradients in the table's type. In FP16 a frequent
/// token's sum soon grows too coarse to take another term.
pub fn embedding(table: impl Into<Operand>, ids: Tensor<1, Int>) -> Tensor<2> {
    let (table, ids) = (table.into(), ids.inner().cast(IntDType::I32));
    let (shape, input) = (table.dims().into(), table.input());
    with_backward(table.inner().select(ids.clone()), [input], |grad| {
        [Dispatch::sum_by_id(raw(grad), raw(ids), shape)]
    })
}

/// For each id below `count`, the sum of the `values` that have it, in their order.
pub(crate) fn sums_by_id(values: Tensor<1>, ids: Tensor<1, Int>, count: usize) -> Tensor<1> {
    let sums = Dispatch::sum_by_id(raw(values.reshape([-1, 1])), raw(ids), [count, 1].into());
    Tensor::<2>::from_dispatch(sums).reshape([count])
}
