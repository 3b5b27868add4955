//! Each function here returns a value and its derivative.

use super::{Activation, ActivationKernels, CUBIC, DENSITY_PEAK, LINEAR, halved};
use crate::cube::*;
use crate::special::{exp, reciprocal};

/// Φ. Abramowitz and Stegun 26.2.17, within 7.5e-8.
#[cube]
fn normal(x: f32) -> (f32, f32) {
    let density = exp(x * x * -0.5f32) * DENSITY_PEAK;
    let t = reciprocal(f32::abs(x) * 0.231_641_9f32 + 1.0f32);
    let high = t * (t * 1.330_274_5f32 - 1.821_256f32) + 1.781_477_9f32;
    let tail = density * t * (t * (t * high - 0.356_563_78f32) + 0.319_381_54f32);
    (select(x < 0.0f32, tail, 1.0f32 - tail), density)
}

#[cube]
fn sigmoid(x: f32) -> (f32, f32) {
    let decay = exp(-f32::abs(x));
    let upper = reciprocal(decay + 1.0f32);
    let lower = decay * upper;
    (select(x < 0.0f32, lower, upper), upper * lower)
}

/// The tanh form's stand-in for Φ.
#[cube]
fn cubic_sigmoid(x: f32) -> (f32, f32) {
    let (value, slope) = sigmoid(x * (x * x * CUBIC + LINEAR));
    (value, slope * (x * x * CUBIC * 3.0f32 + LINEAR))
}

/// tanh(ln(1 + eˣ)), as a ratio of polynomials in e^−|x|, which cannot overflow.
#[cube]
fn tanh_softplus(x: f32) -> (f32, f32) {
    let e = exp(-f32::abs(x));
    let part = select(x < 0.0f32, e * (e + 2.0f32), e * 2.0f32 + 1.0f32);
    let rest = select(x < 0.0f32, 2.0f32, e * e * 2.0f32);
    let (value, (inner_slope, _)) = (part / (part + rest), sigmoid(x));
    (value, rest / (part + rest) * (value + 1.0f32) * inner_slope)
}

#[cube]
fn times(x: f32, factor: (f32, f32)) -> (f32, f32) {
    (x * factor.0, factor.0 + x * factor.1)
}

#[cube]
fn softsign(x: f32) -> (f32, f32) {
    let share = 1.0f32 / (f32::abs(x) + 1.0f32);
    (x * share, share * share)
}

#[cube]
fn curve(x: f32, #[comptime] function: Activation) -> (f32, f32) {
    match function {
        Activation::Gelu => times(x, normal(x)),
        Activation::GeluTanh => times(x, cubic_sigmoid(x)),
        Activation::Relu => (select(x <= 0.0f32, 0.0f32, x), select(x <= 0.0f32, 0.0f32, 1.0f32)),
        Activation::Softsign => softsign(x),
        Activation::Silu => times(x, sigmoid(x)),
        Activation::Mish => times(x, tanh_softplus(x)),
        Activation::Sigmoid => sigmoid(x),
        Activation::Identity => (x, 1.0f32.runtime()),
    }
}

#[cube]
fn curves<N: Size>(x: Floats<N>, #[comptime] function: Activation) -> (Floats<N>, Floats<N>) {
    let mut values = x;
    let mut slopes = x;
    #[unroll]
    for element in 0..N::value() {
        let (value, slope) = curve(x.extract(element), function);
        values.insert(element, value);
        slopes.insert(element, slope);
    }
    (values, slopes)
}

#[cube(launch, address_type = "dynamic")]
fn activate_kernel<X: Float, N: Size>(
    input: LinearView<'_, Vector<X, N>>,
    mut output: LinearViewMut<'_, Vector<X, N>>,
    #[comptime] function: Activation,
    #[define(X)] _type: ElemType,
) {
    if output.is_in_bounds(ABSOLUTE_POS) {
        let (values, _) = curves(widen(input.read(ABSOLUTE_POS)), function);
        output.write(ABSOLUTE_POS, Vector::cast_from(values));
    }
}

