use super::{ExcerptKernels, Picks};
use crate::cube::*;

/// One unit for each of the `total` elements that [`Picks`] describes.
#[cube(launch, address_type = "dynamic")]
fn pick_kernel<X: Numeric>(
    x: LinearView<'_, X>,
    mut output: LinearViewMut<'_, f32>,
    at: usize,
    total: usize,
    pitch: usize,
    blocks: usize,
    run: usize,
    count: usize,
    first: usize,
    stride: usize,
    #[define(X)] _type: ElemType,
) {
    if ABSOLUTE_POS >= total {
        terminate!();
    }
    let index = ABSOLUTE_POS / run;
    let block = (first + index % count * stride) % blocks;
    let value = x.read(index / count * pitch + block * run + ABSOLUTE_POS % run);
    output.write(at + ABSOLUTE_POS, f32::cast_from(value));
}

impl ExcerptKernels for CubeBackend {
    fn pick_floats(buffer: CubeTensor, x: CubeTensor, picks: Picks, at: usize) -> CubeTensor {
        let output = exclusive(buffer);
        let grid = Grid::units(picks.len(), &[&x, &output]);
        launch!(pick_kernel[grid](
            view(&x),
            view(&output),
            at,
            picks.len(),
            picks.pitch,
            picks.blocks,
            picks.run,
            picks.count,
            picks.first,
            picks.stride,
            element(&x),
        ));
        output
    }

    fn pick_bytes(buffer: CubeTensor, x: CubeTensor, picks: Picks, at: usize) -> CubeTensor {
        Self::pick_floats(buffer, x, picks, at)
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    use burn::tensor::DType;

    let picks = Picks { planes: 1, pitch: 0, blocks: 64, run: 256, count: 4, first: 0, stride: 17 };
    for x in [gpu.floats([128, 128]), gpu.tensor([1 << 14], DType::U8)] {
        CubeBackend::pick_floats(gpu.tensor([1 << 10], DType::F32), x, picks, 0);
    }
});
