//! A warp takes one group of a row. It passes over it several times, but only the first leaves the cache.
//!
//! Going backward, the same launch has teams of units that each sum one vector's columns for the
//! parameters' gradients. Those need only the statistics of the forward pass, so nothing waits.

use burn::tensor::DType;

use super::{Norm, NormKernels, Standard};
use crate::cube::*;
use crate::optional::Optional;
use crate::reduce::ReduceKernels;

/// The units of a team on a GPU. On a software device, whose shared memory is not to be trusted, it is a warp.
const TEAM: usize = 256;
/// The most rows that one unit of a team adds up. With more, teams share a column, and their sums are added.
const RUN: usize = 32;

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
    rows: &mut [Statistics],
    epsilon: f32,
    #[comptime] has_bias: bool,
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
        let mut values = unit * widen(gain.read(offset + column));
        if has_bias {
            values += widen(bias.read(offset + column));
        }
        output.write(start + column, Vector::cast_from(values));
    }
    if ABSOLUTE_POS.is_multiple_of(warp) {
        rows[ABSOLUTE_POS / warp] = row;
    }
}

/// The sum over a team, in its first unit. A team of several warps is a whole cube.
#[cube]
fn team_sum<N: Size>(
    own: Floats<N>,
    #[comptime] team: usize,
    #[comptime] warp: usize,
) -> Floats<N> {
    let mut sum = own;
    #[unroll]
    for element in 0..N::value() {
        sum.insert(element, warp_sum::<f32>(sum.extract(element), warp));
    }
    if comptime![team > warp] {
        let mut shares = Shared::<[Floats<N>]>::new_aligned_slice(comptime![team / warp], 32usize);
        if (UNIT_POS as usize).is_multiple_of(warp) {
            shares[UNIT_POS as usize / warp] = sum;
        }
        sync_cube();
        #[unroll]
        for other in 1..comptime![team / warp] {
            sum += shares[other];
        }
    }
    sum
}

/// The first units are a team for each vector of the sums, and the others a warp for each group.
#[cube(launch, address_type = "dynamic")]
fn normalize_gradient_kernel<X: Float, P: Float, S: Float, N: Size>(
    x: LinearView<'_, Vector<X, N>>,
    gain: LinearView<'_, Vector<P, N>>,
    rows: &[Statistics],
    grad: LinearView<'_, Vector<X, N>>,
    skipped: LinearView<'_, Vector<X, N>>,
    mut grad_x: LinearViewMut<'_, Vector<X, N>>,
    mut gain_sums: LinearViewMut<'_, Vector<S, N>>,
    mut bias_sums: LinearViewMut<'_, Vector<S, N>>,
    epsilon: f32,
    #[comptime] has_skipped: bool,
    #[comptime] standard: Standard,
    #[comptime] groups: usize,
    #[comptime] team: usize,
    #[comptime] warp: usize,
    #[define(X, P, S)] _types: [ElemType; 3],
) {
    let (width, teams) = (gain.shape(), gain_sums.shape());
    let vectors = width / groups;
    if ABSOLUTE_POS / team < teams {
        let (place, unit) = (ABSOLUTE_POS / team, ABSOLUTE_POS % team);
        let (first, column) = (place / width * RUN * team, place % width);
        let mut of_gain = Floats::<N>::new(0.0f32);
        let mut of_bias = Floats::<N>::new(0.0f32);
        for row in range_stepped(first + unit, min(x.shape() / width, first + RUN * team), team) {
            let (at, statistics) = (row * width + column, rows[row * groups + column / vectors]);
            let incoming = widen(grad.read(at));
            of_gain += incoming * standardize(x.read(at), statistics);
            of_bias += incoming;
        }
        of_gain = team_sum::<N>(of_gain, team, warp);
        of_bias = team_sum::<N>(of_bias, team, warp);
        if unit == 0 {
            gain_sums.write(place, Vector::cast_from(of_gain));
            bias_sums.write(place, Vector::cast_from(of_bias));
        }
        terminate!();
    }

    let group = (ABSOLUTE_POS - teams * team) / warp;
    let (start, offset) = (group * vectors, group % groups * vectors);
    if !x.is_in_bounds(start) {
        terminate!();
    }
    let row = rows[group];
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
        let centred = gained - mean - standardize(x.read(start + column), row) * alignment;
        let mut values = centred * Vector::new(row.extract(1usize));
        if has_skipped {
            values += widen(skipped.read(start + column));
        }
        grad_x.write(start + column, Vector::cast_from(values));
    }
}

