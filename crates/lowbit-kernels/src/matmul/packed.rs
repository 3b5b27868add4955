//! One thread's product of one tile, in the manner of BLIS.
//!
//! A fast product must copy its operands into cache-sized panels anyway, so widening 16-bit
//! values in that copy is free. The `gemm` crate can only be handed FP32 that was widened
//! beforehand, or else rounds its partial sums to FP16.

use std::ops::Range;

use burn_flex::FlexTensor;

use crate::host::{Floats, vectorized};

/// 6 × 16 sums fill twelve of AVX2's sixteen registers.
pub const PANEL_ROWS: usize = 6;
pub const PANEL_COLUMNS: usize = 16;
/// Terms summed per pass over a tile.
const DEPTH: usize = 256;
/// A packed block of the right operand is 256 KiB, half of a small L2 cache.
pub const BLOCK_COLUMNS: usize = 256;
/// Rows of the left operand that are packed together.
pub const BAND: usize = 16 * PANEL_ROWS;

const RUNS_AHEAD: usize = 8;

/// Part of one matrix of a batch, seen as lanes (rows of the left operand, columns of the right)
/// that run along the summed dimension. One of the two strides is 1.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    data: Floats<'a>,
    offset: usize,
    lane_stride: usize,
    depth_stride: usize,
}

impl<'a> Operand<'a> {
    pub fn rows(tensor: &'a FlexTensor, batch: usize, first: usize) -> Self {
        Self::new(tensor, batch, first, |row, column| (row, column))
    }

    pub fn columns(tensor: &'a FlexTensor, batch: usize, first: usize) -> Self {
        Self::new(tensor, batch, first, |row, column| (column, row))
    }

    fn new(
        tensor: &'a FlexTensor,
        batch: usize,
        first: usize,
        orient: fn(usize, usize) -> (usize, usize),
    ) -> Self {
        let layout = tensor.layout();
        let (shape, strides) = (layout.shape(), layout.strides());
        let rank = strides.len();
        let (lane_stride, depth_stride) =
            orient(strides[rank - 2] as usize, strides[rank - 1] as usize);
        let (mut offset, mut rest) = (layout.start_offset() + first * lane_stride, batch);
        for axis in (0..rank - 2).rev() {
            offset += rest % shape[axis] * strides[axis] as usize;
            rest /= shape[axis];
        }
        Self { data: Floats::storage(tensor), offset, lane_stride, depth_stride }
    }

    fn runs_along_depth(&self) -> bool {
        self.depth_stride == 1
    }

    /// Widens the dense run that starts at this element.
    fn widen(&self, lane: usize, depth: usize, out: &mut [f32]) {
        let start = self.offset + lane * self.lane_stride + depth * self.depth_stride;
        // Runs are too short, and too far apart, for the CPU to foresee the next ones itself.
        self.data.prefetch(start + RUNS_AHEAD * self.lane_stride.max(self.depth_stride), out.len());
        self.data.widen(start, out);
    }

    /// For dense lanes: deals each step of depth out to panels of `WIDTH` lanes.
    #[inline(always)]
    fn deal<const WIDTH: usize>(
        &self,
        lanes: Range<usize>,
        depth: Range<usize>,
        panels: &mut [f32],
    ) {
        let mut run = [0.0; BLOCK_COLUMNS];
        for (step, depth) in depth.enumerate() {
            self.widen(lanes.start, depth, &mut run[..lanes.len()]);
            let pieces = &run.as_chunks::<WIDTH>().0[..lanes.len().div_ceil(WIDTH)];
            for (panel, piece) in panels.chunks_exact_mut(WIDTH * PITCH).zip(pieces) {
                panel.as_chunks_mut().0[step] = *piece;
            }
        }
    }
}

/// Steps of depth that a panel has room for. At a power of two, the same step of every panel
/// would fall into one set of the cache.
const PITCH: usize = DEPTH + 4;

/// Floats that start on a cache line.
#[derive(Default)]
struct Aligned(Vec<f32>);

impl Aligned {
    fn get(&mut self, len: usize) -> &mut [f32] {
        const LINE: usize = 64;
        if self.0.len() < len + LINE {
            self.0.resize(len + LINE, 0.0);
        }
        let skip = self.0.as_ptr().addr().wrapping_neg() % LINE / size_of::<f32>();
        &mut self.0[skip..][..len]
    }
}

/// A tile's FP32 sums and the packed operands. All are padded to whole panels; the padding holds
/// leftovers, which reach only the padding of the sums.
#[derive(Default)]
pub struct Workspace {
    rows: usize,
    columns: usize,
    sums: Aligned,
    left: Aligned,
    right: Aligned,
}

impl Workspace {
    /// Begins a tile of at most [`BLOCK_COLUMNS`] columns. The caller sets its starting sums.
    pub fn start(&mut self, rows: usize, columns: usize) -> impl Iterator<Item = &mut [f32]> {
        (self.rows, self.columns) = (rows, columns);
        self.sums()
    }

