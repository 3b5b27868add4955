use burn::backend::Flex;
use burn_flex::FlexTensor;

use super::{CUBIC, DENSITY_PEAK, Gelu, GeluKernels, LINEAR};
use crate::host::math::exp_nonpositive;
use crate::host::{Floats, Rows, STRIP, by_rows, dense, empty_like};

/// Φ(x) and its derivative. Abramowitz and Stegun 26.2.17, within 7.5e-8.
#[inline(always)]
fn normal_gate(x: f32) -> (f32, f32) {
    let density = DENSITY_PEAK * exp_nonpositive(-0.5 * x * x);
    let t = 1.0 / (1.0 + 0.231_641_9 * x.abs());
    let series =
        0.319_381_54 + t * (-0.356_563_78 + t * (1.781_477_9 + t * (-1.821_256 + t * 1.330_274_5)));
    let tail = density * t * series;
    (if x < 0.0 { tail } else { 1.0 - tail }, density)
}

/// The tanh form's stand-in for Φ(x), and its derivative.
#[inline(always)]
fn sigmoid_gate(x: f32) -> (f32, f32) {
    let decay = exp_nonpositive(-x.abs() * (LINEAR + CUBIC * x * x));
    let upper = 1.0 / (1.0 + decay);
    let lower = decay * upper;
    (if x < 0.0 { lower } else { upper }, upper * lower * (LINEAR + 3.0 * CUBIC * x * x))
}

/// Calls `visit(output, x, gate, gate's derivative)` on each pair, in one loop per form.
#[inline(always)]
fn with_gates(
    outputs: &mut [f32],
    inputs: &[f32],
    form: Gelu,
    visit: impl Fn(&mut f32, f32, (f32, f32)),
) {
    let pairs = outputs.iter_mut().zip(inputs);
    match form {
        Gelu::Erf => {
            for (output, &x) in pairs {
                visit(output, x, normal_gate(x));
            }
        }
        Gelu::Tanh => {
            for (output, &x) in pairs {
                visit(output, x, sigmoid_gate(x));
            }
        }
    }
}

impl GeluKernels for Flex {
    fn gelu_values(x: FlexTensor, form: Gelu) -> FlexTensor {
        let (mut output, x) = (empty_like(&x, x.dtype()), dense(x));
        let x = Floats::of(&x);
        by_rows(
            [Rows::write(&mut output, STRIP)],
            #[inline(always)]
            |strip, [outputs], inputs| {
                x.widen(strip * STRIP, inputs);
                with_gates(outputs, inputs, form, |output, x, (gate, _)| *output = x * gate);
            },
        );
        output
    }

    fn gelu_gradient(x: FlexTensor, grad: FlexTensor, form: Gelu) -> FlexTensor {
        let (x, mut grad) = (dense(x), dense(grad));
        let x = Floats::of(&x);
        by_rows(
            [Rows::update(&mut grad, STRIP)],
            #[inline(always)]
            |strip, [grads], inputs| {
                x.widen(strip * STRIP, inputs);
                with_gates(grads, inputs, form, |grad, x, (gate, slope)| *grad *= gate + x * slope);
            },
        );
        grad
    }
}
