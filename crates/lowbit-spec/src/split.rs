use std::ops::Range;

/// How tensor parallelism cuts a tensor: across one axis. Along that axis it is some segments end to
/// end, such as queries, keys and values, and each rank's shard has an equal piece of each.
///
/// The methods take the shape of the whole or of a shard alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Split {
    /// The axis.
    pub axis: usize,
    /// The segments' extents in the whole tensor.
    pub segments: Vec<usize>,
}

impl Split {
    /// Whether it has so many equal `shards`.
    pub fn divides(&self, shards: usize) -> bool {
        shards > 0 && self.segments.iter().all(|extent| extent.is_multiple_of(shards))
    }

    /// The shape of one of `shards`; with 1, that of the whole.
    ///
    /// # Panics
    /// Unless their number [divides](Self::divides) it.
    pub fn shard_shape(&self, shape: &[usize], shards: usize) -> Vec<usize> {
        assert!(self.divides(shards), "{self:?} has no {shards} equal shards");
        let mut shape = shape.to_vec();
        shape[self.axis] = self.segments.iter().sum::<usize>() / shards;
        shape
    }

    /// The flat ranges of the whole that `rank` holds, in its order.
    pub fn runs(&self, shape: &[usize], rank: usize, shards: usize) -> Vec<Range<usize>> {
        let (outer, inner) = (&shape[..self.axis], &shape[self.axis + 1..]);
        let [outer, inner] = [outer, inner].map(|extents| extents.iter().product::<usize>());
        let mut end = 0;
        let runs = (0..outer).flat_map(|_| &self.segments).map(|extent| {
            let (start, piece) = (end, extent / shards * inner);
            end += extent * inner;
            start + rank * piece..start + (rank + 1) * piece
        });
        runs.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_has_a_piece_of_each_segment_in_each_row() {
        let rows = Split { axis: 0, segments: vec![4, 2] };
        assert_eq!(rows.runs(&[6, 10], 1, 2), [20..40, 50..60]);
        let columns = Split { axis: 1, segments: vec![6] };
        assert_eq!(columns.runs(&[2, 6], 2, 3), [4..6, 10..12]);
    }
}
