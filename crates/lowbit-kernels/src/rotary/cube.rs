use super::RotaryKernels;
use crate::Heads;
use crate::cube::*;

/// One unit per vector: it reads its partner too, and writes only itself. Sizes count vectors.
#[cube(launch, address_type = "dynamic")]
fn rotate_kernel<X: Float, N: Size>(
    qkv: LinearView<'_, Vector<X, N>>,
    table: LinearView<'_, Floats<N>>,
    mut output: LinearViewMut<'_, Vector<X, N>>,
    direction: f32,
    positions: usize,
    #[comptime] heads: Heads,
    #[comptime] pairs: usize,
    #[define(X)] _type: ElemType,
) {
    if !output.is_in_bounds(ABSOLUTE_POS) {
        terminate!();
    }
    let (size, width) = (comptime![heads.size()], comptime![heads.width()]);
    let (column, dimension) = (ABSOLUTE_POS % width, ABSOLUTE_POS % size);
    let first_value = comptime![heads.columns(0)[2]];
    let is_value =
        column >= first_value && (column - first_value) % comptime![heads.pitch()] < size;
    let mut values = widen(qkv.read(ABSOLUTE_POS));
    if !is_value && dimension < 2 * pairs {
        let position = ABSOLUTE_POS / width % positions;
        let entry = position * 2 * pairs + dimension % pairs;
        let leads = dimension < pairs;
        let partner = widen(qkv.read(select(leads, ABSOLUTE_POS + pairs, ABSOLUTE_POS - pairs)));
        let sin = table.read(entry + pairs) * Vector::new(select(leads, -direction, direction));
        values = values * table.read(entry) + partner * sin;
    }
    output.write(ABSOLUTE_POS, Vector::cast_from(values));
}

impl RotaryKernels for CubeBackend {
    fn rotate(qkv: CubeTensor, table: CubeTensor, heads: Heads, direction: f32) -> CubeTensor {
        let (positions, pairs) = (qkv.meta.shape()[1], row_length(&table) / 2);
        let width =
            vector_width(&[&qkv, &table]).min(alignment(pairs)).min(alignment(heads.size()));
        let output = empty_like(&qkv, qkv.dtype);
        let grid = Grid::units(len(&qkv) / width, &[&qkv, &output]);
        launch!(rotate_kernel[grid](
            width,
            view(&qkv),
            view(&table),
            view(&output),
            direction,
            positions,
            Heads::new(heads.queries(), heads.keys(), heads.size() / width),
            pairs / width,
            element(&qkv),
        ));
        output
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let table = gpu.tensor([2048, 16], DType::F32);
    for heads in gpu.share([12, 4]).map(|keys| Heads::new(12, keys, 64)) {
        CubeBackend::rotate(gpu.floats([4, 2048, heads.width()]), table.clone(), heads, 1.0);
    }
});
