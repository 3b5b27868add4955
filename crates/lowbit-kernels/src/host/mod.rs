//! What the host kernels share: access to Flex's buffers, threads, and vector arithmetic.

mod aligned;
pub mod cpu;
mod elements;
mod empty;
mod floats;
pub mod integer;
pub mod math;
mod matrix;
mod prefetch;
pub mod product;
mod rows;
mod turn;

use std::ops::Range;

use burn_flex::FlexTensor;

pub use aligned::Aligned;
pub use elements::Decoder;
pub use empty::{empty, empty_like, zeros};
pub use floats::{Float, Floats, FloatsMut, to_vec};
pub use matrix::{Matrix, MatrixMut};
pub use prefetch::{CACHE_LINE, prefetch};
pub use rows::{Rows, by_rows};
pub use turn::turn_words;

/// Elements per task: enough to pay for handing it to a thread.
pub const TASK: usize = 1 << 15;

/// Elements that an elementwise kernel widens at a time, which keeps them in the L1 cache.
pub const CHUNK: usize = 1 << 10;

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

/// The elements of a dense tensor. Flex first copies a buffer that is shared.
pub fn slice_mut<E: burn::tensor::Element + bytemuck::Pod>(tensor: &mut FlexTensor) -> &mut [E] {
    let (start, end) = tensor.layout().contiguous_offsets().expect("the tensor was made dense");
    &mut tensor.storage_mut()[start..end]
}