#[cube(launch, address_type = "dynamic")]
fn activate_gradient_kernel<X: Float, N: Size>(
    input: LinearView<'_, Vector<X, N>>,
    mut grad: LinearViewMut<'_, Vector<X, N>>,
    #[comptime] function: Activation,
    #[define(X)] _type: ElemType,
) {
    if grad.is_in_bounds(ABSOLUTE_POS) {
        let incoming = widen(grad.read(ABSOLUTE_POS));
        let (_, slopes) = curves(widen(input.read(ABSOLUTE_POS)), function);
        grad.write(ABSOLUTE_POS, Vector::cast_from(incoming * slopes));
    }
}

/// One unit per vector of the output, whose rows have `vectors` of them.
#[cube(launch, address_type = "dynamic")]
fn gate_kernel<X: Float, N: Size>(
    input: LinearView<'_, Vector<X, N>>,
    mut output: LinearViewMut<'_, Vector<X, N>>,
    vectors: usize,
    #[comptime] function: Activation,
    #[define(X)] _type: ElemType,
) {
    if output.is_in_bounds(ABSOLUTE_POS) {
        let at = ABSOLUTE_POS + ABSOLUTE_POS / vectors * vectors;
        let (gates, _) = curves(widen(input.read(at + vectors)), function);
        output.write(ABSOLUTE_POS, Vector::cast_from(widen(input.read(at)) * gates));
    }
}

#[cube(launch, address_type = "dynamic")]
fn gate_gradient_kernel<X: Float, N: Size>(
    input: LinearView<'_, Vector<X, N>>,
    grad: LinearView<'_, Vector<X, N>>,
    mut output: LinearViewMut<'_, Vector<X, N>>,
    vectors: usize,
    #[comptime] function: Activation,
    #[define(X)] _type: ElemType,
) {
    if grad.is_in_bounds(ABSOLUTE_POS) {
        let at = ABSOLUTE_POS + ABSOLUTE_POS / vectors * vectors;
        let (values, incoming) = (widen(input.read(at)), widen(grad.read(ABSOLUTE_POS)));
        let (gates, slopes) = curves(widen(input.read(at + vectors)), function);
        output.write(at, Vector::cast_from(incoming * gates));
        output.write(at + vectors, Vector::cast_from(incoming * values * slopes));
    }
}

impl ActivationKernels for CubeBackend {
    fn activate(x: CubeTensor, function: Activation) -> CubeTensor {
        let (output, width) = (empty_like(&x, x.dtype), vector_width(&[&x]));
        let grid = Grid::units(len(&x) / width, &[&x, &output]);
        launch!(activate_kernel[grid](width, view(&x), view(&output), function, element(&x)));
        output
    }

    fn activate_gradient(x: CubeTensor, grad: CubeTensor, function: Activation) -> CubeTensor {
        let grad = exclusive(grad);
        let width = vector_width(&[&x, &grad]);
        let grid = Grid::units(len(&x) / width, &[&x, &grad]);
        launch!(activate_gradient_kernel[grid](
            width,
            view(&x),
            view(&grad),
            function,
            element(&x),
        ));
        grad
    }

    fn gate(x: CubeTensor, function: Activation) -> CubeTensor {
        let output = empty(&x, halved(x.meta.shape()), x.dtype);
        let width = vector_width(&[&x, &output]);
        let grid = Grid::units(len(&output) / width, &[&x]);
        launch!(gate_kernel[grid](
            width,
            view(&x),
            view(&output),
            row_length(&output) / width,
            function,
            element(&x),
        ));
        output
    }

    fn gate_gradient(x: CubeTensor, grad: CubeTensor, function: Activation) -> CubeTensor {
        let (output, width) = (empty_like(&x, x.dtype), vector_width(&[&x, &grad]));
        let grid = Grid::units(len(&grad) / width, &[&x, &grad]);
        launch!(gate_gradient_kernel[grid](
            width,
            view(&x),
            view(&grad),
            view(&output),
            row_length(&grad) / width,
            function,
            element(&x),
        ));
        output
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let x = || gpu.floats([8192, 3072]);
    for function in [Activation::Gelu, Activation::GeluTanh] {
        CubeBackend::activate(x(), function);
        CubeBackend::activate_gradient(x(), x(), function);
    }
    for function in gpu.share([Activation::Silu, Activation::Gelu, Activation::Mish]) {
        let output = CubeBackend::gate(x(), function);
        CubeBackend::gate_gradient(x(), output, function);
    }
});
