//! A cube takes a row, so that few rows are in flight and the second pass finds its own in cache.

use burn::tensor::DType;

use super::{ABSENT, CrossEntropyKernels, SUMMARY};
use crate::cube::*;
use crate::special::{exp, ln};

/// The most warps in a cube. One warp must be able to reduce their results.
const MOST_TEAMS: usize = 32;
/// Below every logit, and finite, so that no difference is NaN.
const LOWEST: f32 = -1e38;

/// Merges the maxima, and the sums of e^(value − maximum), of a warp's units.
#[cube]
fn merge(max: f32, sum: f32, #[comptime] warp: usize) -> (f32, f32) {
    let largest = warp_max::<f32>(max, warp);
    (largest, warp_sum::<f32>(sum * exp(max - largest), warp))
}

/// e^(value − `max`) of each value.
#[cube]
fn powers<N: Size>(values: Floats<N>, max: f32) -> Floats<N> {
    let mut powers = values;
    #[unroll]
    for element in 0..N::value() {
        powers.insert(element, exp(values.extract(element) - max));
    }
    powers
}

/// A unit's place in the cube that takes one row.
#[derive(CubeType)]
struct Row {
    index: usize,
    unit: usize,
    vectors: usize,
    #[cube(comptime)]
    warp: usize,
    #[cube(comptime)]
    warps: usize,
}

#[cube]
impl Row {
    fn new(vectors: usize, #[comptime] warp: usize, #[comptime] warps: usize) -> Row {
        let units = comptime![warp * warps];
        Row { index: ABSOLUTE_POS / units, unit: ABSOLUTE_POS % units, vectors, warp, warps }
    }

    /// The largest logit, and the sum of e^(logit − largest).
    fn statistics<N: Size>(&self, logits: &LinearView<'_, Floats<N>>) -> (f32, f32) {
        let (unit, warp, warps) = (self.unit, comptime![self.warp], comptime![self.warps]);
        let mut largest = LOWEST.runtime();
        let mut running = 0.0f32;
        for column in range_stepped(unit, self.vectors, comptime![warp * warps]) {
            let values = logits.read(self.index * self.vectors + column);
            let mut top = largest;
            #[unroll]
            for element in 0..N::value() {
                top = max(top, values.extract(element));
            }
            running = running * exp(largest - top) + total(powers(values, top));
            largest = top;
        }
        let (mut max, mut sum) = merge(largest, running, warp);
        if comptime![warps > 1] {
            let mut results = Shared::<[f32]>::new_slice(comptime![2 * warps]);
            if unit.is_multiple_of(warp) {
                results[unit / warp] = max;
                results[warps + unit / warp] = sum;
            }
            sync_cube();
            let merged = merge(results[unit % warps], results[warps + unit % warps], warps);
            max = merged.0;
            sum = merged.1;
        }
        (max, sum)
    }

    /// `first` is the class of the row's first logit.
    #[allow(clippy::too_many_arguments)]
    fn write_gradient<O: Float, N: Size>(
        &self,
        logits: &LinearView<'_, Floats<N>>,
        grad: &mut LinearViewMut<'_, Vector<O, N>>,
        first: usize,
        target: usize,
        max: f32,
        sum: f32,
        gain: f32,
    ) {
        let (start, share) = (self.index * self.vectors, gain / sum);
        for step in range_stepped(self.unit, self.vectors, comptime![self.warp * self.warps]) {
            // From the end, which the first pass read last and the cache is likeliest to have.
            let column = self.vectors - 1 - step;
            let mut values = powers(logits.read(start + column), max);
            #[unroll]
            for element in 0..N::value() {
                let scaled = values.extract(element) * share;
                let hit = first + column * N::value() + element == target;
                values.insert(element, select(hit, scaled - gain, scaled));
            }
            grad.write(start + column, Vector::cast_from(values));
        }
    }

