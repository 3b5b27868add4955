//! A team takes a row. It passes over it several times, but only the first leaves the cache.

use burn::tensor::DType;

use super::NormKernels;
use crate::cube::*;
use crate::reduce::ReduceKernels;

/// Rows whose shares of the parameters' gradients one unit adds up.
const BAND: usize = 16;

/// A row's mean, and 1 / √(variance + epsilon).
type Statistics = Vector<f32, Const<2>>;

#[cube]
fn statistics<X: Float, N: Size>(
    x: &LinearView<'_, Vector<X, N>>,
    start: usize,
    vectors: usize,
    epsilon: f32,
    #[comptime] team: usize,
) -> Statistics {
    let width = (vectors * N::value()) as f32;
    let mut sum = Floats::<N>::new(0.0f32);
    for column in range_stepped(ABSOLUTE_POS % team, vectors, team) {
        sum += widen(x.read(start + column));
    }
    let mean = team_sum(total(sum), team) / width;
    let mut squares = Floats::<N>::new(0.0f32);
    for column in range_stepped(ABSOLUTE_POS % team, vectors, team) {
        let centred = widen(x.read(start + column)) - Vector::new(mean);
        squares += centred * centred;
    }
    let mut result = Statistics::new(mean);
    result.insert(1usize, 1.0 / f32::sqrt(team_sum(total(squares), team) / width + epsilon));
    result
}

#[cube]
fn standardize<X: Float, N: Size>(x: Vector<X, N>, row: Statistics) -> Floats<N> {
    (widen(x) - Vector::new(row.extract(0usize))) * Vector::new(row.extract(1usize))
}

#[cube(launch, address_type = "dynamic")]
fn normalize_kernel<X: Float, P: Float, N: Size>(
    x: LinearView<'_, Vector<X, N>>,
    gain: LinearView<'_, Vector<P, N>>,
    bias: LinearView<'_, Vector<P, N>>,
    mut output: LinearViewMut<'_, Vector<X, N>>,
    epsilon: f32,
    #[comptime] team: usize,
    #[define(X, P)] _types: [ElemType; 2],
) {
    let vectors = gain.shape();
    let start = ABSOLUTE_POS / team * vectors;
    if !x.is_in_bounds(start) {
        terminate!();
    }
    let row = statistics::<X, N>(&x, start, vectors, epsilon, team);
    for column in range_stepped(ABSOLUTE_POS % team, vectors, team) {
        let unit = standardize(x.read(start + column), row);
        let values = unit * widen(gain.read(column)) + widen(bias.read(column));
        output.write(start + column, Vector::cast_from(values));
    }
}

/// The gradient of `x`, and each row's statistics for the kernel below.
#[cube(launch, address_type = "dynamic")]
fn input_gradient_kernel<X: Float, P: Float, N: Size>(
    x: LinearView<'_, Vector<X, N>>,
    gain: LinearView<'_, Vector<P, N>>,
    grad: LinearView<'_, Vector<X, N>>,
    mut grad_x: LinearViewMut<'_, Vector<X, N>>,
    rows: &mut [Statistics],
    epsilon: f32,
    #[comptime] team: usize,
    #[define(X, P)] _types: [ElemType; 2],
) {
    let vectors = gain.shape();
    let start = ABSOLUTE_POS / team * vectors;
    if !x.is_in_bounds(start) {
        terminate!();
    }
    let row = statistics::<X, N>(&x, start, vectors, epsilon, team);
    let mut sum = Floats::<N>::new(0.0f32);
    let mut dot = Floats::<N>::new(0.0f32);
    for column in range_stepped(ABSOLUTE_POS % team, vectors, team) {
        let gained = widen(grad.read(start + column)) * widen(gain.read(column));
        sum += gained;
        dot += gained * standardize(x.read(start + column), row);
    }
    let width = (vectors * N::value()) as f32;
    let mean = Floats::<N>::new(team_sum(total(sum), team) / width);
    let alignment = Floats::<N>::new(team_sum(total(dot), team) / width);
    for column in range_stepped(ABSOLUTE_POS % team, vectors, team) {
        let gained = widen(grad.read(start + column)) * widen(gain.read(column));
        let values = gained - mean - standardize(x.read(start + column), row) * alignment;
        grad_x.write(start + column, Vector::cast_from(values * Vector::new(row.extract(1usize))));
    }
    if ABSOLUTE_POS.is_multiple_of(team) {
        rows[ABSOLUTE_POS / team] = row;
    }
}

/// One unit per vector of each band.
#[cube(launch, address_type = "dynamic")]
fn parameter_shares_kernel<X: Float, N: Size>(
    x: LinearView<'_, Vector<X, N>>,
    grad: LinearView<'_, Vector<X, N>>,
    rows: &[Statistics],
    mut gain_shares: LinearViewMut<'_, Floats<N>>,
    mut bias_shares: LinearViewMut<'_, Floats<N>>,
    row_count: usize,
    vectors: usize,
    #[define(X)] _type: ElemType,
) {
    if !gain_shares.is_in_bounds(ABSOLUTE_POS) {
        terminate!();
    }
    let first = ABSOLUTE_POS / vectors * BAND;
    let mut gain = Floats::<N>::new(0.0f32);
    let mut bias = Floats::<N>::new(0.0f32);
    for step in 0..min(row_count - first, BAND) {
        let row = first + step;
        let at = row * vectors + ABSOLUTE_POS % vectors;
        let incoming = widen(grad.read(at));
        gain += incoming * standardize(x.read(at), rows[row]);
        bias += incoming;
    }
    gain_shares.write(ABSOLUTE_POS, gain);
    bias_shares.write(ABSOLUTE_POS, bias);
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
            vector_width(&[&x, &gain, &bias]),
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
    ) -> (CubeTensor, CubeTensor, CubeTensor) {
        let ([rows, columns], width) = (x.meta.shape().dims(), vector_width(&[&x, &gain, &grad]));
        let (grad_x, statistics) = (empty_like(&x, x.dtype), empty(&x, [2 * rows], DType::F32));
        let grid = Grid::teams(rows, &[&x, &grad]);
        input_gradient_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            width,
            view(&x),
            view(&gain),
            view(&grad),
            view(&grad_x),
            buffer(&statistics),
            epsilon,
            grid.team,
            [element(&x), element(&gain)],
        );
        let shares = [(); 2].map(|()| empty(&x, [rows.div_ceil(BAND), columns], DType::F32));
        let grid = Grid::units(len(&shares[0]) / width, &[&x, &grad]);
        parameter_shares_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            width,
            view(&x),
            view(&grad),
            buffer(&statistics),
            view(&shares[0]),
            view(&shares[1]),
            rows,
            columns / width,
            element(&x),
        );
        let [grad_gain, grad_bias] = shares.map(|shares| Self::sum_columns(shares, gain.dtype));
        (grad_x, grad_gain, grad_bias)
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
