//! A right operand that is packed once for many products, as a head's keys are for its queries.

use burn::tensor::DType;

use super::micro::{MicroKernel, RightPanels, best_kernel};
use super::{BLOCK_COLUMNS, Product, Start};
use crate::host::{Aligned, Matrix, MatrixMut, ranges};

pub struct Packed<'a> {
    matrix: Matrix<'a>,
    kernel: &'static dyn MicroKernel,
    words: Aligned<f32>,
    /// The steps that a panel has room for.
    pitch: usize,
}

impl<'a> Packed<'a> {
    /// The part that a product takes must start at a multiple of this, both down and across.
    pub const GRAIN: usize = 64;

    /// `matrix` has floats of `dtype`.
    pub fn new(matrix: Matrix<'a>, dtype: DType) -> Self {
        let [depth, columns] = matrix.shape();
        let kernel = best_kernel(dtype, columns);
        let (width, terms) = (kernel.columns(), kernel.terms());
        // Odd, to spread the same step of the panels over the cache's sets.
        let pitch = depth.div_ceil(terms).next_multiple_of(8) + 1;
        let mut words = Aligned::default();
        let all = words.get(columns.next_multiple_of(width) * pitch);
        for lanes in ranges(columns, BLOCK_COLUMNS) {
            for part in ranges(depth, kernel.depth()) {
                let out = &mut all[lanes.start * pitch + part.start / terms * width..];
                let block = matrix.transposed().rows(lanes.clone()).columns(part);
                kernel.pack_right(block, dtype, out, pitch);
            }
        }
        Self { matrix, kernel, words, pitch }
    }

    /// `output = lhs ×` the part from `[row, column]` on that fits both, on this thread.
    pub fn multiply(&self, lhs: Matrix, [row, column]: [usize; 2], output: MatrixMut) {
        assert!(row.is_multiple_of(Self::GRAIN) && column.is_multiple_of(Self::GRAIN));
        let ([rows, depth], [_, columns]) = (lhs.shape(), output.shape());
        let rhs = self.matrix.rows(row..row + depth).columns(column..column + columns);
        let len = self.matrix.shape()[1].next_multiple_of(self.kernel.columns()) * self.pitch;
        let all = RightPanels { words: self.words.as_slice(len), pitch: self.pitch };
        let blocks = Product { lhs, rhs, start: Start::ZERO, output }.tiles([rows, BLOCK_COLUMNS]);
        for (block, first) in blocks.zip((column..).step_by(BLOCK_COLUMNS)) {
            block.run_block(self.kernel, Some(all.from(self.kernel, [row, first])));
        }
    }
}
