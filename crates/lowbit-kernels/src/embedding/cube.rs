//! Tokens of one id are linked into a list, which the first of them adds up in order. That needs
//! neither atomics, whose sums differ from run to run, nor a sort.

use burn::backend::ops::FloatTensorOps;
use burn::tensor::{DType, Shape};

use super::EmbeddingKernels;
use crate::cube::*;

/// One team per token. Its link is twice the next token with its id, or twice the number of
/// tokens, plus 1 if none came before it.
#[cube(launch, address_type = "dynamic")]
fn link_kernel(
    ids: LinearView<'_, i32>,
    mut links: LinearViewMut<'_, u32>,
    #[comptime] team: usize,
) {
    let (token, tokens) = (ABSOLUTE_POS / team, ids.shape());
    if token >= tokens {
        terminate!();
    }
    let id = ids.read(token);
    // Counted from the end, the next token is a maximum.
    let mut from_end = 0u32;
    let mut earlier = 0u32;
    for other in range_stepped(ABSOLUTE_POS % team, tokens, team) {
        let same = ids.read(other) == id;
        from_end = max(from_end, select(same && other > token, (tokens - other) as u32, 0u32));
        earlier |= u32::cast_from(same && other < token);
    }
    let next = tokens as u32 - team_max::<u32>(from_end, team);
    let is_first = 1 - team_max::<u32>(earlier, team);
    if ABSOLUTE_POS.is_multiple_of(team) {
        links.write(token, 2 * next + is_first);
    }
}

/// One unit per vector of `grad`.
#[cube(launch, address_type = "dynamic")]
fn sum_lists_kernel<X: Float, N: Size>(
    grad: LinearView<'_, Vector<X, N>>,
    ids: LinearView<'_, i32>,
    links: LinearView<'_, u32>,
    mut table: LinearViewMut<'_, Vector<X, N>>,
    rows: usize,
    vectors: usize,
    #[define(X)] _type: ElemType,
) {
    if !grad.is_in_bounds(ABSOLUTE_POS) {
        terminate!();
    }
    let mut token = ABSOLUTE_POS / vectors;
    let (id, column) = (ids.read(token) as usize, ABSOLUTE_POS % vectors);
    if links.read(token) % 2 == 1 && id < rows {
        let mut sum = Floats::<N>::new(0.0f32);
        while token < ids.shape() {
            sum += widen(grad.read(token * vectors + column));
            token = links.read(token) as usize / 2;
        }
        table.write(id * vectors + column, Vector::cast_from(sum));
    }
}

impl EmbeddingKernels for CubeBackend {
    fn sum_by_id(grad: CubeTensor, ids: CubeTensor, table: Shape) -> CubeTensor {
        let table = Self::float_zeros(table, &grad.device, grad.dtype.into());
        add_up(&grad, &ids, &table);
        table
    }
}

fn add_up(grad: &CubeTensor, ids: &CubeTensor, table: &CubeTensor) {
    let links = empty_like(ids, DType::U32);
    let grid = Grid::teams(len(ids), &[ids]);
    let Grid { client, count, dim, address, team } = grid;
    link_kernel::launch(&client, count, dim, address, view(ids), view(&links), team);

    let ([rows, columns], width) = (table.meta.shape().dims(), vector_width(&[grad, table]));
    let grid = Grid::units(len(grad) / width, &[grad, table]);
    sum_lists_kernel::launch(
        &grid.client,
        grid.count,
        grid.dim,
        grid.address,
        width,
        view(grad),
        view(ids),
        view(&links),
        view(table),
        rows,
        columns / width,
        element(grad),
    );
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    add_up(&gpu.floats([8192, 768]), &gpu.tensor([8192], DType::I32), &gpu.floats([50304, 768]));
});
