use std::f32::consts::FRAC_1_SQRT_2;

use super::{CUBIC, DENSITY_PEAK, Gelu, GeluKernels, LINEAR};
use crate::cube::*;

/// Φ(x) and its derivative.
#[cube]
fn normal_gate(x: f32) -> (f32, f32) {
    let erf: f32 = Erf::erf(x * FRAC_1_SQRT_2);
    (0.5f32 + 0.5f32 * erf, f32::exp(x * x * -0.5f32) * DENSITY_PEAK)
}

/// The tanh form's stand-in for Φ(x), and its derivative.
#[cube]
fn sigmoid_gate(x: f32) -> (f32, f32) {
    let decay = f32::exp(-f32::abs(x) * (x * x * CUBIC + LINEAR));
    let upper = 1.0f32 / (decay + 1.0f32);
    let lower = decay * upper;
    (select(x < 0.0f32, lower, upper), upper * lower * (x * x * CUBIC * 3.0f32 + LINEAR))
}

#[cube]
fn gate(x: f32, #[comptime] form: Gelu) -> (f32, f32) {
    match form {
        Gelu::Erf => normal_gate(x),
        Gelu::Tanh => sigmoid_gate(x),
    }
}

#[cube(launch, address_type = "dynamic")]
fn gelu_kernel<X: Float, N: Size>(
    input: LinearView<'_, Vector<X, N>>,
    mut output: LinearViewMut<'_, Vector<X, N>>,
    #[comptime] form: Gelu,
    #[define(X)] _type: ElemType,
) {
    if output.is_in_bounds(ABSOLUTE_POS) {
        let mut values = widen(input.read(ABSOLUTE_POS));
        #[unroll]
        for element in 0..N::value() {
            let x = values.extract(element);
            let (value, _) = gate(x, form);
            values.insert(element, x * value);
        }
        output.write(ABSOLUTE_POS, Vector::cast_from(values));
    }
}

#[cube(launch, address_type = "dynamic")]
fn gelu_gradient_kernel<X: Float, N: Size>(
    input: LinearView<'_, Vector<X, N>>,
    mut grad: LinearViewMut<'_, Vector<X, N>>,
    #[comptime] form: Gelu,
    #[define(X)] _type: ElemType,
) {
    if grad.is_in_bounds(ABSOLUTE_POS) {
        let incoming = widen(grad.read(ABSOLUTE_POS));
        let mut values = widen(input.read(ABSOLUTE_POS));
        #[unroll]
        for element in 0..N::value() {
            let x = values.extract(element);
            let (value, slope) = gate(x, form);
            values.insert(element, value + x * slope);
        }
        grad.write(ABSOLUTE_POS, Vector::cast_from(incoming * values));
    }
}

impl GeluKernels for CubeBackend {
    fn gelu_values(x: CubeTensor, form: Gelu) -> CubeTensor {
        let (output, width) = (empty_like(&x, x.dtype), vector_width(&[&x]));
        let grid = Grid::units(len(&x) / width, &[&x, &output]);
        gelu_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            width,
            view(&x),
            view(&output),
            form,
            element(&x),
        );
        output
    }

    fn gelu_gradient(x: CubeTensor, grad: CubeTensor, form: Gelu) -> CubeTensor {
        let grad = exclusive(grad);
        let width = vector_width(&[&x, &grad]);
        let grid = Grid::units(len(&x) / width, &[&x, &grad]);
        gelu_gradient_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            width,
            view(&x),
            view(&grad),
            form,
            element(&x),
        );
        grad
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let x = || gpu.floats([8192, 3072]);
    for form in [Gelu::Erf, Gelu::Tanh] {
        CubeBackend::gelu_values(x(), form);
        CubeBackend::gelu_gradient(x(), x(), form);
    }
});
