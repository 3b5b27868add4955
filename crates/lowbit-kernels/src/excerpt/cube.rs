use burn::backend::DispatchTensor;
use burn::tensor::{DType, Device, Tensor};

use super::Picks;
use crate::autodiff::raw;
use crate::cube::*;
use crate::fusion::{Fused, register};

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

/// Writes what it picks into `buffer`, from `at` on.
fn pick(buffer: CubeTensor, x: CubeTensor, picks: Picks, at: usize) -> CubeTensor {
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

/// What is picked from each of `tensors`, for one read of their `device`.
pub fn read(
    mut tensors: Vec<DispatchTensor>,
    picks: Vec<Picks>,
    device: &Device,
) -> Result<Vec<Vec<f32>>, String> {
    let lengths: Vec<_> = picks.iter().map(Picks::len).collect();
    let buffer = Tensor::<1>::zeros([lengths.iter().sum::<usize>()], (device, DType::F32));
    let outputs = vec![(buffer.shape(), DType::F32)];
    tensors.push(raw(buffer));
    let mut filled = register("pick", tensors, outputs, move |mut tensors| {
        let (mut buffer, mut at) = (tensors.pop().expect("it was put last"), 0);
        for (x, &picks) in tensors.into_iter().zip(&picks) {
            buffer = pick(buffer, x, picks, at);
            at += picks.len();
        }
        vec![buffer]
    });
    let values = Tensor::<1>::from_primitive::<Fused>(filled.remove(0)).try_into_vec_as();
    let mut values = values.map_err(|error| error.to_string())?.into_iter();
    Ok(lengths.into_iter().map(|len| values.by_ref().take(len).collect()).collect())
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let picks = Picks { planes: 1, pitch: 0, blocks: 64, run: 256, count: 4, first: 0, stride: 17 };
    for x in [gpu.floats([128, 128]), gpu.tensor([1 << 14], DType::U8)] {
        pick(gpu.tensor([1 << 10], DType::F32), x, picks, 0);
    }
});
