use super::{ScoreTile, SoftmaxKernels};
use crate::attention::boundaries::Extents;
use crate::attention::reach::cube::{Sight, sight};
use crate::attention::scoring::cube::{Cap, cap};
use crate::cube::*;
use crate::random::cube::{Mask, mask};
use crate::special::exp;

#[derive(CubeLaunch, CubeType)]
struct Tile {
    scale: f32,
    cap: Cap,
    first_head: usize,
    first_key: usize,
    queries: usize,
    keys: usize,
    sight: Sight,
}

/// The scores of one query, which sees the keys from `first_key` to itself. Both count from the
/// tile's first key.
#[derive(CubeType)]
struct Row {
    start: usize,
    first_key: usize,
    query: usize,
    mask_row: usize,
    slope: f32,
}

#[cube]
impl Row {
    fn sees(&self, key: usize) -> bool {
        key >= self.first_key && key <= self.query
    }
}

#[cube]
impl Tile {
    fn row(&self, index: usize) -> Row {
        let head = self.first_head + index / self.queries;
        let query = self.keys - self.queries + index % self.queries;
        let place = self.first_key + query;
        Row {
            start: index * self.keys,
            first_key: self.sight.first_key(head, place) - self.first_key,
            query,
            mask_row: self.sight.mask_row(head, place),
            slope: self.sight.slope(head) / self.scale,
        }
    }

    fn capped(&self, scores: &LinearView<'_, f32>, row: &Row, key: usize) -> f32 {
        self.cap.apply(scores.read(row.start + key))
    }

    fn score(&self, scores: &LinearView<'_, f32>, row: &Row, key: usize) -> f32 {
        self.sight.faded(self.capped(scores, row, key), row.slope, row.query, key)
    }

    /// The softmax of one score, given its row's maximum and sum.
    fn weight(&self, score: f32, max: f32, sum: f32) -> f32 {
        exp((score - max) * self.scale) / sum
    }

    /// A row's largest score, and its sum of e^(scale · (score − largest)), in each unit.
    fn max_and_sum(
        &self,
        scores: &LinearView<'_, f32>,
        row: &Row,
        #[comptime] warp: usize,
    ) -> (f32, f32) {
        let first = row.first_key + ABSOLUTE_POS % warp;
        let mut largest = self.score(scores, row, row.query);
        for key in range_stepped(first, row.query + 1, warp) {
            let score = self.score(scores, row, key);
            largest = select(score > largest, score, largest);
        }
        let max = warp_max::<f32>(largest, warp);
        let mut sum = 0.0f32;
        for key in range_stepped(first, row.query + 1, warp) {
            sum += exp((self.score(scores, row, key) - max) * self.scale);
        }
        (max, warp_sum::<f32>(sum, warp))
    }
}

#[cube(launch, address_type = "dynamic")]
fn softmax_kernel<O: Float>(
    scores: LinearView<'_, f32>,
    mut weights: LinearViewMut<'_, O>,
    tile: Tile,
    mask: Mask,
    #[comptime] warp: usize,
    #[define(O)] _type: ElemType,
) {
    if !scores.is_in_bounds(ABSOLUTE_POS / warp * tile.keys) {
        terminate!();
    }
    let row = tile.row(ABSOLUTE_POS / warp);
    let (max, sum) = tile.max_and_sum(&scores, &row, warp);
    for key in range_stepped(ABSOLUTE_POS % warp, tile.keys, warp) {
        let mut weight = 0.0f32;
        if row.sees(key) {
            weight = tile.weight(tile.score(&scores, &row, key), max, sum);
        }
        weights.write(
            row.start + key,
            O::cast_from(mask.apply(row.mask_row, tile.first_key + key, weight)),
        );
    }
}

