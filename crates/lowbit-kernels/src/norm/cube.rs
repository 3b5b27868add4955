//! A warp takes one group of a row. It passes over it several times, but only the first leaves the cache.

use burn::tensor::DType;

use super::{Norm, NormKernels, Standard};
use crate::cube::*;
use crate::reduce::ReduceKernels;

/// Rows whose shares of the parameters' gradients one unit adds up.
const BAND: usize = 16;

/// What is taken from a group's values, and what they are then multiplied by.
type Statistics = Vector<f32, Const<2>>;

#[cube]
fn statistics<X: Float, N: Size>(
    x: &LinearView<'_, Vector<X, N>>,
    start: usize,
    vectors: usize,
    epsilon: f32,
    #[comptime] standard: Standard,
    #[comptime] warp: usize,
) -> Statistics {
    let width = (vectors * N::value()) as f32;
    let mut mean = 0.0f32;
    if comptime![standard == Standard::Variance] {
        let mut sum = Floats::<N>::new(0.0f32);
        for column in range_stepped(ABSOLUTE_POS % warp, vectors, warp) {
            sum += widen(x.read(start + column));
        }
        mean = warp_sum::<f32>(total(sum), warp) / width;
    }
    let mut squares = Floats::<N>::new(0.0f32);
    for column in range_stepped(ABSOLUTE_POS % warp, vectors, warp) {
        let centred = widen(x.read(start + column)) - Vector::new(mean);
        squares += centred * centred;
    }
    let squares = warp_sum::<f32>(total(squares), warp);
    let size = if comptime![standard == Standard::Length] {
        max(f32::sqrt(squares), epsilon)
    } else {
        f32::sqrt(squares / width + epsilon)
    };
    let mut result = Statistics::new(mean);
    result.insert(1usize, 1.0 / size);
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
    #[comptime] standard: Standard,
    #[comptime] groups: usize,
    #[comptime] warp: usize,
    #[define(X, P)] _types: [ElemType; 2],
) {
    let vectors = gain.shape() / groups;
    let (start, offset) = (ABSOLUTE_POS / warp * vectors, ABSOLUTE_POS / warp % groups * vectors);
    if !x.is_in_bounds(start) {
        terminate!();
    }
    let row = statistics::<X, N>(&x, start, vectors, epsilon, standard, warp);
    for column in range_stepped(ABSOLUTE_POS % warp, vectors, warp) {
        let unit = standardize(x.read(start + column), row);
        let values = unit * widen(gain.read(offset + column)) + widen(bias.read(offset + column));
        output.write(start + column, Vector::cast_from(values));
    }
}

