use super::{ScoreTile, SoftmaxKernels};
use crate::cube::*;
use crate::random::cube::{Mask, mask};

#[derive(CubeLaunch, CubeType)]
struct Tile {
    scale: f32,
    first_head: usize,
    positions: usize,
    queries: usize,
    keys: usize,
}

#[cube]
impl Tile {
    /// The softmax of one score, given its row's maximum and sum.
    fn weight(&self, score: f32, max: f32, sum: f32) -> f32 {
        f32::exp((score - max) * self.scale) / sum
    }

    /// How many keys a row may see, and its row in the dropout mask.
    fn query(&self, row: usize) -> (usize, usize) {
        let position = self.keys - self.queries + row % self.queries;
        (position + 1, (self.first_head + row / self.queries) * self.positions + position)
    }
}

/// For the `count` values from `start` on: their maximum, and the sum of
/// e^(scale · (value - maximum)), in each unit of the team.
#[cube]
fn max_and_exp_sum(
    values: &LinearView<'_, f32>,
    start: usize,
    count: usize,
    scale: f32,
    #[comptime] team: usize,
) -> (f32, f32) {
    let mut largest = values.read(start);
    for i in range_stepped(ABSOLUTE_POS % team, count, team) {
        let value = values.read(start + i);
        largest = select(value > largest, value, largest);
    }
    let max = team_max::<f32>(largest, team);
    let mut sum = 0.0f32;
    for i in range_stepped(ABSOLUTE_POS % team, count, team) {
        sum += f32::exp((values.read(start + i) - max) * scale);
    }
    (max, team_sum(sum, team))
}

#[cube(launch, address_type = "dynamic")]
fn softmax_kernel<O: Float>(
    scores: LinearView<'_, f32>,
    mut weights: LinearViewMut<'_, O>,
    tile: Tile,
    mask: Mask,
    #[comptime] team: usize,
    #[define(O)] _type: ElemType,
) {
    let row = ABSOLUTE_POS / team;
    let start = row * tile.keys;
    if !scores.is_in_bounds(start) {
        terminate!();
    }
    let (visible, mask_row) = tile.query(row);
    let (max, sum) = max_and_exp_sum(&scores, start, visible, tile.scale, team);
    for key in range_stepped(ABSOLUTE_POS % team, tile.keys, team) {
        let mut weight = 0.0f32;
        if key < visible {
            weight = tile.weight(scores.read(start + key), max, sum);
        }
        weights.write(start + key, O::cast_from(mask.apply(mask_row, key, weight)));
    }
}

#[cube(launch, address_type = "dynamic")]
fn softmax_gradient_kernel<O: Float>(
    scores: LinearView<'_, f32>,
    grad: LinearView<'_, f32>,
    mut weights: LinearViewMut<'_, O>,
    mut grad_scores: LinearViewMut<'_, O>,
    tile: Tile,
    mask: Mask,
    #[comptime] team: usize,
    #[define(O)] _type: ElemType,
) {
    let row = ABSOLUTE_POS / team;
    let start = row * tile.keys;
    if !scores.is_in_bounds(start) {
        terminate!();
    }
    let (visible, mask_row) = tile.query(row);
    let (max, sum) = max_and_exp_sum(&scores, start, visible, tile.scale, team);
    let mut dot = 0.0f32;
    for key in range_stepped(ABSOLUTE_POS % team, visible, team) {
        let weight = tile.weight(scores.read(start + key), max, sum);
        dot += weight * mask.apply(mask_row, key, grad.read(start + key));
    }
    let mean = team_sum(dot, team);
    for key in range_stepped(ABSOLUTE_POS % team, tile.keys, team) {
        let mut weight = 0.0f32;
        let mut result = 0.0f32;
        if key < visible {
            weight = tile.weight(scores.read(start + key), max, sum);
            result =
                weight * (mask.apply(mask_row, key, grad.read(start + key)) - mean) * tile.scale;
        }
        weights.write(start + key, O::cast_from(mask.apply(mask_row, key, weight)));
        grad_scores.write(start + key, O::cast_from(result));
    }
}

fn layout(scores: &CubeTensor, tile: &ScoreTile) -> (Grid, TileLaunch) {
    let [samples, heads, queries, keys] = scores.meta.shape().dims();
    let grid = Grid::teams(samples * heads * queries, &[scores]);
    (grid, TileLaunch::new(tile.scale, tile.first_head, tile.positions, queries, keys))
}

impl SoftmaxKernels for CubeBackend {
    fn causal_softmax(scores: CubeTensor, tile: ScoreTile) -> CubeTensor {
        let weights = empty_like(&scores, tile.dtype);
        let (grid, layout) = layout(&scores, &tile);
        softmax_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            view(&scores),
            view(&weights),
            layout,
            mask(tile.dropout),
            grid.team,
            element(&weights),
        );
        weights
    }

    fn causal_softmax_gradient(
        scores: CubeTensor,
        grad: CubeTensor,
        tile: ScoreTile,
    ) -> (CubeTensor, CubeTensor) {
        let [weights, grad_scores] = [(); 2].map(|()| empty_like(&scores, tile.dtype));
        let (grid, layout) = layout(&scores, &tile);
        softmax_gradient_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            view(&scores),
            view(&grad),
            view(&weights),
            view(&grad_scores),
            layout,
            mask(tile.dropout),
            grid.team,
            element(&weights),
        );
        (weights, grad_scores)
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let scores = || gpu.tensor([4, 12, 128, 2048], DType::F32);
    for probability in [0.0, 0.1] {
        let dropout = crate::Dropout::new(probability, crate::RandomKey::new(0));
        let tile =
            ScoreTile { scale: 0.125, dropout, first_head: 0, positions: 2048, dtype: gpu.dtype };
        CubeBackend::causal_softmax(scores(), tile);
        CubeBackend::causal_softmax_gradient(scores(), scores(), tile);
    }
});
