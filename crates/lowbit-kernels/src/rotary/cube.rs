use super::RotaryKernels;
use crate::cube::*;

/// One unit per vector: it reads its partner too, and writes only itself. Sizes count vectors.
#[cube(launch, address_type = "dynamic")]
fn rotate_kernel<X: Float, N: Size>(
    qkv: LinearView<'_, Vector<X, N>>,
    table: LinearView<'_, Floats<N>>,
    mut output: LinearViewMut<'_, Vector<X, N>>,
    direction: f32,
    positions: usize,
    #[comptime] heads: usize,
    #[comptime] head_size: usize,
    #[comptime] pairs: usize,
    #[define(X)] _type: ElemType,
) {
    if !output.is_in_bounds(ABSOLUTE_POS) {
        terminate!();
    }
    let dimension = ABSOLUTE_POS % head_size;
    let is_value = ABSOLUTE_POS / head_size % 3 == 2;
    let mut values = widen(qkv.read(ABSOLUTE_POS));
    if !is_value && dimension < 2 * pairs {
        let position = ABSOLUTE_POS / (3 * head_size * heads) % positions;
        let entry = position * 2 * pairs + dimension % pairs;
        let leads = dimension < pairs;
        let partner = widen(qkv.read(select(leads, ABSOLUTE_POS + pairs, ABSOLUTE_POS - pairs)));
        let sin = table.read(entry + pairs) * Vector::new(select(leads, -direction, direction));
        values = values * table.read(entry) + partner * sin;
    }
    output.write(ABSOLUTE_POS, Vector::cast_from(values));
}

impl RotaryKernels for CubeBackend {
    fn rotate(qkv: CubeTensor, table: CubeTensor, direction: f32) -> CubeTensor {
        let [_, positions, heads, triple] = qkv.meta.shape().dims();
        let (head_size, pairs) = (triple / 3, row_length(&table) / 2);
        let width = vector_width(&[&qkv, &table]).min(alignment(pairs));
        let output = empty_like(&qkv, qkv.dtype);
        let grid = Grid::units(len(&qkv) / width, &[&qkv, &output]);
        launch!(rotate_kernel[grid](
            width,
            view(&qkv),
            view(&table),
            view(&output),
            direction,
            positions,
            heads,
            head_size / width,
            pairs / width,
            element(&qkv),
        ));
        output
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let table = gpu.tensor([2048, 16], DType::F32);
    CubeBackend::rotate(gpu.floats([4, 2048, 12, 3 * 64]), table, 1.0);
});