/// The gradient of `x`, and each group's statistics for the kernel below.
#[cube(launch, address_type = "dynamic")]
fn input_gradient_kernel<X: Float, P: Float, N: Size>(
    x: LinearView<'_, Vector<X, N>>,
    gain: LinearView<'_, Vector<P, N>>,
    grad: LinearView<'_, Vector<X, N>>,
    mut grad_x: LinearViewMut<'_, Vector<X, N>>,
    rows: &mut [Statistics],
    epsilon: f32,
    #[comptime] standard: Standard,
    #[comptime] groups: usize,
    #[comptime] warp: usize,
    #[define(X, P)] _types: [ElemType; 2],
) {
    let vectors = gain.shape() / groups;
    let (start, offset) = (ABSOLUTE_POS / warp * vectors, ABSOLUTE_POS / warp % groups * vectors);
    if !x.is_in_bounds(start) {
        terminate!();
    }
    let row = statistics::<X, N>(&x, start, vectors, epsilon, standard, warp);
    let mut sum = Floats::<N>::new(0.0f32);
    let mut dot = Floats::<N>::new(0.0f32);
    for column in range_stepped(ABSOLUTE_POS % warp, vectors, warp) {
        let gained = widen(grad.read(start + column)) * widen(gain.read(offset + column));
        sum += gained;
        dot += gained * standardize(x.read(start + column), row);
    }
    let share = if comptime![standard == Standard::Length] {
        // Below epsilon the divisor is a constant.
        select(row.extract(1usize) < 1.0 / epsilon, 1.0f32, 0.0f32)
    } else {
        1.0 / (vectors * N::value()) as f32
    };
    let mut mean = Floats::<N>::new(0.0f32);
    if comptime![standard == Standard::Variance] {
        mean = Vector::new(warp_sum::<f32>(total(sum), warp) * share);
    }
    let alignment = Floats::<N>::new(warp_sum::<f32>(total(dot), warp) * share);
    for column in range_stepped(ABSOLUTE_POS % warp, vectors, warp) {
        let gained = widen(grad.read(start + column)) * widen(gain.read(offset + column));
        let values = gained - mean - standardize(x.read(start + column), row) * alignment;
        grad_x.write(start + column, Vector::cast_from(values * Vector::new(row.extract(1usize))));
    }
    if ABSOLUTE_POS.is_multiple_of(warp) {
        rows[ABSOLUTE_POS / warp] = row;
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
    #[comptime] groups: usize,
    #[define(X)] _type: ElemType,
) {
    if !gain_shares.is_in_bounds(ABSOLUTE_POS) {
        terminate!();
    }
    let (first, column) = (ABSOLUTE_POS / vectors * BAND, ABSOLUTE_POS % vectors);
    let group = if comptime![groups > 1] { column * groups / vectors } else { 0usize.runtime() };
    let mut gain = Floats::<N>::new(0.0f32);
    let mut bias = Floats::<N>::new(0.0f32);
    for step in 0..min(row_count - first, BAND) {
        let row = first + step;
        let at = row * vectors + column;
        let incoming = widen(grad.read(at));
        gain += incoming * standardize(x.read(at), rows[row * groups + group]);
        bias += incoming;
    }
    gain_shares.write(ABSOLUTE_POS, gain);
    bias_shares.write(ABSOLUTE_POS, bias);
}

impl NormKernels for CubeBackend {
    fn normalize_rows(x: CubeTensor, gain: CubeTensor, bias: CubeTensor, norm: Norm) -> CubeTensor {
        let output = empty_like(&x, x.dtype);
        let grid = Grid::warps(x.meta.shape()[0] * norm.groups, &[&x, &output]);
        launch!(normalize_kernel[grid](
            vector_width(&[&x, &gain, &bias]).min(alignment(len(&gain) / norm.groups)),
            view(&x),
            view(&gain),
            view(&bias),
            view(&output),
            norm.epsilon,
            norm.standard,
            norm.groups,
            grid.warp,
            [element(&x), element(&gain)],
        ));
        output
    }

    fn normalize_rows_gradient(
        x: CubeTensor,
        gain: CubeTensor,
        grad: CubeTensor,
        norm: Norm,
    ) -> (CubeTensor, CubeTensor, CubeTensor) {
        let [rows, columns] = x.meta.shape().dims();
        let width = vector_width(&[&x, &gain, &grad]).min(alignment(columns / norm.groups));
        let (grad_x, statistics) =
            (empty_like(&x, x.dtype), empty(&x, [2 * rows * norm.groups], DType::F32));
        let grid = Grid::warps(rows * norm.groups, &[&x, &grad]);
        launch!(input_gradient_kernel[grid](
            width,
            view(&x),
            view(&gain),
            view(&grad),
            view(&grad_x),
            buffer(&statistics),
            norm.epsilon,
            norm.standard,
            norm.groups,
            grid.warp,
            [element(&x), element(&gain)],
        ));
        let shares = [(); 2].map(|()| empty(&x, [rows.div_ceil(BAND), columns], DType::F32));
        let grid = Grid::units(len(&shares[0]) / width, &[&x, &grad]);
        launch!(parameter_shares_kernel[grid](
            width,
            view(&x),
            view(&grad),
            buffer(&statistics),
            view(&shares[0]),
            view(&shares[1]),
            rows,
            columns / width,
            norm.groups,
            element(&x),
        ));
        let [grad_gain, grad_bias] = shares.map(|shares| Self::sum_columns(shares, gain.dtype));
        (grad_x, grad_gain, grad_bias)
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let rows = || gpu.floats([8192, 768]);
    let variants = [
        (gpu.dtype, Standard::Variance, 1),
        (gpu.dtype, Standard::MeanSquare, 1),
        (DType::F32, Standard::Length, 12),
    ];
    for (dtype, standard, groups) in variants {
        let norm = Norm { standard, epsilon: 1e-5, groups };
        let parameter = || gpu.tensor([768], dtype);
        CubeBackend::normalize_rows(rows(), parameter(), parameter(), norm);
        CubeBackend::normalize_rows_gradient(rows(), parameter(), rows(), norm);
    }
});
