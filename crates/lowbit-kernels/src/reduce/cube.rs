use burn::tensor::DType;

use super::ReduceKernels;
use crate::cube::*;

/// Terms that one unit adds up in a row. Longer runs would lose precision, and leave a GPU idle.
const BAND: usize = 32;

/// One unit per vector of each band, so that neighbouring units read neighbouring elements.
#[cube(launch, address_type = "dynamic")]
fn band_sums_kernel<X: Float, N: Size>(
    x: LinearView<'_, Vector<X, N>>,
    mut sums: LinearViewMut<'_, Floats<N>>,
    rows: usize,
    vectors: usize,
    #[define(X)] _type: ElemType,
) {
    if !sums.is_in_bounds(ABSOLUTE_POS) {
        terminate!();
    }
    let first = ABSOLUTE_POS / vectors * BAND;
    let mut sum = Floats::<N>::new(0.0f32);
    for row in first..min(rows, first + BAND) {
        sum += widen(x.read(row * vectors + ABSOLUTE_POS % vectors));
    }
    sums.write(ABSOLUTE_POS, sum);
}

/// One team per vector of the few rows that are left.
#[cube(launch, address_type = "dynamic")]
fn column_totals_kernel<X: Float, O: Float, N: Size>(
    x: LinearView<'_, Vector<X, N>>,
    mut totals: LinearViewMut<'_, Vector<O, N>>,
    rows: usize,
    #[comptime] team: usize,
    #[define(X, O)] _types: [ElemType; 2],
) {
    let vector = ABSOLUTE_POS / team;
    if !totals.is_in_bounds(vector) {
        terminate!();
    }
    let mut sum = Floats::<N>::new(0.0f32);
    for row in range_stepped(ABSOLUTE_POS % team, rows, team) {
        sum += widen(x.read(row * totals.shape() + vector));
    }
    #[unroll]
    for element in 0..N::value() {
        sum.insert(element, team_sum(sum.extract(element), team));
    }
    if ABSOLUTE_POS.is_multiple_of(team) {
        totals.write(vector, Vector::cast_from(sum));
    }
}

/// One team per run of the whole tensor.
#[cube(launch, address_type = "dynamic")]
fn run_squares_kernel<X: Float, N: Size>(
    x: LinearView<'_, Vector<X, N>>,
    mut sums: LinearViewMut<'_, f32>,
    #[comptime] team: usize,
    #[define(X)] _type: ElemType,
) {
    let run = ABSOLUTE_POS / team;
    if !sums.is_in_bounds(run) {
        terminate!();
    }
    let mut sum = Floats::<N>::new(0.0f32);
    let first = run * BAND * team + ABSOLUTE_POS % team;
    for i in range_stepped(first, min(x.shape(), (run + 1) * BAND * team), team) {
        let values = widen(x.read(i));
        sum += values * values;
    }
    let whole = team_sum(total(sum), team);
    if ABSOLUTE_POS.is_multiple_of(team) {
        sums.write(run, whole);
    }
}

impl ReduceKernels for CubeBackend {
    fn sum_columns(x: CubeTensor, dtype: DType) -> CubeTensor {
        let ([rows, columns], width) = (x.meta.shape().dims(), vector_width(&[&x]));
        if rows > BAND * team_size(&x.client) {
            let sums = empty(&x, [rows.div_ceil(BAND), columns], DType::F32);
            let grid = Grid::units(len(&sums) / width, &[&x, &sums]);
            band_sums_kernel::launch(
                &grid.client,
                grid.count,
                grid.dim,
                grid.address,
                width,
                view(&x),
                view(&sums),
                rows,
                columns / width,
                element(&x),
            );
            return Self::sum_columns(sums, dtype);
        }
        let totals = empty(&x, [columns], dtype);
        let grid = Grid::teams(columns / width, &[&x]);
        column_totals_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            width,
            view(&x),
            view(&totals),
            rows,
            grid.team,
            [element(&x), element(&totals)],
        );
        totals
    }

    fn sum_squares(x: CubeTensor) -> CubeTensor {
        let width = vector_width(&[&x]);
        let runs = (len(&x) / width).div_ceil(BAND * team_size(&x.client));
        let sums =
            if runs > 1 { empty(&x, [runs, 1], DType::F32) } else { empty(&x, [1], DType::F32) };
        let grid = Grid::teams(len(&sums), &[&x]);
        run_squares_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            width,
            view(&x),
            view(&sums),
            grid.team,
            element(&x),
        );
        if runs > 1 { Self::sum_columns(sums, DType::F32) } else { sums }
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    CubeBackend::sum_columns(gpu.floats([8192, 768]), gpu.dtype);
    CubeBackend::sum_squares(gpu.floats([8192, 768]));
});
