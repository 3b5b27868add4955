//! Layer norm and its kin, with FP32 statistics.

#[cfg(feature = "cubecl")]
mod cube;
mod host;

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::Tensor;

use crate::autodiff::{raw, with_backward};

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
    #[fusion(dtype = x, shape = x)]
    fn normalize_rows(
        x: FloatTensor<Self>,
        gain: FloatTensor<Self>,
        bias: FloatTensor<Self>,
        norm: Norm,
    ) -> FloatTensor<Self>;

    /// The gradients of `x`, the gain and the bias.
    #[fusion(meta = |x, gain, _, _| (x.clone(), gain.clone(), gain.clone()))]
    fn normalize_rows_gradient(
        x: FloatTensor<Self>,
        gain: FloatTensor<Self>,
        grad: FloatTensor<Self>,
        norm: Norm,
    ) -> (FloatTensor<Self>, FloatTensor<Self>, FloatTensor<Self>);
}

/// Standardises each row of `[rows, width]`, multiplies it by `gain` and adds `bias`.
///
/// `gain` and `bias` have one type, which may be wider than that of `x`. The backward pass keeps
/// only `x`, and works the statistics out again.
pub fn normalize(x: Tensor<2>, gain: Tensor<1>, bias: Option<Tensor<1>>, norm: Norm) -> Tensor<2> {
    let (width, dtype) = (x.dims()[1], gain.dtype());
    let bias = bias.unwrap_or_else(|| Tensor::zeros([width], (&gain.device().inner(), dtype)));
    assert!(gain.dims() == [width] && bias.dims() == [width], "gain and bias span a row");
    assert_eq!(bias.dtype(), dtype, "gain and bias have one type");
    assert!(norm.groups > 0 && width.is_multiple_of(norm.groups), "groups are of one size");
    let (saved_x, saved_gain) = (raw(x.clone()), raw(gain.clone()));
    let output =
        Dispatch::normalize_rows(saved_x.clone(), saved_gain.clone(), raw(bias.clone()), norm);
    let inputs = [x.into_dispatch(), gain.into_dispatch(), bias.into_dispatch()];
    with_backward(Tensor::from_dispatch(output), inputs, move |grad: Tensor<2>| {
        Dispatch::normalize_rows_gradient(saved_x, saved_gain, raw(grad), norm).into()
    })
}
