use burn::tensor::DType;

use super::mean::{Averaging, AveragingLaunch, advanced, denominator};
use super::{BAND, FactoredKernels};
use crate::cube::*;
use crate::optimizer::cube::gate::through;
use crate::optional::Optional;

/// One warp per row.
#[cube(launch, address_type = "dynamic")]
fn row_squares_kernel<X: Float, N: Size>(
    x: LinearView<'_, Vector<X, N>>,
    mut sums: LinearViewMut<'_, f32>,
    vectors: usize,
    #[comptime] warp: usize,
    #[define(X)] _type: ElemType,
) {
    let row = ABSOLUTE_POS / warp;
    if !sums.is_in_bounds(row) {
        terminate!();
    }
    let mut sum = 0.0f32;
    for vector in range_stepped(ABSOLUTE_POS % warp, vectors, warp) {
        let values = widen(x.read(row * vectors + vector));
        sum += total(values * values);
    }
    let whole = warp_sum::<f32>(sum, warp);
    if ABSOLUTE_POS.is_multiple_of(warp) {
        sums.write(row, whole);
    }
}

/// One unit per vector of each band, so that neighbouring units read neighbouring elements.
#[cube(launch, address_type = "dynamic")]
fn band_squares_kernel<X: Float, N: Size>(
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
        let values = widen(x.read(row * vectors + ABSOLUTE_POS % vectors));
        sum += values * values;
    }
    sums.write(ABSOLUTE_POS, sum);
}

/// One unit per mean. Each works out the last for itself, so the new ones cannot replace the old.
#[cube(launch, address_type = "dynamic")]
fn advance_marginals_kernel(
    old: LinearView<'_, f32>,
    rows: LinearView<'_, f32>,
    columns: LinearView<'_, f32>,
    all: LinearView<'_, f32>,
    gate: ComptimeOption<Box<[f32]>>,
    mut new: LinearViewMut<'_, f32>,
    mut gains: LinearViewMut<'_, f32>,
    k: Averaging,
) {
    let (place, height, width) = (ABSOLUTE_POS, rows.shape(), columns.shape());
    if !old.is_in_bounds(place) {
        terminate!();
    }
    let (factor, is_shut) = through(&gate, k.gradient);
    let count = f32::cast_from(height) * f32::cast_from(width);
    let of_all = advanced(&k, old.read(height + width), all.read(0), count, factor);
    let mut mean = of_all;
    if place < height {
        mean = advanced(&k, old.read(place), rows.read(place), f32::cast_from(width), factor);
    } else if place < height + width {
        let sum = columns.read(place - height);
        mean = advanced(&k, old.read(place), sum, f32::cast_from(height), factor);
    }
    new.write(place, select(is_shut, old.read(place), mean));
    let numerator = select(place < height, factor, denominator(&k, of_all));
    gains.write(place, numerator / denominator(&k, mean));
}

#[cube(launch, address_type = "dynamic")]
fn apply_gains_kernel<X: Float, N: Size>(
    mut x: LinearViewMut<'_, Vector<X, N>>,
    gains: LinearView<'_, f32>,
    rows: usize,
    vectors: usize,
    bound: f32,
    #[define(X)] _type: ElemType,
) {
    if !x.is_in_bounds(ABSOLUTE_POS) {
        terminate!();
    }
    let (of_row, first) = (gains.read(ABSOLUTE_POS / vectors), ABSOLUTE_POS % vectors * N::value());
    let mut values = widen(x.as_read().read(ABSOLUTE_POS));
    #[unroll]
    for element in 0..N::value() {
        let value = values.extract(element) * of_row * gains.read(rows + first + element);
        values.insert(element, clamp(value, -bound, bound));
    }
    x.write(ABSOLUTE_POS, Vector::cast_from(values));
}

impl FactoredKernels for CubeBackend {
    fn square_marginals(x: CubeTensor) -> (CubeTensor, CubeTensor) {
        let ([rows, columns], width) = (x.meta.shape().dims(), vector_width(&[&x]));
        let (of_rows, vectors) = (empty(&x, [rows], DType::F32), columns / width);
        let grid = Grid::warps(rows, &[&x]);
        launch!(row_squares_kernel[grid](
            width,
            view(&x),
            view(&of_rows),
            vectors,
            grid.warp,
            element(&x)
        ));
        let of_bands = empty(&x, [rows.div_ceil(BAND), columns], DType::F32);
        let grid = Grid::units(len(&of_bands) / width, &[&x]);
        launch!(band_squares_kernel[grid](
            width,
            view(&x),
            view(&of_bands),
            rows,
            vectors,
            element(&x)
        ));
        (of_rows, of_bands)
    }

    fn advance_marginals(
        old: CubeTensor,
        rows: CubeTensor,
        columns: CubeTensor,
        total: CubeTensor,
        gate: Optional<Self>,
        k: Averaging,
    ) -> (CubeTensor, CubeTensor) {
        let [new, gains] = [(); 2].map(|()| empty_like(&old, DType::F32));
        launch!(advance_marginals_kernel[Grid::units(len(&old), &[&old])](
            view(&old),
            view(&rows),
            view(&columns),
            view(&total),
            gate.get().as_ref().map(buffer).into(),
            view(&new),
            view(&gains),
            AveragingLaunch::new(k.gradient, k.keep, k.gain, k.unbias, k.epsilon),
        ));
        (new, gains)
    }

    fn apply_gains(x: CubeTensor, gains: CubeTensor, bound: f32) -> CubeTensor {
        let x = exclusive(x);
        let ([rows, columns], width) = (x.meta.shape().dims(), vector_width(&[&x]));
        launch!(apply_gains_kernel[Grid::units(len(&x) / width, &[&x])](
            width,
            view(&x),
            view(&gains),
            rows,
            columns / width,
            bound,
            element(&x),
        ));
        x
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let vector = |len: usize| gpu.tensor([len], DType::F32);
    let k = Averaging::new(lowbit_spec::rules::AdamWConfig::new(), 1.0, 1);
    let (rows, _) = CubeBackend::square_marginals(gpu.floats([3072, 768]));
    let gate = Optional::Present(vector(1));
    let (_, gains) =
        CubeBackend::advance_marginals(vector(3841), rows, vector(768), vector(1), gate, k);
    CubeBackend::apply_gains(gpu.floats([3072, 768]), gains, 1.0);
});
