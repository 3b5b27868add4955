use super::{RotaryKernels, Turn};
use crate::Heads;
use crate::cube::*;

/// One unit for each two vectors that turn together, in place. Sizes count vectors. The heads of queries and
/// then those of keys are turned, from number `first_head` on.
#[cube(launch, address_type = "dynamic")]
fn rotate_kernel<X: Float, N: Size>(
    mut qkv: LinearViewMut<'_, Vector<X, N>>,
    table: LinearView<'_, Floats<N>>,
    direction: f32,
    positions: usize,
    #[comptime] heads: Heads,
    #[comptime] first_head: usize,
    #[comptime] pairs: usize,
    #[define(X)] _type: ElemType,
) {
    let (queries, pitch) = (comptime![heads.queries()], comptime![heads.pitch()]);
    let turned = comptime![heads.queries() + heads.keys() - first_head];
    let (token, pair) = (ABSOLUTE_POS / pairs / turned, ABSOLUTE_POS % pairs);
    let head = ABSOLUTE_POS / pairs % turned + first_head;
    let start = token * comptime![heads.width()];
    if !qkv.is_in_bounds(start) {
        terminate!();
    }
    let mut at = start + head * pitch + pair;
    if head >= queries {
        at = at + comptime![heads.columns(0)[1]] - comptime![queries * pitch];
    }
    let entry = token % positions * 2 * pairs + pair;
    let (cos, sin) = (table.read(entry), table.read(entry + pairs) * Vector::new(direction));
    let (first, second) = (widen(qkv.read(at)), widen(qkv.read(at + pairs)));
    qkv.write(at, Vector::cast_from(first * cos - second * sin));
    qkv.write(at + pairs, Vector::cast_from(second * cos + first * sin));
}

impl RotaryKernels for CubeBackend {
    fn rotate(qkv: CubeTensor, table: CubeTensor, heads: Heads, turn: Turn) -> CubeTensor {
        rotate_from(0, qkv, table, heads, turn)
    }
}

/// Leaves the queries as they are.
pub fn rotate_keys(qkv: CubeTensor, table: CubeTensor, heads: Heads, period: usize) -> CubeTensor {
    rotate_from(heads.queries(), qkv, table, heads, Turn { direction: 1.0, period })
}

fn rotate_from(
    first_head: usize,
    qkv: CubeTensor,
    table: CubeTensor,
    heads: Heads,
    turn: Turn,
) -> CubeTensor {
    let (qkv, pairs) = (exclusive(qkv), row_length(&table) / 2);
    let width = vector_width(&[&qkv, &table]).min(alignment(pairs)).min(alignment(heads.size()));
    let turned = len(&qkv) / heads.width() * (heads.queries() + heads.keys() - first_head);
    let grid = Grid::units(turned * pairs / width, &[&qkv]);
    launch!(rotate_kernel[grid](
        width,
        view(&qkv),
        view(&table),
        turn.direction,
        turn.period,
        Heads::new(heads.queries(), heads.keys(), heads.size() / width),
        first_head,
        pairs / width,
        element(&qkv),
    ));
    qkv
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let table = gpu.tensor([2048, 16], DType::F32);
    for heads in gpu.share([12, 4]).map(|keys| Heads::new(12, keys, 64)) {
        let turn = Turn { direction: 1.0, period: 2048 };
        CubeBackend::rotate(gpu.floats([4, 2048, heads.width()]), table.clone(), heads, turn);
    }
});