impl NormKernels for CubeBackend {
    fn normalize_rows(
        x: CubeTensor,
        gain: CubeTensor,
        bias: Optional<Self>,
        norm: Norm,
    ) -> (CubeTensor, CubeTensor) {
        let (groups, bias) = (x.meta.shape()[0] * norm.groups, bias.get());
        let (output, statistics) = (empty_like(&x, x.dtype), empty(&x, [2 * groups], DType::F32));
        let (has_bias, bias) = (bias.is_some(), bias.as_ref().unwrap_or(&gain));
        let grid = Grid::warps(groups, &[&x, &output]);
        launch!(normalize_kernel[grid](
            vector_width(&[&x, &gain, bias]).min(alignment(len(&gain) / norm.groups)),
            view(&x),
            view(&gain),
            view(bias),
            view(&output),
            buffer(&statistics),
            norm.epsilon,
            has_bias,
            norm.standard,
            norm.groups,
            grid.warp,
            [element(&x), element(&gain)],
        ));
        (output, statistics)
    }

    fn normalize_rows_gradient(
        x: CubeTensor,
        gain: CubeTensor,
        statistics: CubeTensor,
        grad: CubeTensor,
        skipped: Optional<Self>,
        norm: Norm,
    ) -> (CubeTensor, CubeTensor, CubeTensor) {
        let ([rows, columns], skipped) = (x.meta.shape().dims(), skipped.get());
        let (has_skipped, skipped) = (skipped.is_some(), skipped.as_ref().unwrap_or(&grad));
        let tensors = [&x, &gain, &grad, skipped];
        let width = vector_width(&tensors).min(alignment(columns / norm.groups));
        let warp = warp_size(&x.client);
        let team = if is_software(&x.client) { warp } else { TEAM };
        let segments = rows.div_ceil(RUN * team).max(1);
        let sums = [(); 2].map(|()| match segments {
            1 => empty_like(&gain, gain.dtype),
            _ => empty(&x, [segments, columns], DType::F32),
        });
        let warps = len(&sums[0]) / width * (team / warp) + rows * norm.groups;
        let grid = match team > warp {
            true => Grid::cubes(warps.div_ceil(team / warp), team, &tensors),
            false => Grid::warps(warps, &tensors),
        };
        let grad_x = empty_like(&x, x.dtype);
        launch!(normalize_gradient_kernel[grid](
            width,
            view(&x),
            view(&gain),
            buffer(&statistics),
            view(&grad),
            view(skipped),
            view(&grad_x),
            view(&sums[0]),
            view(&sums[1]),
            norm.epsilon,
            has_skipped,
            norm.standard,
            norm.groups,
            team,
            warp,
            [element(&x), element(&gain), element(&sums[0])],
        ));
        let [grad_gain, grad_bias] =
            sums.map(|sums| if segments > 1 { Self::sum_columns(sums, gain.dtype) } else { sums });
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
        let (bias, skipped) = (Optional::Present(parameter()), Optional::Present(rows()));
        let (_, statistics) = CubeBackend::normalize_rows(rows(), parameter(), bias, norm);
        CubeBackend::normalize_rows_gradient(
            rows(),
            parameter(),
            statistics,
            rows(),
            skipped,
            norm,
        );
    }
});