#[cube(launch, address_type = "dynamic")]
#[allow(
    clippy::collapsible_if,
    reason = "the outer condition is decided as the kernel is compiled"
)]
fn softmax_gradient_kernel<O: Float>(
    scores: LinearView<'_, f32>,
    grad: LinearView<'_, f32>,
    mut weights: LinearViewMut<'_, O>,
    mut grad_scores: LinearViewMut<'_, O>,
    tile: Tile,
    mask: Mask,
    #[comptime] warp: usize,
    #[define(O)] _type: ElemType,
) {
    // A spare warp must not read a boundary. Where there is none, testing this early spills on sm_90.
    if comptime![tile.sight.bounded] {
        if !scores.is_in_bounds(ABSOLUTE_POS / warp * tile.keys) {
            terminate!();
        }
    }
    let row = tile.row(ABSOLUTE_POS / warp);
    if !scores.is_in_bounds(row.start) {
        terminate!();
    }
    let (max, sum) = tile.max_and_sum(&scores, &row, warp);
    let mut dot = 0.0f32;
    for key in range_stepped(row.first_key + ABSOLUTE_POS % warp, row.query + 1, warp) {
        let weight = tile.weight(tile.score(&scores, &row, key), max, sum);
        dot += weight * mask.apply(row.mask_row, tile.first_key + key, grad.read(row.start + key));
    }
    let mean = warp_sum::<f32>(dot, warp);
    for key in range_stepped(ABSOLUTE_POS % warp, tile.keys, warp) {
        let mut weight = 0.0f32;
        let mut result = 0.0f32;
        if row.sees(key) {
            let capped = tile.capped(&scores, &row, key);
            weight = tile.weight(tile.sight.faded(capped, row.slope, row.query, key), max, sum);
            let kept = mask.apply(row.mask_row, tile.first_key + key, grad.read(row.start + key));
            result = tile.cap.chain(weight * (kept - mean) * tile.scale, capped);
        }
        weights.write(
            row.start + key,
            O::cast_from(mask.apply(row.mask_row, tile.first_key + key, weight)),
        );
        grad_scores.write(row.start + key, O::cast_from(result));
    }
}

fn layout(
    scores: &CubeTensor,
    extents: &Extents<CubeBackend>,
    tile: &ScoreTile,
) -> (Grid, TileLaunch) {
    let [samples, heads, queries, keys] = scores.meta.shape().dims();
    let grid = Grid::warps(samples * heads * queries, &[scores]);
    let sight = sight(tile.reach, extents, heads, tile.positions);
    let &ScoreTile { scoring, first_head, first_key, .. } = tile;
    let (scale, cap) = (scoring.scale, cap(scoring));
    (grid, TileLaunch::new(scale, cap, first_head, first_key, queries, keys, sight))
}

impl SoftmaxKernels for CubeBackend {
    fn causal_softmax(scores: CubeTensor, extents: Extents<Self>, tile: ScoreTile) -> CubeTensor {
        let weights = empty_like(&scores, tile.dtype);
        let (grid, layout) = layout(&scores, &extents, &tile);
        launch!(softmax_kernel[grid](
            view(&scores),
            view(&weights),
            layout,
            mask(tile.dropout),
            grid.warp,
            element(&weights),
        ));
        weights
    }

    fn causal_softmax_gradient(
        scores: CubeTensor,
        grad: CubeTensor,
        extents: Extents<Self>,
        tile: ScoreTile,
    ) -> (CubeTensor, CubeTensor) {
        let [weights, grad_scores] = [(); 2].map(|()| empty_like(&scores, tile.dtype));
        let (grid, layout) = layout(&scores, &extents, &tile);
        launch!(softmax_gradient_kernel[grid](
            view(&scores),
            view(&grad),
            view(&weights),
            view(&grad_scores),
            layout,
            mask(tile.dropout),
            grid.warp,
            element(&weights),
        ));
        (weights, grad_scores)
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let scores = || gpu.tensor([4, 12, 128, 2048], DType::F32);
    for (probability, window) in [(0.0, None), (0.1, Some(256))] {
        let reach = crate::Reach { window, alibi: window.is_some(), ..Default::default() };
        let dropout = crate::Dropout::new(probability, crate::RandomKey::new(0));
        let scoring = crate::Scoring { scale: 0.125, cap: window.map(|_| 50.0) };
        let tile = ScoreTile::new(scoring, 2048, reach, dropout, gpu.dtype);
        let extents = || match window {
            None => Extents::WholeSamples,
            Some(_) => Extents::Examples(gpu.tensor([2 * 4 * 2048], DType::I32)),
        };
        CubeBackend::causal_softmax(scores(), extents(), tile);
        CubeBackend::causal_softmax_gradient(scores(), scores(), extents(), tile);
    }
});
