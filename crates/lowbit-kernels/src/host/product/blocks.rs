//! The loops around the micro-kernel, which keep each operand in a cache of its size.

use std::cell::RefCell;
use std::ops::Range;

use burn::tensor::DType;
use bytemuck::cast_slice;
use rayon::prelude::*;

use super::micro::{LeftPanel, MicroKernel, Panels, Place, RightPanels, Upcoming, best_kernel};
use super::{BAND, BLOCK_COLUMNS, PANEL_ROWS, PITCH, Product, Start, Work};
use crate::host::{Aligned, ranges};

/// Up to this depth a single panel of rows is too little work to pay for a call that packs it.
const SHALLOW: usize = 128;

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
    fn run(&mut self, kernel: &dyn MicroKernel, product: Product, packed: Option<RightPanels>) {
        let (dtype, Product { lhs, rhs, start, mut output }) = (product.dtype(), product);
        let rhs = rhs.transposed();
        let ([rows, depth], [columns, _]) = (lhs.shape(), rhs.shape());
        let (panels, terms) = (columns.div_ceil(kernel.columns()), kernel.depth());
        let width = panels * kernel.columns();
        let tiles_in = |rows: usize| rows.div_ceil(PANEL_ROWS) * panels;
        let by_rows = lhs.has_dense_rows();
        let has_words = by_rows && dtype == kernel.dtype() && depth.is_multiple_of(kernel.terms());
        let band_rows = if by_rows && depth > SHALLOW { PANEL_ROWS } else { BAND };
        // Where it can, the micro-kernel reads and writes the output itself.
        let is_direct = width == columns && [DType::F32, kernel.dtype()].contains(&output.dtype());
        let first_source = match start {
            Start::Output if is_direct && output.dtype() == DType::F32 => Some(Place::Output),
            _ => (!start.is_zero()).then_some(Place::Sums),
        };
        // With a single block no sums outlive their panel of rows, so all use the same place.
        let sums_pitch = if depth > terms { width } else { 0 };
        let all_sums = self.sums.get(rows * sums_pitch + PANEL_ROWS * width);
        let pitch = terms / kernel.terms() + 8;
        let (left, room) = (self.left.get(BAND * PITCH), self.right.get(width * pitch));
        let mut upcoming = Upcoming::default();
        for block in ranges(depth, terms) {
            let (is_first, is_last) = (block.start == 0, block.end == depth);
            let source = if is_first { first_source } else { Some(Place::Sums) };
            let target = if is_last && is_direct { Place::Output } else { Place::Sums };
            let next_block = after(&block, terms, depth);
            let right = match packed {
                Some(all) => all.from(kernel, [block.start, 0]),
                None => {
                    kernel.pack_right(rhs.columns(block.clone()), dtype, room, pitch);
                    upcoming.right = match is_last {
                        // This thread is likely to take the next columns too.
                        true => rhs.columns(0..terms.min(depth)).prefetch_following(tiles_in(rows)),
                        false => rhs.columns(next_block.clone()).prefetch(tiles_in(rows)),
                    };
                    RightPanels { words: room, pitch }
                }
            };
            for band in ranges(rows, band_rows) {
                let own = lhs.columns(block.clone());
                if !has_words {
                    kernel.pack_left(own.rows(band.clone()), dtype, left);
                }
                let next_band = match band.end < rows {
                    true => lhs.rows(after(&band, band_rows, rows)).columns(block.clone()),
                    false => lhs.rows(0..band_rows.min(rows)).columns(next_block.clone()),
                };
                upcoming.left = next_band.prefetch(tiles_in(band.len()));
                for (first, left) in band.step_by(PANEL_ROWS).zip(left.chunks(PANEL_ROWS * PITCH)) {
                    let panel = first..rows.min(first + PANEL_ROWS);
                    let next_panel = after(&panel, PANEL_ROWS, rows);
                    let sums = &mut all_sums[first * sums_pitch..][..PANEL_ROWS * width];
                    if is_first && source == Some(Place::Sums) {
                        for (row, sums) in panel.clone().zip(sums.chunks_exact_mut(width)) {
                            start.load(&mut output, row, &mut sums[..columns]);
                        }
                    }
                    if is_first {
                        upcoming.start = start.prefetch(&output, next_panel.clone(), panels);
                    }
                    if is_last && !(is_first && matches!(start, Start::Output)) {
                        upcoming.output = output.prefetch(next_panel, panels);
                    }
                    let mut runs: [&[u8]; PANEL_ROWS] = Default::default();
                    for (row, run) in runs.iter_mut().enumerate() {
                        *run = match has_words {
                            true => own.row_bytes((first + row).min(rows - 1)),
                            false => cast_slice(&left[row * PITCH..]),
                        };
                    }
                    let left =
                        if by_rows { LeftPanel::ByRows(runs) } else { LeftPanel::BySteps(left) };
                    kernel.multiply(Panels {
                        left,
                        right,
                        depth: block.len(),
                        sums,
                        output: output.rows(panel.clone()),
                        source,
                        target,
                        is_chained: dtype == DType::BF16,
                        upcoming: &mut upcoming,
                    });
                    if is_last && !is_direct {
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
        let kernel = best_kernel(first.dtype(), columns);
        let tile = work.best_tile(rayon::current_num_threads(), kernel.columns(), kernel.depth());
        let tiles: Vec<_> = products.into_iter().flat_map(|product| product.tiles(tile)).collect();
        tiles.into_par_iter().with_max_len(1).for_each(|tile| tile.run_with(kernel));
    }

    /// Runs it on this thread, which keeps FP32 sums for all of its rows.
    pub fn run(self) {
        let kernel = best_kernel(self.dtype(), self.output.shape()[1]);
        self.run_with(kernel);
    }

    pub(super) fn run_with(mut self, kernel: &dyn MicroKernel) {
        let [rows, columns] = self.output.shape();
        if self.lhs.shape()[1] == 0 {
            let mut sums = vec![0.0; columns];
            for row in 0..rows {
                self.start.load(&mut self.output, row, &mut sums);
                self.output.row(row).narrow(0, &sums);
            }
            return;
        }
        for block in self.tiles([rows.max(1), BLOCK_COLUMNS]) {
            block.run_block(kernel, None);
        }
    }

    pub(super) fn run_block(self, kernel: &dyn MicroKernel, packed: Option<RightPanels>) {
        thread_local! {
            static WORKSPACE: RefCell<Workspace> = RefCell::default();
        }
        WORKSPACE.with_borrow_mut(|workspace| workspace.run(kernel, self, packed));
    }
}
