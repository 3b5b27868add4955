//! GELU in both of its forms.

#[cfg(feature = "cubecl")]
mod cube;
mod host;

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::Tensor;

use crate::autodiff::{raw, with_backward};

/// 1 / √(2π), the peak of the normal density.
const DENSITY_PEAK: f32 = 0.398_942_3;
/// The tanh form is x · sigmoid(LINEAR · x + CUBIC · x³), with LINEAR = 2√(2/π).
const LINEAR: f32 = 1.595_769_2;
const CUBIC: f32 = LINEAR * 0.044_715;

/// How GELU's x · Φ(x) gets the normal distribution function Φ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gelu {
    /// From the error function.
    Erf,
    /// As (1 + tanh(√(2/π) · (x + 0.044715 x³))) / 2.
    Tanh,
}

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait GeluKernels: Backend {
    #[fusion(dtype = x, shape = x)]
    fn gelu_values(x: FloatTensor<Self>, form: Gelu) -> FloatTensor<Self>;

    #[fusion(dtype = grad, shape = grad)]
    fn gelu_gradient(
        x: FloatTensor<Self>,
        grad: FloatTensor<Self>,
        form: Gelu,
    ) -> FloatTensor<Self>;
}

/// GELU of every element. The backward pass keeps only `x`.
pub fn gelu<const D: usize>(x: Tensor<D>, form: Gelu) -> Tensor<D> {
    let saved = raw(x.clone());
    let output = Tensor::from_dispatch(Dispatch::gelu_values(saved.clone(), form));
    with_backward(output, [x.into_dispatch()], move |grad| {
        [Dispatch::gelu_gradient(saved, raw(grad), form)]
    })
}