    fn logit<N: Size>(&self, logits: &LinearView<'_, Floats<N>>, column: usize) -> f32 {
        let values = logits.read(self.index * self.vectors + column / N::value());
        let mut logit = 0.0f32;
        #[unroll]
        for element in 0..N::value() {
            logit = select(column % N::value() == element, values.extract(element), logit);
        }
        logit
    }
}

#[cube(launch, address_type = "dynamic")]
fn cross_entropy_kernel<O: Float, N: Size>(
    logits: LinearView<'_, Floats<N>>,
    targets: LinearView<'_, i32>,
    mut losses: LinearViewMut<'_, f32>,
    mut grad: LinearViewMut<'_, Vector<O, N>>,
    vectors: usize,
    gain: f32,
    // An argument, since some shader languages have no NaN literal.
    nan: f32,
    #[comptime] warp: usize,
    #[comptime] warps: usize,
    #[define(O)] _type: ElemType,
) {
    let row = Row::new(vectors, warp, warps);
    if !targets.is_in_bounds(row.index) {
        terminate!();
    }
    let target = targets.read(row.index) as usize;
    let (max, sum) = row.statistics::<N>(&logits);
    row.write_gradient::<O, N>(&logits, &mut grad, 0usize, target, max, sum, gain);
    if row.unit == 0 {
        let mut loss = nan;
        if target < vectors * N::value() {
            loss = (max - row.logit::<N>(&logits, target)) + ln(sum);
        }
        losses.write(row.index, loss);
    }
}

#[cube(launch, address_type = "dynamic")]
fn summary_kernel<N: Size>(
    logits: LinearView<'_, Floats<N>>,
    targets: LinearView<'_, i32>,
    mut summaries: LinearViewMut<'_, f32>,
    vectors: usize,
    first: usize,
    #[comptime] warp: usize,
    #[comptime] warps: usize,
) {
    let row = Row::new(vectors, warp, warps);
    if !targets.is_in_bounds(row.index) {
        terminate!();
    }
    let (max, sum) = row.statistics::<N>(&logits);
    if row.unit == 0 {
        let target = targets.read(row.index) as usize;
        let mut logit = ABSENT.runtime();
        if target >= first && target < first + vectors * N::value() {
            logit = row.logit::<N>(&logits, target - first);
        }
        summaries.write(SUMMARY * row.index, max);
        summaries.write(SUMMARY * row.index + 1, sum);
        summaries.write(SUMMARY * row.index + 2, logit);
    }
}

#[cube(launch, address_type = "dynamic")]
fn merge_kernel(
    summaries: LinearView<'_, f32>,
    mut losses: LinearViewMut<'_, f32>,
    mut totals: LinearViewMut<'_, f32>,
    rows: usize,
    runs: usize,
    nan: f32,
) {
    if ABSOLUTE_POS < rows {
        let mut largest = LOWEST.runtime();
        let mut sum = 0.0f32;
        let mut logit = nan;
        for run in 0..runs {
            let at = SUMMARY * (run * rows + ABSOLUTE_POS);
            let top = max(largest, summaries.read(at));
            sum = sum * exp(largest - top) + summaries.read(at + 1) * exp(summaries.read(at) - top);
            largest = top;
            logit = select(summaries.read(at + 2) == ABSENT, logit, summaries.read(at + 2));
        }
        losses.write(ABSOLUTE_POS, (largest - logit) + ln(sum));
        totals.write(2 * ABSOLUTE_POS, largest);
        totals.write(2 * ABSOLUTE_POS + 1, sum);
    }
}

#[cube(launch, address_type = "dynamic")]
fn gradient_kernel<O: Float, N: Size>(
    logits: LinearView<'_, Floats<N>>,
    targets: LinearView<'_, i32>,
    totals: LinearView<'_, f32>,
    mut grad: LinearViewMut<'_, Vector<O, N>>,
    vectors: usize,
    first: usize,
    gains: LinearView<'_, f32>,
    #[comptime] warp: usize,
    #[comptime] warps: usize,
    #[define(O)] _type: ElemType,
) {
    let row = Row::new(vectors, warp, warps);
    if !targets.is_in_bounds(row.index) {
        terminate!();
    }
    let target = targets.read(row.index) as usize;
    let (largest, sum) = (totals.read(2 * row.index), totals.read(2 * row.index + 1));
    let gain = gains.read(row.index);
    row.write_gradient::<O, N>(&logits, &mut grad, first, target, largest, sum, gain);
}

