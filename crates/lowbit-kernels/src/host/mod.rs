//! What the host kernels share: access to Flex's buffers, threads, and vector arithmetic.

mod aligned;
pub mod cpu;
mod empty;
mod floats;
pub mod integer;
pub mod math;
mod matrix;
mod prefetch;
pub mod product;

use std::ops::Range;

use burn_flex::FlexTensor;
use rayon::prelude::*;

pub use aligned::Aligned;
pub use empty::{empty, empty_like, zeros};
pub use floats::{Floats, FloatsMut};
pub use matrix::{Matrix, MatrixMut};
pub use prefetch::{CACHE_LINE, prefetch};

/// Elements per task: enough to pay for handing it to a thread.
pub const TASK: usize = 1 << 15;

/// Elements that an elementwise kernel widens at a time, which keeps them in the L1 cache.
pub const STRIP: usize = 1 << 10;

/// Runs `body` compiled for the widest vectors that this CPU has.
///
/// Only code that is inlined into `body` gains, hence the many `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<R>(body: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(body)
}

/// Cuts `0..total` into ranges of `length`. The last may be short.
pub fn ranges(total: usize, length: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..total).step_by(length).map(move |first| first..total.min(first.saturating_add(length)))
}

/// The same values in row-major order with no gaps; a copy only where needed.
pub fn dense(tensor: FlexTensor) -> FlexTensor {
    if tensor.is_contiguous() { tensor } else { tensor.to_contiguous() }
}

/// The tensor itself if its rows or its columns are dense, or else a copy.
pub fn with_dense_runs(tensor: FlexTensor) -> FlexTensor {
    let strides = tensor.layout().strides();
    let usable =
        strides.iter().all(|&stride| stride >= 0) && strides[strides.len() - 2..].contains(&1);
    if usable {
        return tensor;
    }
    // A contiguous tensor may have any stride along a dimension of length 1.
    let tensor = tensor.to_contiguous();
    let layout = burn_flex::Layout::contiguous(tensor.layout().shape().clone());
    tensor.with_layout(layout)
}

/// The length of the last dimension.
pub fn row_length(tensor: &FlexTensor) -> usize {
    tensor.layout().shape().last().copied().unwrap_or(1)
}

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

/// The elements of a dense tensor. Flex first copies a buffer that is shared.
pub fn slice_mut<E: burn::tensor::Element + bytemuck::Pod>(tensor: &mut FlexTensor) -> &mut [E] {
    let (start, end) = tensor.layout().contiguous_offsets().expect("the tensor was made dense");
    &mut tensor.storage_mut()[start..end]
}
