//! The tokens are sorted by id, and the first of each id adds up its run in order. Atomics would be
//! shorter, but their sums differ from run to run.

use burn::backend::ops::FloatTensorOps;
use burn::tensor::{DType, Shape};

use super::EmbeddingKernels;
use crate::cube::*;

/// Sorted runs that a pass merges into one. Three passes sort 32,768 tokens.
const FAN_IN: usize = 32;
/// Sorted tokens that are added up beforehand if all have one id, so that no unit walks through every
/// comma of a batch.
const SPAN: usize = 64;

/// The tokens in the order so far.
#[derive(CubeLaunch, CubeType)]
struct Order {
    ids: Box<[i32]>,
    /// The token in each slot. Before the first pass, each is in its own.
    tokens: ComptimeOption<Box<[u32]>>,
    len: usize,
}

#[cube]
impl Order {
    fn token(&self, slot: usize) -> usize {
        #[comptime]
        match &self.tokens {
            ComptimeOption::Some(tokens) => tokens[slot] as usize,
            ComptimeOption::None => slot,
        }
    }

    /// Whether a span starts at `slot`, and has one id.
    fn is_uniform_span(&self, slot: usize) -> bool {
        let last = self.ids[min(slot + SPAN, self.len) - 1];
        slot.is_multiple_of(SPAN) && slot + SPAN <= self.len && last == self.ids[slot]
    }
}

/// One warp per slot. It counts what comes before its token in each of the runs that merge.
#[cube(launch, address_type = "dynamic")]
fn merge_kernel(
    order: Order,
    ids: &mut [i32],
    tokens: &mut [u32],
    run: usize,
    #[comptime] warp: usize,
) {
    let slot = ABSOLUTE_POS / warp;
    if slot >= order.len {
        terminate!();
    }
    let (id, first_run) = (order.ids[slot], slot / run / FAN_IN * FAN_IN);
    let mut before = 0u32;
    for other in range_stepped(ABSOLUTE_POS % warp, FAN_IN, warp) {
        let start = min((first_run + other) * run, order.len);
        let mut low = start;
        let mut high = min(start + run, order.len);
        while low < high {
            let middle = (low + high) / 2;
            let other_id = order.ids[middle];
            let is_before = other_id < id || (other_id == id && middle < slot);
            low = select(is_before, middle + 1, low);
            high = select(is_before, high, middle);
        }
        before += (low - start) as u32;
    }
    let place = first_run * run + warp_sum::<u32>(before, warp) as usize;
    if ABSOLUTE_POS.is_multiple_of(warp) {
        ids[place] = id;
        tokens[place] = order.token(slot) as u32;
    }
}

/// One unit per vector of each span's sum.
#[cube(launch, address_type = "dynamic")]
fn sum_spans_kernel<X: Float, N: Size>(
    grad: LinearView<'_, Vector<X, N>>,
    order: Order,
    sums: &mut [Floats<N>],
    vectors: usize,
    #[define(X)] _type: ElemType,
) {
    let (first, column) = (ABSOLUTE_POS / vectors * SPAN, ABSOLUTE_POS % vectors);
    if first >= order.len {
        terminate!();
    }
    if order.is_uniform_span(first) {
        let mut sum = Floats::<N>::new(0.0f32);
        for slot in first..first + SPAN {
            sum += widen(grad.read(order.token(slot) * vectors + column));
        }
        sums[ABSOLUTE_POS] = sum;
    }
}

/// One unit per vector of `grad`.
#[cube(launch, address_type = "dynamic")]
fn sum_runs_kernel<X: Float, N: Size>(
    grad: LinearView<'_, Vector<X, N>>,
    order: Order,
    span_sums: &[Floats<N>],
    mut table: LinearViewMut<'_, Vector<X, N>>,
    rows: usize,
    vectors: usize,
    #[define(X)] _type: ElemType,
) {
    let (first, column) = (ABSOLUTE_POS / vectors, ABSOLUTE_POS % vectors);
    if first >= order.len {
        terminate!();
    }
    let id = order.ids[first];
    let is_first = first == 0 || order.ids[max(first, 1) - 1] != id;
    if is_first && (id as usize) < rows {
        let mut sum = Floats::<N>::new(0.0f32);
        let mut slot = first;
        while slot < order.len && order.ids[min(slot, order.len - 1)] == id {
            if order.is_uniform_span(slot) {
                sum += span_sums[slot / SPAN * vectors + column];
                slot += SPAN;
            } else {
                sum += widen(grad.read(order.token(slot) * vectors + column));
                slot += 1;
            }
        }
        table.write(id as usize * vectors + column, Vector::cast_from(sum));
    }
}

impl EmbeddingKernels for CubeBackend {
    fn sum_by_id(grad: CubeTensor, ids: CubeTensor, table: Shape) -> CubeTensor {
        let table = Self::float_zeros(table, &grad.device, grad.dtype.into());
        add_up(&grad, ids, &table);
        table
    }
}

fn order(ids: &CubeTensor, tokens: Option<&CubeTensor>) -> OrderLaunch {
    OrderLaunch::new(buffer(ids), tokens.map(buffer).into(), len(ids))
}

/// The ids in order, and their tokens. Those of one id keep their own order.
fn sort(ids: CubeTensor) -> (CubeTensor, Option<CubeTensor>) {
    let (mut ids, mut tokens, mut run) = (dense(ids), None, 1);
    while run < len(&ids) {
        let [to_ids, to_tokens] = [DType::I32, DType::U32].map(|dtype| empty_like(&ids, dtype));
        let (grid, order) = (Grid::warps(len(&ids), &[&ids]), order(&ids, tokens.as_ref()));
        launch!(merge_kernel[grid](order, buffer(&to_ids), buffer(&to_tokens), run, grid.warp));
        (ids, tokens, run) = (to_ids, Some(to_tokens), run * FAN_IN);
    }
    (ids, tokens)
}

fn add_up(grad: &CubeTensor, ids: CubeTensor, table: &CubeTensor) {
    let ([rows, columns], width) = (table.meta.shape().dims(), vector_width(&[grad, table]));
    let (ids, tokens) = sort(ids);
    let span_sums = empty(grad, [len(&ids).div_ceil(SPAN) * columns], DType::F32);
    let grid = Grid::units(len(&span_sums) / width, &[grad]);
    launch!(sum_spans_kernel[grid](
        width,
        view(grad),
        order(&ids, tokens.as_ref()),
        buffer(&span_sums),
        columns / width,
        element(grad),
    ));
    let grid = Grid::units(len(grad) / width, &[grad, table]);
    launch!(sum_runs_kernel[grid](
        width,
        view(grad),
        order(&ids, tokens.as_ref()),
        buffer(&span_sums),
        view(table),
        rows,
        columns / width,
        element(grad),
    ));
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    add_up(&gpu.floats([8192, 768]), gpu.tensor([8192], DType::I32), &gpu.floats([50304, 768]));
});
