//! The loops around the micro-kernel, which keep each operand in a cache of its size.

use std::cell::RefCell;
use std::ops::Range;

use rayon::prelude::*;

use super::micro::{MicroKernel, Panels, Upcoming, best_kernel};
use super::{BAND, BLOCK_COLUMNS, DEPTH, PANEL_ROWS, PITCH, Product, Start, Work};
use crate::host::{Aligned, ranges};

/// A tile's FP32 sums and the packed operands. All are padded to whole panels; the padding holds
/// leftovers, which reach only the padding of the sums.
#[derive(Default)]
struct Workspace {
    sums: Aligned<f32>,
    left: Aligned<f32>,
    right: Aligned<f32>,
}

/// The range of at most `length` that follows `range`, below `end`.
fn after(range: &Range<usize>, length: usize, end: usize) -> Range<usize> {
    range.end..end.min(range.end + length)
}

impl Workspace {
    /// Runs a product of at most one block of columns, and of some depth.
    ///
    /// For each block of depth, the packed right operand stays in the L2 cache while panels of the
    /// left pass through the L1. What the next panel and the next block need is fetched meanwhile.
    fn run(&mut self, kernel: &dyn MicroKernel, product: Product) {
        let (dtype, Product { lhs, rhs, start, mut output }) = (product.dtype(), product);
        let rhs = rhs.transposed();
        let ([rows, depth], [columns, _]) = (lhs.shape(), rhs.shape());
        let panels = columns.div_ceil(kernel.columns());
        let width = panels * kernel.columns();
        let tiles_in = |rows: usize| rows.div_ceil(PANEL_ROWS) * panels;
        let left_by_rows = lhs.has_dense_rows();
        let band_rows = if left_by_rows { PANEL_ROWS } else { BAND };
        // With a single block no sums outlive their panel of rows, so all use the same place.
        let sums_pitch = if depth > DEPTH { width } else { 0 };
        let all_sums = self.sums.get(rows * sums_pitch + PANEL_ROWS * width);
        let (left, right) = (self.left.get(BAND * PITCH), self.right.get(width * PITCH));
        let mut upcoming = Upcoming::default();
        for steps in ranges(depth, DEPTH) {
            let (is_first, is_last) = (steps.start == 0, steps.end == depth);
            let next_steps = after(&steps, DEPTH, depth);
            kernel.pack_right(rhs.columns(steps.clone()), dtype, right);
            upcoming.right = rhs.columns(next_steps.clone()).prefetch(tiles_in(rows));
            for band in ranges(rows, band_rows) {
                kernel.pack_left(lhs.rows(band.clone()).columns(steps.clone()), dtype, left);
                let next_band = match band.end < rows {
                    true => lhs.rows(after(&band, band_rows, rows)).columns(steps.clone()),
                    false => lhs.rows(0..band_rows.min(rows)).columns(next_steps.clone()),
                };
                upcoming.left = next_band.prefetch(tiles_in(band.len()));
                for (first, left) in band.step_by(PANEL_ROWS).zip(left.as_chunks().0) {
                    let panel = first..rows.min(first + PANEL_ROWS);
                    let sums = &mut all_sums[first * sums_pitch..][..PANEL_ROWS * width];
                    if is_first {
                        for (row, sums) in panel.clone().zip(sums.chunks_exact_mut(width)) {
                            start.load(output.row(row), &mut sums[..columns]);
                        }
                    }
                    if is_last || is_first && matches!(start, Start::Output) {
                        upcoming.output = output.prefetch(after(&panel, PANEL_ROWS, rows), panels);
                    }
                    kernel.multiply(Panels {
                        left,
                        left_by_rows,
                        right,
                        depth: steps.len(),
                        sums,
                        replace: is_first && matches!(start, Start::Zero),
                        upcoming: &mut upcoming,
                    });
                    if is_last {
                        for (row, sums) in panel.zip(sums.chunks_exact(width)) {
                            output.row(row).narrow(0, &sums[..columns]);
                        }
                    }
                }
            }
        }
    }
}

impl Product<'_> {
    /// Runs products of one shape.
    pub fn run_on_all_cores(products: Vec<Self>) {
        let Some(first) = products.first() else { return };
        let ([rows, columns], [_, depth]) = (first.output.shape(), first.lhs.shape());
        let work = Work { products: products.len(), rows, columns, depth };
        let kernel = best_kernel(first.dtype());
        let tile = work.best_tile(rayon::current_num_threads(), kernel.columns());
        let tiles: Vec<_> = products.into_iter().flat_map(|product| product.tiles(tile)).collect();
        tiles.into_par_iter().with_max_len(1).for_each(|tile| tile.run_with(kernel));
    }

    /// Runs it on this thread, which keeps FP32 sums for all of its rows.
    pub fn run(self) {
        let kernel = best_kernel(self.dtype());
        self.run_with(kernel);
    }

    pub(super) fn run_with(mut self, kernel: &dyn MicroKernel) {
        thread_local! {
            static WORKSPACE: RefCell<Workspace> = RefCell::default();
        }
        let [rows, columns] = self.output.shape();
        if self.lhs.shape()[1] == 0 {
            let mut sums = vec![0.0; columns];
            for row in 0..rows {
                self.start.load(self.output.row(row), &mut sums);
                self.output.row(row).narrow(0, &sums);
            }
            return;
        }
        for block in self.tiles([rows.max(1), BLOCK_COLUMNS]) {
            WORKSPACE.with_borrow_mut(|workspace| workspace.run(kernel, block));
        }
    }
}
