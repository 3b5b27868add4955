use burn::tensor::DType;

use super::NormKernels;
use crate::cube::*;

/// The mean and 1 / √(variance + epsilon) of the row that starts at `start`.
#[cube]
fn statistics<X: Float>(
    x: &LinearView<'_, X>,
    start: usize,
    width: usize,
    epsilon: f32,
    #[comptime] team: usize,
) -> (f32, f32) {
    let mut sum = 0.0f32;
    for column in range_stepped(ABSOLUTE_POS % team, width, team) {
        sum += f32::cast_from(x.read(start + column));
    }
    let mean = team_sum(sum, team) / width as f32;
    let mut squares = 0.0f32;
    for column in range_stepped(ABSOLUTE_POS % team, width, team) {
        let centred = f32::cast_from(x.read(start + column)) - mean;
        squares += centred * centred;
    }
    (mean, 1.0 / f32::sqrt(team_sum(squares, team) / width as f32 + epsilon))
}

#[cube(launch, address_type = "dynamic")]
fn normalize_kernel<X: Float, P: Float>(
    x: LinearView<'_, X>,
    gain: LinearView<'_, P>,
    bias: LinearView<'_, P>,
    mut output: LinearViewMut<'_, X>,
    epsilon: f32,
    #[comptime] team: usize,
    #[define(X, P)] _types: [ElemType; 2],
) {
    let width = gain.shape();
    let start = ABSOLUTE_POS / team * width;
    if !x.is_in_bounds(start) {
        terminate!();
    }
    let (mean, factor) = statistics::<X>(&x, start, width, epsilon, team);
    for column in range_stepped(ABSOLUTE_POS % team, width, team) {
        let unit = (f32::cast_from(x.read(start + column)) - mean) * factor;
        let value = unit * f32::cast_from(gain.read(column)) + f32::cast_from(bias.read(column));
        output.write(start + column, X::cast_from(value));
    }
}

#[cube(launch, address_type = "dynamic")]
fn normalize_gradient_kernel<X: Float, P: Float>(
    x: LinearView<'_, X>,
    gain: LinearView<'_, P>,
    grad: LinearView<'_, X>,
    mut grad_x: LinearViewMut<'_, X>,
    mut shares: LinearViewMut<'_, f32>,
    epsilon: f32,
    #[comptime] team: usize,
    #[define(X, P)] _types: [ElemType; 2],
) {
    let width = gain.shape();
    let start = ABSOLUTE_POS / team * width;
    if !x.is_in_bounds(start) {
        terminate!();
    }
    let (mean, factor) = statistics::<X>(&x, start, width, epsilon, team);
    let mut sum = 0.0f32;
    let mut dot = 0.0f32;
    for column in range_stepped(ABSOLUTE_POS % team, width, team) {
        let unit = (f32::cast_from(x.read(start + column)) - mean) * factor;
        let incoming = f32::cast_from(grad.read(start + column));
        shares.write(start + column, incoming * unit);
        let gained = incoming * f32::cast_from(gain.read(column));
        sum += gained;
        dot += gained * unit;
    }
    let mean_grad = team_sum(sum, team) / width as f32;
    let alignment = team_sum(dot, team) / width as f32;
    for column in range_stepped(ABSOLUTE_POS % team, width, team) {
        let unit = (f32::cast_from(x.read(start + column)) - mean) * factor;
        let gained = f32::cast_from(grad.read(start + column)) * f32::cast_from(gain.read(column));
        grad_x
            .write(start + column, X::cast_from(factor * (gained - mean_grad - unit * alignment)));
    }
}

impl NormKernels for CubeBackend {
    fn normalize_rows(
        x: CubeTensor,
        gain: CubeTensor,
        bias: CubeTensor,
        epsilon: f32,
    ) -> CubeTensor {
        let output = empty_like(&x, x.dtype);
        let grid = Grid::teams(x.meta.shape()[0], &[&x, &output]);
        normalize_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            view(&x),
            view(&gain),
            view(&bias),
            view(&output),
            epsilon,
            grid.team,
            [element(&x), element(&gain)],
        );
        output
    }

    fn normalize_rows_gradient(
        x: CubeTensor,
        gain: CubeTensor,
        grad: CubeTensor,
        epsilon: f32,
    ) -> (CubeTensor, CubeTensor) {
        let (grad_x, shares) = (empty_like(&x, x.dtype), empty_like(&x, DType::F32));
        let grid = Grid::teams(x.meta.shape()[0], &[&x, &grad, &shares]);
        normalize_gradient_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            view(&x),
            view(&gain),
            view(&grad),
            view(&grad_x),
            view(&shares),
            epsilon,
            grid.team,
            [element(&x), element(&gain)],
        );
        (grad_x, shares)
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let rows = || gpu.floats([8192, 768]);
    for dtype in [gpu.dtype, DType::F32] {
        let parameter = || gpu.tensor([768], dtype);
        CubeBackend::normalize_rows(rows(), parameter(), parameter(), 1e-5);
        CubeBackend::normalize_rows_gradient(rows(), parameter(), rows(), 1e-5);
    }
});