/// A cube for each row of `logits`, with the width of a vector, a row's vectors and a cube's warps.
fn by_rows(logits: &CubeTensor, output: &CubeTensor) -> (Grid, [usize; 3]) {
    let (width, warp) = (vector_width(&[logits]), warp_size(&logits.client));
    let vectors = row_length(logits) / width;
    let units = logits.client.properties().hardware.max_units_per_cube as usize;
    // Shared memory crashes the software driver of Mesa 22.
    let room = if is_software(&logits.client) { 1 } else { units / warp };
    let warps = 1 << vectors.div_ceil(warp).min(room).clamp(1, warp.min(MOST_TEAMS)).ilog2();
    (Grid::cubes(logits.meta.shape()[0], warp * warps, &[logits, output]), [width, vectors, warps])
}

impl CrossEntropyKernels for CubeBackend {
    fn cross_entropy_rows(
        logits: CubeTensor,
        targets: CubeTensor,
        gain: f32,
        dtype: DType,
    ) -> (CubeTensor, CubeTensor) {
        let (losses, grad) = (empty_like(&targets, DType::F32), empty_like(&logits, dtype));
        let (grid, [width, vectors, warps]) = by_rows(&logits, &grad);
        launch!(cross_entropy_kernel[grid](
            width,
            view(&logits),
            view(&targets),
            view(&losses),
            view(&grad),
            vectors,
            gain,
            f32::NAN,
            grid.warp,
            warps,
            element(&grad),
        ));
        (losses, grad)
    }

    fn summarize_rows(logits: CubeTensor, targets: CubeTensor, first: usize) -> CubeTensor {
        let summaries = empty(&logits, [SUMMARY * len(&targets)], DType::F32);
        let (grid, [width, vectors, warps]) = by_rows(&logits, &summaries);
        launch!(summary_kernel[grid](
            width,
            view(&logits),
            view(&targets),
            view(&summaries),
            vectors,
            first,
            grid.warp,
            warps,
        ));
        summaries
    }

    fn merge_summaries(summaries: CubeTensor, rows: usize) -> (CubeTensor, CubeTensor) {
        let [losses, totals] = [rows, 2 * rows].map(|len| empty(&summaries, [len], DType::F32));
        let (grid, runs) = (Grid::units(rows, &[&summaries]), len(&summaries) / rows / SUMMARY);
        launch!(merge_kernel[grid](
            view(&summaries),
            view(&losses),
            view(&totals),
            rows,
            runs,
            f32::NAN
        ));
        (losses, totals)
    }

    fn gradient_rows(
        logits: CubeTensor,
        targets: CubeTensor,
        totals: CubeTensor,
        first: usize,
        gains: CubeTensor,
        dtype: DType,
    ) -> CubeTensor {
        let grad = empty_like(&logits, dtype);
        let (grid, [width, vectors, warps]) = by_rows(&logits, &grad);
        launch!(gradient_kernel[grid](
            width,
            view(&logits),
            view(&targets),
            view(&totals),
            view(&grad),
            vectors,
            first,
            view(&gains),
            grid.warp,
            warps,
            element(&grad),
        ));
        grad
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let (logits, targets) = (gpu.tensor([512, 50304], DType::F32), gpu.tensor([512], DType::I32));
    CubeBackend::cross_entropy_rows(logits.clone(), targets.clone(), 1.0, gpu.dtype);
    let summaries = CubeBackend::summarize_rows(logits.clone(), targets.clone(), 0);
    let (_, totals) = CubeBackend::merge_summaries(summaries, 512);
    CubeBackend::gradient_rows(
        logits,
        targets,
        totals,
        0,
        gpu.tensor([512], DType::F32),
        gpu.dtype,
    );
});
