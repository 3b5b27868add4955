//! Turns a matrix's columns of codes into rows.

use burn::tensor::DType;

use super::encode::Words;
use crate::cube::*;
use crate::int8::pitch;

/// A unit reads one word from each of 16 rows, as its neighbours read the next ones. It writes those 16
/// codes of each of the word's four columns at once.
#[cube(launch, address_type = "dynamic")]
fn transpose_kernel(
    words: LinearView<'_, i32>,
    output: &mut [Words],
    rows: usize,
    columns: usize,
    pitch: usize,
    runs: usize,
) {
    let (run, place) = (ABSOLUTE_POS / pitch, ABSOLUTE_POS % pitch);
    if run >= runs {
        terminate!();
    }
    let mut read = Array::<i32>::new(16usize);
    #[unroll]
    for step in 0..16usize {
        let row = run * 16 + step;
        read[step] = select(row < rows, words.read(min(row, rows - 1) * pitch + place), 0i32);
    }
    #[unroll]
    for byte in 0..4usize {
        let mut vector = Words::new(0i32);
        #[unroll]
        for step in 0..16usize {
            let code = (read[step] >> comptime![8 * byte as i32]) & 0xff;
            let moved = code << comptime![8 * (step % 4) as i32];
            vector.insert(comptime![step / 4], vector.extract(comptime![step / 4]) | moved);
        }
        if 4 * place + byte < columns {
            output[(4 * place + byte) * runs + run] = vector;
        }
    }
}

pub fn transpose(words: CubeTensor, columns: usize) -> CubeTensor {
    let [rows, stored_pitch] = words.meta.shape().dims();
    let (output, runs) = (empty(&words, [columns, pitch(rows)], DType::I32), pitch(rows) / 4);
    let grid = Grid::units(runs * stored_pitch, &[&words, &output]);
    launch!(transpose_kernel[grid](
        view(&words),
        buffer(&output),
        rows,
        columns,
        stored_pitch,
        runs
    ));
    output
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    transpose(gpu.tensor([3072, 192], DType::I32), 768);
});
