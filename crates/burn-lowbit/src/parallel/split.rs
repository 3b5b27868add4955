//! How one tensor is divided among the ranks that share a model.

use std::ops::Range;

use burn::tensor::{DType, TensorData};
use lowbit_kernels::{BLOCK_SIZE, BLOCK_SIZES, Grain, Layout, Ranks, StateFormat};

use super::{assemble, extract};

/// A tensor that is cut across one axis. Along that it is some segments end to end, such as
/// queries, keys and values, and each rank has an equal piece of each.
///
/// The methods take the shape of the whole or of a part alike, and panic unless the number of parts
/// [divides](Self::divides) it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Split {
    /// The axis.
    pub axis: usize,
    /// The segments' extents in the whole tensor.
    pub segments: Vec<usize>,
}

impl Split {
    /// Whether it has `parts` equal parts.
    pub fn divides(&self, parts: usize) -> bool {
        parts > 0 && self.segments.iter().all(|extent| extent.is_multiple_of(parts))
    }

    /// The shape of one of `parts`. That of one part in all is the whole's.
    pub fn part_shape(&self, shape: &[usize], parts: usize) -> Vec<usize> {
        assert!(self.divides(parts), "{self:?} has no {parts} equal parts");
        let mut shape = shape.to_vec();
        shape[self.axis] = self.segments.iter().sum::<usize>() / parts;
        shape
    }

    /// The part that is this process's among `ranks`.
    pub fn take(&self, whole: &TensorData, ranks: &dyn Ranks) -> TensorData {
        let (shape, dtype) = (self.part_shape(whole.shape(), ranks.size()), whole.dtype());
        let runs = self.runs(&shape, ranks.rank(), ranks.size());
        let part = extract(whole.as_bytes(), &runs, plain(dtype), bytes(&shape, dtype));
        TensorData::from_bytes_vec(part, shape, dtype)
    }

    /// The whole, from the `part` that each of `ranks` gives.
    pub fn join(&self, part: &TensorData, ranks: &dyn Ranks) -> TensorData {
        self.join_if(true, part, ranks).expect("it is wanted here")
    }

    /// The same, of which a rank that does not `want` it holds nothing.
    pub fn join_if(&self, want: bool, part: &TensorData, ranks: &dyn Ranks) -> Option<TensorData> {
        let (shape, dtype) = (self.part_shape(part.shape(), 1), part.dtype());
        let runs = |rank| self.runs(&shape, rank, ranks.size());
        let whole =
            assemble((ranks, want), part.as_bytes(), runs, plain(dtype), bytes(&shape, dtype))?;
        Some(TensorData::from_bytes_vec(whole, shape, dtype))
    }

    /// `layout`, with blocks so small that none lies across two of `parts`, or with 32-bit state if
    /// no block is. Quantised state then moves between ranks as it is, and is never rounded again.
    pub fn suit(&self, layout: Layout, shape: &[usize], parts: usize) -> Layout {
        let inner: usize = shape[self.axis + 1..].iter().product();
        let zeros = self.segments.iter().map(|extent| (extent / parts * inner).trailing_zeros());
        let block_size = 1 << zeros.fold(layout.block_size.ilog2(), u32::min);
        if parts == 1 || layout.state == StateFormat::Float32 {
            layout
        } else if BLOCK_SIZES.contains(&block_size) {
            Layout { block_size, ..layout }
        } else {
            Layout { state: StateFormat::Float32, block_size: BLOCK_SIZE, ..layout }
        }
    }

    /// The flat ranges of the whole that `rank` holds, in its order.
    pub(crate) fn runs(&self, shape: &[usize], rank: usize, parts: usize) -> Vec<Range<usize>> {
        let (outer, inner) = (&shape[..self.axis], &shape[self.axis + 1..]);
        let [outer, inner] = [outer, inner].map(|extents| extents.iter().product::<usize>());
        let mut end = 0;
        let runs = (0..outer).flat_map(|_| &self.segments).map(|extent| {
            let (start, piece) = (end, extent / parts * inner);
            end += extent * inner;
            start + rank * piece..start + (rank + 1) * piece
        });
        runs.collect()
    }
}

fn plain(dtype: DType) -> Grain {
    Grain { planes: 1, elements: 1, bytes: dtype.size() }
}

fn bytes(shape: &[usize], dtype: DType) -> usize {
    shape.iter().product::<usize>() * dtype.size()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{AdamWConfig, LowbitConfig};

    #[test]
    fn a_rank_has_a_piece_of_each_segment_in_each_row() {
        let rows = Split { axis: 0, segments: vec![4, 2] };
        assert_eq!(rows.runs(&[6, 10], 1, 2), [20..40, 50..60]);
        let columns = Split { axis: 1, segments: vec![6] };
        assert_eq!(columns.runs(&[2, 6], 2, 3), [4..6, 10..12]);
    }

    #[test]
    fn blocks_shrink_until_none_is_cut() {
        let layout = LowbitConfig::new(AdamWConfig::new()).layout_of("", 768 * 768).unwrap();
        let suited = |axis, parts| {
            let suited = Split { axis, segments: vec![768] }.suit(layout, &[768, 768], parts);
            (suited.state.bits(), suited.block_size)
        };
        assert_eq!([suited(0, 4), suited(1, 1), suited(1, 3)], [(8, 256); 3]);
        assert_eq!([suited(1, 2), suited(1, 8), suited(1, 16)], [(8, 128), (8, 32), (32, 256)]);
    }
}
