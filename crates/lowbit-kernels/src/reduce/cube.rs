use burn::tensor::DType;
use burn_cubecl::ops::reshape;

use super::ReduceKernels;
use crate::cube::*;

/// Terms that one unit adds up in a row. Longer runs would lose precision.
const BAND: usize = 64;

/// One unit per column of each band, so that neighbouring units read neighbouring elements.
#[cube(launch, address_type = "dynamic")]
fn band_sums_kernel<X: Float>(
    x: LinearView<'_, X>,
    mut sums: LinearViewMut<'_, f32>,
    rows: usize,
    columns: usize,
    #[define(X)] _type: ElemType,
) {
    if !sums.is_in_bounds(ABSOLUTE_POS) {
        terminate!();
    }
    let first = ABSOLUTE_POS / columns * BAND;
    let mut sum = 0.0f32;
    for row in first..min(rows, first + BAND) {
        sum += f32::cast_from(x.read(row * columns + ABSOLUTE_POS % columns));
    }
    sums.write(ABSOLUTE_POS, sum);
}

#[cube(launch, address_type = "dynamic")]
fn run_squares_kernel<X: Float>(
    x: LinearView<'_, X>,
    mut sums: LinearViewMut<'_, f32>,
    #[comptime] team: usize,
    #[define(X)] _type: ElemType,
) {
    let run = ABSOLUTE_POS / team;
    if !sums.is_in_bounds(run) {
        terminate!();
    }
    let mut sum = 0.0f32;
    for i in range_stepped(
        run * BAND * team + ABSOLUTE_POS % team,
        min(x.shape(), (run + 1) * BAND * team),
        team,
    ) {
        let value = f32::cast_from(x.read(i));
        sum += value * value;
    }
    let total = team_sum(sum, team);
    if ABSOLUTE_POS.is_multiple_of(team) {
        sums.write(run, total);
    }
}

impl ReduceKernels for CubeBackend {
    fn sum_columns(x: CubeTensor) -> CubeTensor {
        let [rows, columns] = x.meta.shape().dims();
        if rows == 1 && x.dtype == DType::F32 {
            return reshape(x, [columns].into());
        }
        let sums = empty(&x, [rows.div_ceil(BAND).max(1), columns], DType::F32);
        let grid = Grid::units(len(&sums), &[&x, &sums]);
        band_sums_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            view(&x),
            view(&sums),
            rows,
            columns,
            element(&x),
        );
        Self::sum_columns(sums)
    }

    fn sum_squares(x: CubeTensor) -> CubeTensor {
        let sums = empty(&x, [len(&x).div_ceil(BAND * team_size(&x.client)).max(1), 1], DType::F32);
        let grid = Grid::teams(len(&sums), &[&x]);
        run_squares_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            view(&x),
            view(&sums),
            grid.team,
            element(&x),
        );
        Self::sum_columns(sums)
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    CubeBackend::sum_columns(gpu.floats([8192, 768]));
    CubeBackend::sum_squares(gpu.floats([8192, 768]));
});
