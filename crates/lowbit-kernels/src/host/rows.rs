//! Runs a kernel over rows, in FP32 and on all cores.

use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::{FloatsMut, TASK, vectorized};

/// A dense tensor that [`by_rows`] writes.
pub struct Rows<'a> {
    data: FloatsMut<'a>,
    length: usize,
    preload: bool,
}

impl<'a> Rows<'a> {
    /// The kernel sets every element of each row.
    pub fn write(tensor: &'a mut FlexTensor, length: usize) -> Self {
        Self { data: FloatsMut::of(tensor), length, preload: false }
    }

    /// The kernel finds each row's present values, and changes them.
    pub fn update(tensor: &'a mut FlexTensor, length: usize) -> Self {
        Self { preload: true, ..Self::write(tensor, length) }
    }
}

/// Calls `body(row, outputs, scratch)` for every row, on all cores, and rounds what it leaves
/// in `outputs` into the tensors. The last row may be short. `scratch` is as long as the first
/// output's row.
pub fn by_rows<const N: usize>(
    outputs: [Rows<'_>; N],
    body: impl Fn(usize, [&mut [f32]; N], &mut [f32]) + Sync,
) {
    if outputs[0].data.len() == 0 {
        return;
    }
    let lengths = outputs.each_ref().map(|rows| rows.length);
    let preload = outputs.each_ref().map(|rows| rows.preload);
    let rows_per_task = TASK.div_ceil(lengths[0]);
    let count = outputs[0].data.len().div_ceil(rows_per_task * lengths[0]);
    let mut chunks = outputs.map(|rows| rows.data.chunks(rows_per_task * rows.length));
    let tasks: Vec<[FloatsMut; N]> = (0..count)
        .map(|_| chunks.each_mut().map(|chunks| chunks.next().expect("outputs have equal rows")))
        .collect();

    tasks.into_par_iter().enumerate().for_each_init(
        || (lengths.map(|length| vec![0.0; length]), vec![0.0; lengths[0]]),
        |(buffers, scratch), (task, mut parts)| {
            for row in 0..parts[0].len().div_ceil(lengths[0]) {
                for (i, buffer) in buffers.iter_mut().enumerate() {
                    let start = row * lengths[i];
                    buffer.resize(lengths[i].min(parts[i].len() - start), 0.0);
                    if preload[i] {
                        parts[i].widen(start, buffer);
                    }
                }
                let scratch = &mut scratch[..buffers[0].len()];
                let rows = buffers.each_mut().map(Vec::as_mut_slice);
                vectorized(
                    #[inline(always)]
                    || body(task * rows_per_task + row, rows, scratch),
                );
                for (i, buffer) in buffers.iter().enumerate() {
                    parts[i].narrow(row * lengths[i], buffer);
                }
            }
        },
    );
}