    /// The tile's rows.
    pub fn sums(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let (columns, width) = (self.columns, self.columns.next_multiple_of(PANEL_COLUMNS));
        let padded = self.sums.get(self.rows.next_multiple_of(PANEL_ROWS) * width);
        padded.chunks_exact_mut(width).take(self.rows).map(move |row| &mut row[..columns])
    }

    pub fn add_product(&mut self, lhs: Operand, rhs: Operand, depth: usize) {
        // Where the CPU has no FMA, `mul_add` would be a library call.
        if matches!(pulp::Arch::new(), pulp::Arch::Scalar) {
            self.add_blocks::<false>(lhs, rhs, depth);
        } else {
            self.add_blocks::<true>(lhs, rhs, depth);
        }
    }

    fn add_blocks<const FUSED: bool>(&mut self, lhs: Operand, rhs: Operand, depth: usize) {
        let width = self.columns.next_multiple_of(PANEL_COLUMNS);
        let sums = self.sums.get(self.rows.next_multiple_of(PANEL_ROWS) * width);
        let (left, right) = (self.left.get(BAND * PITCH), self.right.get(width * PITCH));
        for first in (0..depth).step_by(DEPTH) {
            let block = first..depth.min(first + DEPTH);
            pack_right(rhs, self.columns, block.clone(), right);
            for (band, sums) in sums.chunks_mut(BAND * width).enumerate() {
                let rows = band * BAND..self.rows.min((band + 1) * BAND);
                // Values of the left operand are read one at a time, so either order will do.
                if lhs.runs_along_depth() {
                    for (row, lane) in rows.zip(left.chunks_exact_mut(PITCH)) {
                        lhs.widen(row, first, &mut lane[..block.len()]);
                    }
                    multiply_band::<FUSED, PITCH, 1>(left, right, block.len(), sums, width);
                } else {
                    lhs.deal::<PANEL_ROWS>(rows, block.clone(), left);
                    multiply_band::<FUSED, 1, PANEL_ROWS>(left, right, block.len(), sums, width);
                }
            }
        }
    }
}

/// Packs panels of `[depth][PANEL_COLUMNS]`.
fn pack_right(rhs: Operand, columns: usize, depth: Range<usize>, panels: &mut [f32]) {
    vectorized(
        #[inline(always)]
        || {
            if !rhs.runs_along_depth() {
                return rhs.deal::<PANEL_COLUMNS>(0..columns, depth, panels);
            }
            let mut lanes = [[0.0; DEPTH]; PANEL_COLUMNS];
            for (index, panel) in panels.chunks_exact_mut(PANEL_COLUMNS * PITCH).enumerate() {
                for (column, lane) in (index * PANEL_COLUMNS..columns).zip(&mut lanes) {
                    rhs.widen(column, depth.start, &mut lane[..depth.len()]);
                }
                for (step, values) in
                    (0..depth.len().min(DEPTH)).zip(panel.as_chunks_mut::<PANEL_COLUMNS>().0)
                {
                    for (value, lane) in values.iter_mut().zip(&lanes) {
                        *value = lane[step];
                    }
                }
            }
        },
    );
}

/// Adds the product of every pair of panels to `sums`. In a left panel, a value lies at
/// row · `ROW` + step · `STEP`.
fn multiply_band<const FUSED: bool, const ROW: usize, const STEP: usize>(
    left: &[f32],
    right: &[f32],
    depth: usize,
    sums: &mut [f32],
    width: usize,
) {
    vectorized(
        #[inline(always)]
        || {
            let (left, right) = (left.as_chunks().0, right.as_chunks().0);
            for (left, sums) in left.iter().zip(sums.chunks_exact_mut(PANEL_ROWS * width)) {
                for (panel, right) in right.iter().enumerate() {
                    let products = multiply_panels::<FUSED, ROW, STEP>(left, right, depth);
                    for (row, products) in products.iter().enumerate() {
                        let sums =
                            &mut sums[row * width + panel * PANEL_COLUMNS..][..PANEL_COLUMNS];
                        crate::host::math::add(sums, products);
                    }
                }
            }
        },
    );
}

#[inline(always)]
fn multiply_panels<const FUSED: bool, const ROW: usize, const STEP: usize>(
    left: &[f32; PANEL_ROWS * PITCH],
    right: &[f32; PANEL_COLUMNS * PITCH],
    depth: usize,
) -> [[f32; PANEL_COLUMNS]; PANEL_ROWS] {
    let mut sums = [[0.0; PANEL_COLUMNS]; PANEL_ROWS];
    // The redundant bound lets the compiler drop the index checks.
    for step in 0..depth.min(DEPTH) {
        let columns = right.as_chunks::<PANEL_COLUMNS>().0[step];
        for (row, sums) in sums.iter_mut().enumerate() {
            let a = left[row * ROW + step * STEP];
            for (sum, b) in sums.iter_mut().zip(columns) {
                *sum = if FUSED { a.mul_add(b, *sum) } else { a * b + *sum };
            }
        }
    }
    sums
}
