//! Layer norm and its kin, with FP32 statistics.

#[cfg(feature = "cubecl")]
mod cube;
mod host;

#[cfg(feature = "cubecl")]
use burn::backend::fusion::custom::TensorSpec;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::Tensor;

use crate::autodiff::{raw, with_backward};
use crate::fork::{Skipped, fork};
use crate::optional::{Optional, optional};

/// The size that a norm brings its values to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Standard {
    /// Layer norm: (x − mean) / √(variance + epsilon).
    Variance,
    /// RMSNorm: x / √(mean(x²) + epsilon).
    MeanSquare,
    /// ScaleNorm: x / max(‖x‖, epsilon).
    Length,
}

/// How [`normalize`] standardises a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// The formula.
    pub standard: Standard,
    /// Keeps it from dividing by zero.
    pub epsilon: f32,
    /// A row is this many equal parts, each with statistics of its own.
    pub groups: usize,
}

impl Norm {
    /// Layer norm over whole rows.
    pub fn layer(epsilon: f32) -> Self {
        Self { standard: Standard::Variance, epsilon, groups: 1 }
    }
}

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait NormKernels: Backend {
    /// The output, and two FP32 statistics for each group: what is taken from its values, and what they
    /// are then multiplied by.
    #[fusion(meta = |x, _, _, norm| (
        x.clone(),
        TensorSpec::new([2 * x.shape[0] * norm.groups].into(), burn::tensor::DType::F32),
    ))]
    fn normalize_rows(
        x: FloatTensor<Self>,
        gain: FloatTensor<Self>,
        #[extension_type] bias: Optional<Self>,
        norm: Norm,
    ) -> (FloatTensor<Self>, FloatTensor<Self>);

    /// The gradients of `x`, with any `skipped` one added, of the gain and of the bias.
    #[fusion(meta = |x, gain, _, _, _, _| (x.clone(), gain.clone(), gain.clone()))]
    fn normalize_rows_gradient(
        x: FloatTensor<Self>,
        gain: FloatTensor<Self>,
        statistics: FloatTensor<Self>,
        grad: FloatTensor<Self>,
        #[extension_type] skipped: Optional<Self>,
        norm: Norm,
    ) -> (FloatTensor<Self>, FloatTensor<Self>, FloatTensor<Self>);
}

/// Standardises each row of `[rows, width]`, multiplies it by `gain` and adds `bias`.
///
/// `gain` and `bias` have one type, which may be wider than that of `x`. The backward pass keeps
/// only `x` and its statistics.
pub fn normalize(x: Tensor<2>, gain: Tensor<1>, bias: Option<Tensor<1>>, norm: Norm) -> Tensor<2> {
    layer(x, gain, bias, norm, Skipped::default())
}

/// The same, and `x` for the residual connection, whose gradient is then added by the norm's own kernel.
/// The first result must have a part in any loss that the second has.
pub fn normalize_fork(
    x: Tensor<2>,
    gain: Tensor<1>,
    bias: Option<Tensor<1>>,
    norm: Norm,
) -> (Tensor<2>, Tensor<2>) {
    fork(x, |x, skipped| layer(x, gain, bias, norm, skipped))
}

fn layer(
    x: Tensor<2>,
    gain: Tensor<1>,
    bias: Option<Tensor<1>>,
    norm: Norm,
    skipped: Skipped,
) -> Tensor<2> {
    let width = x.dims()[1];
    assert!(bias.iter().chain([&gain]).all(|it| it.dims() == [width]), "gain and bias span a row");
    assert!(bias.iter().all(|bias| bias.dtype() == gain.dtype()), "gain and bias have one type");
    assert!(norm.groups > 0 && width.is_multiple_of(norm.groups), "groups are of one size");
    let (values, gains) = (raw(x.clone()), raw(gain.clone()));
    let (output, statistics) =
        Dispatch::normalize_rows(values.clone(), gains.clone(), optional(bias.clone()), norm);
    let bias = bias.map_or_else(|| gains.clone(), Tensor::into_dispatch);
    let inputs = [x.into_dispatch(), gain.into_dispatch(), bias];
    with_backward(Tensor::from_dispatch(output), inputs, move |grad: Tensor<2>| {
        let skipped = optional(skipped.take());
        Dispatch::normalize_rows_gradient(values, gains, statistics, raw(grad), skipped, norm)
            .into()
    })
}
