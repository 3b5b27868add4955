use burn::backend::Flex;
use burn_flex::FlexTensor;

use super::{Activation, ActivationKernels, CUBIC, DENSITY_PEAK, LINEAR, halved};
use crate::host::math::exp_nonpositive;
use crate::host::{CHUNK, Floats, Rows, by_rows, dense, empty, empty_like, row_length};

/// A function's value at a point, and its derivative there.
type Curve = (f32, f32);

/// Φ. Abramowitz and Stegun 26.2.17, within 7.5e-8.
#[inline(always)]
fn normal(x: f32) -> Curve {
    let density = DENSITY_PEAK * exp_nonpositive(-0.5 * x * x);
    let t = 1.0 / (1.0 + 0.231_641_9 * x.abs());
    let series =
        0.319_381_54 + t * (-0.356_563_78 + t * (1.781_477_9 + t * (-1.821_256 + t * 1.330_274_5)));
    let tail = density * t * series;
    (if x < 0.0 { tail } else { 1.0 - tail }, density)
}

#[inline(always)]
fn sigmoid(x: f32) -> Curve {
    let decay = exp_nonpositive(-x.abs());
    let upper = 1.0 / (1.0 + decay);
    let lower = decay * upper;
    (if x < 0.0 { lower } else { upper }, upper * lower)
}

/// The tanh form's stand-in for Φ.
#[inline(always)]
fn cubic_sigmoid(x: f32) -> Curve {
    let (value, slope) = sigmoid(x * (LINEAR + CUBIC * x * x));
    (value, slope * (LINEAR + 3.0 * CUBIC * x * x))
}

/// tanh(ln(1 + eˣ)), as a ratio of polynomials in e^−|x|, which cannot overflow.
#[inline(always)]
fn tanh_softplus(x: f32) -> Curve {
    let e = exp_nonpositive(-x.abs());
    let (part, rest) = if x < 0.0 { (e * (e + 2.0), 2.0) } else { (1.0 + 2.0 * e, 2.0 * e * e) };
    let value = part / (part + rest);
    (value, rest / (part + rest) * (1.0 + value) * sigmoid(x).0)
}

#[inline(always)]
fn times(x: f32, (value, slope): Curve) -> Curve {
    (x * value, value + x * slope)
}

/// Calls `visit(item, curve at x)` for each pair, in a loop that is compiled for that function.
#[inline(always)]
fn along<T>(function: Activation, pairs: impl Iterator<Item = (T, f32)>, visit: impl Fn(T, Curve)) {
    macro_rules! each {
        (|$x:ident| $curve:expr) => {
            for (item, $x) in pairs {
                visit(item, $curve);
            }
        };
    }
    match function {
        Activation::Gelu => each!(|x| times(x, normal(x))),
        Activation::GeluTanh => each!(|x| times(x, cubic_sigmoid(x))),
        // In this order, so that a NaN stays one.
        Activation::Relu => each!(|x| if x <= 0.0 { (0.0, 0.0) } else { (x, 1.0) }),
        Activation::Softsign => each!(|x| (x / (1.0 + x.abs()), (1.0 + x.abs()).powi(2).recip())),
        Activation::Silu => each!(|x| times(x, sigmoid(x))),
        Activation::Mish => each!(|x| times(x, tanh_softplus(x))),
        Activation::Sigmoid => each!(|x| sigmoid(x)),
        Activation::Identity => each!(|x| (x, 1.0)),
    }
}

impl ActivationKernels for Flex {
    fn activate(x: FlexTensor, function: Activation) -> FlexTensor {
        let (mut output, x) = (empty_like(&x, x.dtype()), dense(x));
        let x = Floats::of(&x);
        by_rows(
            [Rows::write(&mut output, CHUNK)],
            #[inline(always)]
            |chunk, [outputs], inputs| {
                x.widen(chunk * CHUNK, inputs);
                let pairs = outputs.iter_mut().zip(inputs.iter().copied());
                along(function, pairs, |output, (value, _)| *output = value);
            },
        );
        output
    }

    fn activate_gradient(x: FlexTensor, grad: FlexTensor, function: Activation) -> FlexTensor {
        let (x, mut grad) = (dense(x), dense(grad));
        let x = Floats::of(&x);
        by_rows(
            [Rows::update(&mut grad, CHUNK)],
            #[inline(always)]
            |chunk, [grads], inputs| {
                x.widen(chunk * CHUNK, inputs);
                let pairs = grads.iter_mut().zip(inputs.iter().copied());
                along(function, pairs, |grad, (_, slope)| *grad *= slope);
            },
        );
        grad
    }

    fn gate(x: FlexTensor, function: Activation) -> FlexTensor {
        let (mut output, x) = (empty(halved(x.layout().shape()), x.dtype()), dense(x));
        let (width, x) = (row_length(&output), Floats::of(&x));
        by_rows(
            [Rows::write(&mut output, width)],
            #[inline(always)]
            |row, [values], gates| {
                x.widen(2 * row * width, values);
                x.widen((2 * row + 1) * width, gates);
                let pairs = values.iter_mut().zip(gates.iter().copied());
                along(function, pairs, |value, (gate, _)| *value *= gate);
            },
        );
        output
    }

    fn gate_gradient(x: FlexTensor, grad: FlexTensor, function: Activation) -> FlexTensor {
        let (mut output, x, grad) = (empty_like(&x, x.dtype()), dense(x), dense(grad));
        let (width, x, grad) = (row_length(&grad), Floats::of(&x), Floats::of(&grad));
        by_rows(
            [Rows::write(&mut output, 2 * width)],
            #[inline(always)]
            |row, [grads], inputs| {
                x.widen(2 * row * width, inputs);
                let (values, gates) = inputs.split_at(width);
                let (of_values, of_gates) = grads.split_at_mut(width);
                grad.widen(row * width, of_values);
                let items = of_values.iter_mut().zip(of_gates).zip(values);
                along(
                    function,
                    items.zip(gates.iter().copied()),
                    |((of_value, of_gate), value), (gate, slope)| {
                        (*of_value, *of_gate) = (*of_value * gate, *of_value * value * slope);
                    },
                );
            },
        );
        output
    }
}
