use burn::tensor::DType;

use super::{BLOCK, NF4_LEVELS, Nf4Kernels, PER_WORD, WORDS, midpoints};
use crate::blockwise::{self, MAGNITUDE};
use crate::cube::*;
use crate::{BLOCK_SIZE, DynamicMap};

/// Where the midpoints start in the table.
const MIDPOINTS: usize = 16;

/// The bits of the levels, then those of their midpoints.
fn table(neighbour: &CubeTensor) -> CubeTensor {
    let words = || NF4_LEVELS.into_iter().chain(midpoints()).map(f32::to_bits).collect();
    constant("nf4", words, neighbour)
}

/// How far up its word code number `place` lies.
#[cube]
fn shift(place: usize) -> i32 {
    (place as i32 ^ 1) * 4
}

/// One unit per block, which it reads twice. A weight is encoded once.
#[cube(launch, address_type = "dynamic")]
fn encode_kernel<X: Float>(
    x: LinearView<'_, X>,
    table: &[u32],
    words: &mut [i32],
    mut peaks: LinearViewMut<'_, f32>,
    #[define(X)] _type: ElemType,
) {
    if !peaks.is_in_bounds(ABSOLUTE_POS) {
        terminate!();
    }
    let (first, len) = (ABSOLUTE_POS * BLOCK, x.shape());
    // Compared as integers, a NaN is the largest magnitude of all.
    let mut largest = 0u32;
    for index in first..min(first + BLOCK, len) {
        largest = max(largest, u32::reinterpret(f32::cast_from(x.read(index))) & MAGNITUDE);
    }
    let peak = f32::reinterpret(largest);
    let inverse = blockwise::cube::inverse(peak);
    for number in 0..WORDS {
        let mut word = 0i32;
        for place in 0..PER_WORD {
            let index = first + number * PER_WORD + place;
            let value = f32::cast_from(x.read(min(index, len - 1)));
            let share = select(index < len, value * inverse, 0.0f32);
            let mut code = 0u32;
            #[unroll]
            for round in 0..4u32 {
                let next = code + comptime![8u32 >> round];
                let midpoint = f32::reinterpret(table[MIDPOINTS + next as usize - 1]);
                code = select(share > midpoint, next, code);
            }
            word |= (code as i32) << shift(place);
        }
        words[ABSOLUTE_POS * WORDS + number] = word;
    }
    peaks.write(ABSOLUTE_POS, peak);
}

/// One unit per vector, which lies within one word.
#[cube(launch, address_type = "dynamic")]
fn decode_kernel<O: Float, N: Size>(
    words: LinearView<'_, i32>,
    scale_codes: LinearView<'_, u8>,
    scale_peaks: LinearView<'_, f32>,
    offset: LinearView<'_, f32>,
    map: LinearView<'_, u32>,
    table: &[u32],
    rows: LinearView<'_, i32>,
    mut output: LinearViewMut<'_, Vector<O, N>>,
    vectors: usize,
    #[comptime] width: usize,
    #[define(O)] _type: ElemType,
) {
    if !output.is_in_bounds(ABSOLUTE_POS) {
        terminate!();
    }
    let row = rows.read(ABSOLUTE_POS / vectors) as usize;
    let first = (row * vectors + ABSOLUTE_POS % vectors) * width;
    let (block, word) = (first / BLOCK, words.read(first / PER_WORD));
    let (code, peak) = (scale_codes.read(block) as u32, scale_peaks.read(block / BLOCK_SIZE));
    let scale = blockwise::cube::decode(&map, code, peak) + offset.read(0);
    let mut values = Floats::<N>::new(0.0f32);
    #[unroll]
    for element in 0..width {
        let code = word >> shift(first % PER_WORD + element) & 0xf;
        values.insert(element, f32::reinterpret(table[code as usize]) * scale);
    }
    output.write(ABSOLUTE_POS, Vector::cast_from(values));
}

impl Nf4Kernels for CubeBackend {
    fn encode_nf4(x: CubeTensor) -> (CubeTensor, CubeTensor) {
        let blocks = len(&x).div_ceil(BLOCK);
        let (words, peaks) =
            (empty(&x, [blocks * WORDS], DType::I32), empty(&x, [blocks], DType::F32));
        launch!(encode_kernel[Grid::units(blocks, &[&x])](
            view(&x),
            buffer(&table(&x)),
            buffer(&words),
            view(&peaks),
            element(&x),
        ));
        (words, peaks)
    }

    fn decode_nf4(
        words: CubeTensor,
        scale_codes: CubeTensor,
        scale_peaks: CubeTensor,
        offset: CubeTensor,
        rows: CubeTensor,
        columns: usize,
        dtype: DType,
    ) -> CubeTensor {
        let output = empty(&words, [len(&rows), columns], dtype);
        let width = vector_width(&[&output]);
        let mut grid = Grid::units(len(&output) / width, &[&words, &output]);
        // The kernel counts codes, of which there are more than words.
        if u32::try_from(len(&words) * PER_WORD).is_err() {
            grid.address = AddressType::U64;
        }
        launch!(decode_kernel[grid](
            width,
            view(&words),
            view(&scale_codes),
            view(&scale_peaks),
            view(&offset),
            view(&blockwise::cube::table(DynamicMap::Signed, &words)),
            buffer(&table(&words)),
            view(&rows),
            view(&output),
            columns / width,
            width,
            element(&output),
        ));
        output
    }
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    let (words, peaks) = CubeBackend::encode_nf4(gpu.floats([3072, 768]));
    let (codes, rows) = (gpu.tensor([len(&peaks)], DType::U8), gpu.tensor([1024], DType::I32));
    let offset = gpu.tensor([1], DType::F32);
    CubeBackend::decode_nf4(words, codes, peaks, offset, rows, 768, gpu.dtype);
});
