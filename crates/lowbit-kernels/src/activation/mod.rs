//! An MLP's nonlinearities, on their own or as gates.

#[cfg(feature = "cubecl")]
mod cube;
mod host;

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, Dispatch, backend_extension};
use burn::tensor::{Shape, Tensor};

pub use lowbit_spec::Activation;

use crate::autodiff::{raw, with_backward};

/// 1 / √(2π), the peak of the normal density.
const DENSITY_PEAK: f32 = 0.398_942_3;
/// GELU's tanh form is x · sigmoid(LINEAR · x + CUBIC · x³), with LINEAR = 2√(2/π).
const LINEAR: f32 = 1.595_769_2;
const CUBIC: f32 = LINEAR * 0.044_715;

#[backend_extension(Flex, Cube: cfg(feature = "cubecl"), Fusion: cfg(feature = "cubecl"))]
trait ActivationKernels: Backend {
    #[fusion(dtype = x, shape = x)]
    fn activate(x: FloatTensor<Self>, function: Activation) -> FloatTensor<Self>;

    #[fusion(dtype = grad, shape = grad)]
    fn activate_gradient(
        x: FloatTensor<Self>,
        grad: FloatTensor<Self>,
        function: Activation,
    ) -> FloatTensor<Self>;

    #[fusion(dtype = x, shape = halved(x))]
    fn gate(x: FloatTensor<Self>, function: Activation) -> FloatTensor<Self>;

    #[fusion(dtype = x, shape = x)]
    fn gate_gradient(
        x: FloatTensor<Self>,
        grad: FloatTensor<Self>,
        function: Activation,
    ) -> FloatTensor<Self>;
}

fn halved(shape: &Shape) -> Shape {
    [shape[0], shape[1] / 2].into()
}

/// `function` of every element. The backward pass keeps only `x`.
pub fn activate<const D: usize>(x: Tensor<D>, function: Activation) -> Tensor<D> {
    let saved = raw(x.clone());
    let output = Tensor::from_dispatch(Dispatch::activate(saved.clone(), function));
    with_backward(output, [x.into_dispatch()], move |grad| {
        [Dispatch::activate_gradient(saved, raw(grad), function)]
    })
}

/// value · `function`(gate), where each row of `[rows, 2 · width]` is values and then gates. The
/// backward pass keeps only `x`.
pub fn gate(x: Tensor<2>, function: Activation) -> Tensor<2> {
    assert!(x.dims()[1].is_multiple_of(2), "every value has a gate");
    let saved = raw(x.clone());
    let output = Tensor::from_dispatch(Dispatch::gate(saved.clone(), function));
    with_backward(output, [x.into_dispatch()], move |grad| {
        [Dispatch::gate_gradient(saved, raw(grad), function)]
    })
}
