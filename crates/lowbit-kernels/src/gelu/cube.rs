use super::{CUBIC, DENSITY_PEAK, Gelu, GeluKernels, LINEAR};
use crate::cube::*;

/// Φ(x), or the tanh form's stand-in for it, and its derivative.
#[cube]
fn gate(x: f32, #[comptime] form: Gelu) -> (f32, f32) {
    if comptime![form == Gelu::Erf] {
        let density = DENSITY_PEAK * f32::exp(-0.5 * x * x);
        (0.5 + 0.5 * Erf::erf(x * std::f32::consts::FRAC_1_SQRT_2), density)
    } else {
        let decay = f32::exp(-f32::abs(x) * (LINEAR + CUBIC * x * x));
        let upper = 1.0 / (1.0 + decay);
        let lower = decay * upper;
        (select(x < 0.0, lower, upper), upper * lower * (LINEAR + 3.0 * CUBIC * x * x))
    }
}

#[cube(launch, address_type = "dynamic")]
fn gelu_kernel<X: Float>(
    input: LinearView<'_, X>,
    mut output: LinearViewMut<'_, X>,
    #[comptime] form: Gelu,
    #[define(X)] _type: ElemType,
) {
    if output.is_in_bounds(ABSOLUTE_POS) {
        let x = f32::cast_from(input.read(ABSOLUTE_POS));
        let (value, _) = gate(x, form);
        output.write(ABSOLUTE_POS, X::cast_from(x * value));
    }
}

#[cube(launch, address_type = "dynamic")]
fn gelu_gradient_kernel<X: Float>(
    input: LinearView<'_, X>,
    mut grad: LinearViewMut<'_, X>,
    #[comptime] form: Gelu,
    #[define(X)] _type: ElemType,
) {
    if grad.is_in_bounds(ABSOLUTE_POS) {
        let x = f32::cast_from(input.read(ABSOLUTE_POS));
        let (value, slope) = gate(x, form);
        let result = f32::cast_from(grad.read(ABSOLUTE_POS)) * (value + x * slope);
        grad.write(ABSOLUTE_POS, X::cast_from(result));
    }
}

impl GeluKernels for CubeBackend {
    fn gelu_values(x: CubeTensor, form: Gelu) -> CubeTensor {
        let output = empty_like(&x, x.dtype);
        let grid = Grid::units(len(&x), &[&x, &output]);
        gelu_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            view(&x),
            view(&output),
            form,
            element(&x),
        );
        output
    }

    fn gelu_gradient(x: CubeTensor, grad: CubeTensor, form: Gelu) -> CubeTensor {
        let grad = exclusive(grad);
        let grid = Grid::units(len(&x), &[&x, &grad]);
        gelu_gradient_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            view(&x),
            view(&grad),
            form,
            element(&x),
        );
        grad
    }
}
