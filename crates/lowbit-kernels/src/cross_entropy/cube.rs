//! A cube takes a row, so that few rows are in flight and the second pass finds its own in cache.

use burn::tensor::DType;

use super::CrossEntropyKernels;
use crate::cube::*;
use crate::special::exp;

/// The most teams in a cube. One team must be able to reduce their results.
const MOST_TEAMS: usize = 32;
/// Below every logit, and finite, so that no difference is NaN.
const LOWEST: f32 = -1e38;

/// Merges the maxima, and the sums of e^(value − maximum), of a team's units.
#[cube]
fn merge(max: f32, sum: f32, #[comptime] team: usize) -> (f32, f32) {
    let largest = team_max::<f32>(max, team);
    (largest, team_sum(sum * exp(max - largest), team))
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
    #[comptime] team: usize,
    #[comptime] teams: usize,
    #[define(O)] _type: ElemType,
) {
    let units = comptime![team * teams];
    let (row, unit) = (ABSOLUTE_POS / units, ABSOLUTE_POS % units);
    if !targets.is_in_bounds(row) {
        terminate!();
    }
    let (start, target) = (row * vectors, targets.read(row) as usize);

    let mut largest = LOWEST.runtime();
    let mut running = 0.0f32;
    for column in range_stepped(unit, vectors, units) {
        let values = logits.read(start + column);
        let mut top = largest;
        #[unroll]
        for element in 0..N::value() {
            top = max(top, values.extract(element));
        }
        running = running * exp(largest - top) + total(powers(values, top));
        largest = top;
    }
    let (mut max, mut sum) = merge(largest, running, team);
    if comptime![teams > 1] {
        let mut results = Shared::<[f32]>::new_slice(comptime![2 * teams]);
        if unit.is_multiple_of(team) {
            results[unit / team] = max;
            results[teams + unit / team] = sum;
        }
        sync_cube();
        let merged = merge(results[unit % teams], results[teams + unit % teams], teams);
        max = merged.0;
        sum = merged.1;
    }

    let share = gain / sum;
    for column in range_stepped(unit, vectors, units) {
        let mut values = powers(logits.read(start + column), max);
        #[unroll]
        for element in 0..N::value() {
            let (scaled, hit) =
                (values.extract(element) * share, column * N::value() + element == target);
            values.insert(element, select(hit, scaled - gain, scaled));
        }
        grad.write(start + column, Vector::cast_from(values));
    }
    if unit == 0 {
        let mut loss = nan;
        if target < vectors * N::value() {
            let values = logits.read(start + target / N::value());
            let mut logit = 0.0f32;
            #[unroll]
            for element in 0..N::value() {
                logit = select(target % N::value() == element, values.extract(element), logit);
            }
            loss = (max - logit) + f32::ln(sum);
        }
        losses.write(row, loss);
    }
}

impl CrossEntropyKernels for CubeBackend {
    fn cross_entropy_rows(
        logits: CubeTensor,
        targets: CubeTensor,
        gain: f32,
        dtype: DType,
    ) -> (CubeTensor, CubeTensor) {
        let (losses, grad) = (empty_like(&targets, DType::F32), empty_like(&logits, dtype));
        let (width, team) = (vector_width(&[&logits]), team_size(&logits.client));
        let vectors = row_length(&logits) / width;
        let units = logits.client.properties().hardware.max_units_per_cube as usize;
        let room = if has_shared_memory(&logits.client) { units / team } else { 1 };
        let teams = 1 << vectors.div_ceil(team).min(room).clamp(1, team.min(MOST_TEAMS)).ilog2();
        let grid = Grid::cubes(len(&targets), team * teams, &[&logits, &grad]);
        cross_entropy_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            width,
            view(&logits),
            view(&targets),
            view(&losses),
            view(&grad),
            vectors,
            gain,
            f32::NAN,
            team,
            teams,
            element(&grad),
        );
        (losses, grad)
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let (logits, targets) = (gpu.tensor([512, 50304], DType::F32), gpu.tensor([512], DType::I32));
    CubeBackend::cross_entropy_rows(logits, targets, 1.0, gpu.dtype);
});
