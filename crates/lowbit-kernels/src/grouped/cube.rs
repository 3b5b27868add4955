//! One unit per vector of the output. `size` is a head's, in vectors.

use super::{GroupedKernels, rows_of};
use crate::Heads;
use crate::cube::*;

#[cube(launch, address_type = "dynamic")]
fn spread_kernel<X: Float, N: Size>(
    qkv: LinearView<'_, Vector<X, N>>,
    mut output: LinearViewMut<'_, Vector<X, N>>,
    #[comptime] queries: usize,
    #[comptime] keys: usize,
    #[comptime] size: usize,
    #[define(X)] _type: ElemType,
) {
    if output.is_in_bounds(ABSOLUTE_POS) {
        let index = ABSOLUTE_POS / size;
        let (token, head, part) = (index / 3 / queries, index / 3 % queries, index % 3);
        let key = queries + head / comptime![queries / keys];
        let source = select(part == 0, head, select(part == 1, key, key + keys));
        let first = (token * comptime![queries + 2 * keys] + source) * size;
        output.write(ABSOLUTE_POS, qkv.read(first + ABSOLUTE_POS % size));
    }
}

#[cube(launch, address_type = "dynamic")]
fn sum_kernel<X: Float, N: Size>(
    grad: LinearView<'_, Vector<X, N>>,
    mut output: LinearViewMut<'_, Vector<X, N>>,
    #[comptime] queries: usize,
    #[comptime] keys: usize,
    #[comptime] size: usize,
    #[define(X)] _type: ElemType,
) {
    if output.is_in_bounds(ABSOLUTE_POS) {
        let (all, sharing) = (comptime![queries + 2 * keys], comptime![queries / keys]);
        let (token, source) = (ABSOLUTE_POS / size / all, ABSOLUTE_POS / size % all);
        let mut first = 3 * source;
        let mut count = 1usize.runtime();
        if source >= queries {
            first = 3 * sharing * ((source - queries) % keys) + 1 + (source - queries) / keys;
            count = sharing;
        }
        let mut sum = Floats::<N>::new(0.0f32);
        for copy in 0..count {
            let index = 3 * (token * queries + copy) + first;
            sum += widen(grad.read(index * size + ABSOLUTE_POS % size));
        }
        output.write(ABSOLUTE_POS, Vector::cast_from(sum));
    }
}

impl GroupedKernels for CubeBackend {
    fn spread_groups(qkv: CubeTensor, heads: Heads) -> CubeTensor {
        let output = empty(&qkv, rows_of(heads.ungrouped(), qkv.meta.shape()), qkv.dtype);
        let width = vector_width(&[&qkv]).min(alignment(heads.size()));
        let grid = Grid::units(len(&output) / width, &[&qkv, &output]);
        launch!(spread_kernel[grid](
            width,
            view(&qkv),
            view(&output),
            heads.queries(),
            heads.keys(),
            heads.size() / width,
            element(&qkv),
        ));
        output
    }

    fn sum_groups(grad: CubeTensor, heads: Heads) -> CubeTensor {
        let output = empty(&grad, rows_of(heads, grad.meta.shape()), grad.dtype);
        let width = vector_width(&[&grad]).min(alignment(heads.size()));
        let grid = Grid::units(len(&output) / width, &[&grad]);
        launch!(sum_kernel[grid](
            width,
            view(&grad),
            view(&output),
            heads.queries(),
            heads.keys(),
            heads.size() / width,
            element(&grad),
        ));
        output
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let heads = Heads::new(32, 8, 128);
    CubeBackend::sum_groups(CubeBackend::spread_groups(gpu.floats([4096, 6144]), heads), heads);
});
