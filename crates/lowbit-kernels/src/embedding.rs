//! Table look-up whose gradient is summed in FP32.

use burn::tensor::{DType, IndexingUpdateOp, Int, Tensor};

use crate::autodiff::{raw, with_backward};
use crate::convert;

/// The rows of `table` that `ids` names.
///
/// Burn's own embedding adds up a token's gradients in the table's type. In FP16 a frequent
/// token's sum soon grows too coarse to take another term.
pub fn embedding(table: Tensor<2>, ids: Tensor<1, Int>) -> Tensor<2> {
    let (shape, dtype, ids) = (table.shape(), table.dtype(), ids.inner());
    let output = table.clone().inner().select(0, ids.clone());
    with_backward(output, [table.into_dispatch()], move |grad| {
        let sums = Tensor::<2>::zeros(shape, (&grad.device(), DType::F32));
        let sums = sums.select_assign(0, ids, convert(grad, DType::F32), IndexingUpdateOp::Add);
        [raw(convert(sums, dtype))]
    })
}
