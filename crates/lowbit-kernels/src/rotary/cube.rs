use super::RotaryKernels;
use crate::cube::*;

/// One unit per element: it reads its partner too, and writes only itself.
#[cube(launch, address_type = "dynamic")]
fn rotate_kernel<X: Float>(
    qkv: LinearView<'_, X>,
    table: LinearView<'_, f32>,
    mut output: LinearViewMut<'_, X>,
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
    let mut value = f32::cast_from(qkv.read(ABSOLUTE_POS));
    if !is_value && dimension < 2 * pairs {
        let position = ABSOLUTE_POS / (3 * head_size * heads) % positions;
        let entry = position * 2 * pairs + dimension % pairs;
        let (cos, sin) = (table.read(entry), table.read(entry + pairs) * direction);
        if dimension < pairs {
            value = value * cos - f32::cast_from(qkv.read(ABSOLUTE_POS + pairs)) * sin;
        } else {
            value = value * cos + f32::cast_from(qkv.read(ABSOLUTE_POS - pairs)) * sin;
        }
    }
    output.write(ABSOLUTE_POS, X::cast_from(value));
}

impl RotaryKernels for CubeBackend {
    fn rotate(qkv: CubeTensor, table: CubeTensor, direction: f32) -> CubeTensor {
        let [_, positions, heads, width] = qkv.meta.shape().dims();
        let output = empty_like(&qkv, qkv.dtype);
        let grid = Grid::units(len(&qkv), &[&qkv, &output]);
        rotate_kernel::launch(
            &grid.client,
            grid.count,
            grid.dim,
            grid.address,
            view(&qkv),
            view(&table),
            view(&output),
            direction,
            positions,
            heads,
            width / 3,
            row_length(&table) / 2,
            element(&qkv),
        );
        output
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let table = gpu.tensor([2048, 16], DType::F32);
    CubeBackend::rotate(gpu.floats([4, 2048, 12, 3 * 64]), table, 1.0);
});
