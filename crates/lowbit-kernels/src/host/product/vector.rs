//! One row times a matrix. Each element of the matrix is used once, so packing it would cost more
//! than the sums.

use rayon::prelude::*;

use super::Product;
use crate::host::{CHUNK, TASK, math, ranges, vectorized};

impl Product<'_> {
    /// Runs products of one shape, whose outputs are one row.
    pub fn run_as_vectors(products: Vec<Self>) {
        let Some(first) = products.first() else { return };
        let [depth, columns] = first.rhs.shape();
        // Waking another thread takes as long as a product of this size.
        if products.len() * depth * columns <= TASK {
            return products.into_iter().for_each(Self::run_as_vector);
        }
        let width = if first.rhs.has_dense_rows() { CHUNK } else { TASK.div_ceil(depth).max(64) };
        let tiles: Vec<_> = products.into_iter().flat_map(|one| one.tiles([1, width])).collect();
        tiles.into_par_iter().for_each(Self::run_as_vector);
    }

    fn run_as_vector(self) {
        let Self { lhs, rhs, start, mut output } = self;
        let [depth, columns] = rhs.shape();
        let (mut factors, mut sums) = (vec![0.0; depth], vec![0.0; columns]);
        let run = if lhs.has_dense_rows() { depth.max(1) } else { 1 };
        for steps in ranges(depth, run) {
            lhs.data.widen(lhs.offset + steps.start * lhs.strides[1], &mut factors[steps]);
        }
        start.load(&mut output, 0, &mut sums);
        vectorized(
            #[inline(always)]
            || {
                if rhs.has_dense_rows() {
                    let mut row = vec![0.0; columns];
                    for (step, factor) in factors.iter().enumerate() {
                        rhs.data.widen(rhs.offset + step * rhs.strides[0], &mut row);
                        for (sum, value) in sums.iter_mut().zip(&row) {
                            *sum += factor * value;
                        }
                    }
                } else {
                    let mut column = vec![0.0; depth];
                    for (index, sum) in sums.iter_mut().enumerate() {
                        let first = rhs.offset + index * rhs.strides[1];
                        rhs.data.prefetch(first + 2 * rhs.strides[1], depth);
                        rhs.data.widen(first, &mut column);
                        *sum += math::dot(&factors, &column);
                    }
                }
            },
        );
        output.row(0).narrow(0, &sums);
    }
}
