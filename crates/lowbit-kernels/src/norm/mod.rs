//! Layer normalisation with FP32 statistics.

#[cfg(feature = "cubecl")]
mod cube;
mod host;

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::Tensor;

use crate::autodiff::{raw, with_backward};

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait NormKernels: Backend {
    #[fusion(dtype = x, shape = x)]
    fn normalize_rows(
        x: FloatTensor<Self>,
        gain: FloatTensor<Self>,
        bias: FloatTensor<Self>,
        epsilon: f32,
    ) -> FloatTensor<Self>;

    /// The gradients of `x`, the gain and the bias.
    #[fusion(meta = |x, gain, _, _| (x.clone(), gain.clone(), gain.clone()))]
    fn normalize_rows_gradient(
        x: FloatTensor<Self>,
        gain: FloatTensor<Self>,
        grad: FloatTensor<Self>,
        epsilon: f32,
    ) -> (FloatTensor<Self>, FloatTensor<Self>, FloatTensor<Self>);
}

/// gain · (x − mean) / √(variance + epsilon) + bias, over each row of `[rows, width]`.
///
/// `gain` and `bias` have one type, which may be wider than that of `x`. The backward pass keeps
/// only `x`, and works the statistics out again.
pub fn layer_norm(x: Tensor<2>, gain: Tensor<1>, bias: Tensor<1>, epsilon: f32) -> Tensor<2> {
    let (width, dtype) = ([x.dims()[1]], gain.dtype());
    assert!(gain.dims() == width && bias.dims() == width, "gain and bias span a row");
    assert_eq!(bias.dtype(), dtype, "gain and bias have one type");
    let (saved_x, saved_gain) = (raw(x.clone()), raw(gain.clone()));
    let output =
        Dispatch::normalize_rows(saved_x.clone(), saved_gain.clone(), raw(bias.clone()), epsilon);
    let inputs = [x.into_dispatch(), gain.into_dispatch(), bias.into_dispatch()];
    with_backward(Tensor::from_dispatch(output), inputs, move |grad: Tensor<2>| {
        Dispatch::normalize_rows_gradient(saved_x, saved_gain, raw(grad), epsilon).into()
    })
}
