//! Divides a gradient by the root of a second moment that is kept by row and by column, after Shazeer
//! and Stern's Adafactor: an element's is its row's times its column's, over that of all.

#[cfg(feature = "cubecl")]
mod cube;
mod host;
mod mean;

#[cfg(feature = "cubecl")]
use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, DispatchTensor, backend_extension};
use burn::tensor::{DType, Tensor};

use super::{Gate, Step};
use crate::autodiff::raw;
use crate::column_sums;
use crate::optional::{Optional, optional};
use mean::Averaging;

/// Rows whose squares are summed down each column in one go.
const BAND: usize = 64;

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait FactoredKernels: Backend {
    /// The sums of squares along each row, and down each column of each band.
    #[fusion(meta = |x| (
        TensorSpec::new([x.shape[0]].into(), DType::F32),
        TensorSpec::new([x.shape[0].div_ceil(BAND), x.shape[1]].into(), DType::F32),
    ))]
    fn square_marginals(x: FloatTensor<Self>) -> (FloatTensor<Self>, FloatTensor<Self>);

    /// The new marginals, and the [`gains`], from the sums of squares.
    #[fusion(meta = |old, _, _, _, _, _| (
        TensorSpec::new(old.shape.clone(), DType::F32),
        TensorSpec::new(old.shape.clone(), DType::F32),
    ))]
    fn advance_marginals(
        old: FloatTensor<Self>,
        rows: FloatTensor<Self>,
        columns: FloatTensor<Self>,
        total: FloatTensor<Self>,
        #[extension_type] gate: Optional<Self>,
        k: Averaging,
    ) -> (FloatTensor<Self>, FloatTensor<Self>);

    /// In place.
    #[fusion(dtype = x, shape = x)]
    fn apply_gains(x: FloatTensor<Self>, gains: FloatTensor<Self>, bound: f32)
    -> FloatTensor<Self>;
}

/// The marginals after `step`, and what it multiplies each row and then each column of `grad` by.
pub(super) fn gains(
    gate: &Gate,
    grad: &Tensor<2>,
    marginals: DispatchTensor,
    step: &Step,
) -> (DispatchTensor, DispatchTensor) {
    let (rows, bands) = Dispatch::square_marginals(raw(grad.clone()));
    let columns = column_sums(Tensor::from_dispatch(bands), DType::F32);
    let total = column_sums(columns.clone().reshape([-1, 1]), DType::F32);
    let (gate, k) = (
        optional(gate.factor().cloned()),
        Averaging::new(step.adamw(), step.gradient_factor, step.count),
    );
    Dispatch::advance_marginals(marginals, rows, raw(columns), raw(total), gate, k)
}

/// The most that a gradient may be over the root of its second moment. An element that stands out in
/// both its row and its column would be given far more.
pub(super) fn bound(step: &Step) -> f32 {
    let beta = step.adamw().beta_2;
    let in_adam = ((1.0 - beta.powf(step.count as f64)) / (1.0 - beta)).sqrt();
    // A rare token's row has Adam's most as its root mean square, and a cut there would slow its learning.
    // The cap is for FP16, which holds the result.
    (3.0 * in_adam).min(32_768.0) as f32
}

/// `grad` over the root of its second moment, in its own type, and the new marginals.
pub(super) fn normalize(
    gate: &Gate,
    grad: Tensor<2>,
    marginals: DispatchTensor,
    step: &Step,
) -> (Tensor<2>, DispatchTensor) {
    let (marginals, gains) = gains(gate, &grad, marginals, step);
    (Tensor::from_dispatch(Dispatch::apply_gains(raw(grad), gains, bound(step))), marginals)
}
