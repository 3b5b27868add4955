//! Threads take tiles of the output. Each widens its operands a block at a time, so that no FP32
//! copy of a whole operand exists and the sums do not depend on the number of threads.

use std::cell::RefCell;
use std::ops::Range;

use burn::backend::Flex;
use burn::tensor::DType;
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::{MatmulKernels, product_shape};
use crate::host::{Floats, FloatsMut, dense, row_length};

const TILE_ROWS: usize = 512;
const TILE_COLUMNS: usize = 384;
const DEPTH: usize = 384;

impl MatmulKernels for Flex {
    fn product(lhs: FlexTensor, rhs: FlexTensor, dtype: DType) -> FlexTensor {
        let shape = product_shape(lhs.layout().shape(), rhs.layout().shape());
        multiply(FlexTensor::empty(shape, dtype), lhs, rhs, Start::Zero)
    }

    fn product_with_bias(lhs: FlexTensor, rhs: FlexTensor, bias: FlexTensor) -> FlexTensor {
        let shape = product_shape(lhs.layout().shape(), rhs.layout().shape());
        let bias = Floats::of(&dense(bias)).to_vec();
        multiply(FlexTensor::empty(shape, lhs.dtype()), lhs, rhs, Start::Bias(&bias))
    }

    fn add_product(total: FlexTensor, lhs: FlexTensor, rhs: FlexTensor) -> FlexTensor {
        multiply(dense(total), lhs, rhs, Start::Output)
    }
}

/// What the product is added to.
#[derive(Clone, Copy)]
enum Start<'a> {
    Zero,
    Bias(&'a [f32]),
    Output,
}

/// One matrix of a batch, seen as lanes (rows of the left operand, columns of the right) that
/// run along the summed dimension. One of the two strides is 1.
#[derive(Clone, Copy)]
pub(super) struct Operand<'a> {
    pub data: Floats<'a>,
    pub offset: usize,
    pub lane_stride: usize,
    pub depth_stride: usize,
}

impl<'a> Operand<'a> {
    fn new(tensor: &'a FlexTensor, batch: usize, lanes_are_rows: bool) -> Self {
        let layout = tensor.layout();
        let (shape, strides) = (layout.shape(), layout.strides());
        let rank = strides.len();
        let (mut offset, mut rest) = (layout.start_offset(), batch);
        for axis in (0..rank - 2).rev() {
            offset += rest % shape[axis] * strides[axis] as usize;
            rest /= shape[axis];
        }
        let (row, column) = (strides[rank - 2] as usize, strides[rank - 1] as usize);
        let (lane_stride, depth_stride) =
            if lanes_are_rows { (row, column) } else { (column, row) };
        Self { data: Floats::storage(tensor), offset, lane_stride, depth_stride }
    }

    fn widen(
        &self,
        lanes: &Range<usize>,
        depth: &Range<usize>,
        out: &mut Vec<f32>,
    ) -> (isize, isize) {
        out.resize(lanes.len() * depth.len(), 0.0);
        let first = self.offset + lanes.start * self.lane_stride + depth.start * self.depth_stride;
        if self.depth_stride == 1 {
            for (i, run) in out.chunks_mut(depth.len()).enumerate() {
                self.data.widen(first + i * self.lane_stride, run);
            }
            (depth.len() as isize, 1)
        } else {
            for (i, run) in out.chunks_mut(lanes.len()).enumerate() {
                self.data.widen(first + i * self.depth_stride, run);
            }
            (1, lanes.len() as isize)
        }
    }
}

/// The tensor itself if its rows or its columns are dense, or else a copy.
fn with_dense_runs(tensor: FlexTensor) -> FlexTensor {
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

/// A rectangle of one output matrix.
struct Tile<'a> {
    batch: usize,
    first_row: usize,
    columns: Range<usize>,
    rows: Vec<FloatsMut<'a>>,
}

/// Cuts `size` into equal parts of at most `limit`, in multiples of `unit`.
fn part_length(size: usize, limit: usize, unit: usize) -> usize {
    size.div_ceil(size.div_ceil(limit)).next_multiple_of(unit)
}

/// Cuts the first `rows` rows of each matrix in `output` into tiles.
fn tiles(output: &mut FlexTensor, rows: usize) -> Vec<Tile<'_>> {
    let shape = output.layout().shape().clone();
    let (stored_rows, columns) = (shape[shape.num_dims() - 2], row_length(output));
    let height = part_length(rows, TILE_ROWS, 1);
    let width = part_length(columns, TILE_COLUMNS, 16);
    let across = columns.div_ceil(width);
    let mut tiles = Vec::new();
    for (batch, matrix) in FloatsMut::of(output).chunks(stored_rows * columns).enumerate() {
        for (first_row, row) in matrix.chunks(columns).take(rows).enumerate() {
            if first_row % height == 0 {
                tiles.extend((0..columns).step_by(width).map(|first| Tile {
                    batch,
                    first_row,
                    columns: first..columns.min(first + width),
                    rows: Vec::with_capacity(height),
                }));
            }
            let band = tiles.len() - across;
            for (tile, piece) in tiles[band..].iter_mut().zip(row.chunks(width)) {
                tile.rows.push(piece);
            }
        }
    }
    tiles
}

thread_local! {
    static SCRATCH: RefCell<[Vec<f32>; 3]> = RefCell::default();
}

fn multiply(mut output: FlexTensor, lhs: FlexTensor, rhs: FlexTensor, start: Start) -> FlexTensor {
    let shape = lhs.layout().shape().clone();
    let (rows, depth) = (shape[shape.num_dims() - 2], row_length(&lhs));
    if rows == 0 || output.layout().num_elements() == 0 {
        return output;
    }
    let (lhs, rhs) = (with_dense_runs(lhs), with_dense_runs(rhs));
    tiles(&mut output, rows).into_par_iter().with_max_len(1).for_each(|mut tile| {
        SCRATCH.with_borrow_mut(|[sums, left, right]| {
            let lhs = Operand::new(&lhs, tile.batch, true);
            let rhs = Operand::new(&rhs, tile.batch, false);
            let rows = tile.first_row..tile.first_row + tile.rows.len();
            let width = tile.columns.len();
            sums.resize(rows.len() * width, 0.0);
            for (sums, row) in sums.chunks_mut(width).zip(&tile.rows) {
                match start {
                    Start::Zero => sums.fill(0.0),
                    Start::Bias(bias) => sums.copy_from_slice(&bias[tile.columns.clone()]),
                    Start::Output => row.widen(0, sums),
                }
            }
            for first in (0..depth).step_by(DEPTH) {
                let block = first..depth.min(first + DEPTH);
                let (lr, lc) = lhs.widen(&rows, &block, left);
                let (rc, rr) = rhs.widen(&tile.columns, &block, right);
                // SAFETY: the three buffers were just sized for these dimensions and strides.
                unsafe {
                    gemm::gemm(
                        rows.len(),
                        width,
                        block.len(),
                        sums.as_mut_ptr(),
                        1,
                        width as isize,
                        true,
                        left.as_ptr(),
                        lc,
                        lr,
                        right.as_ptr(),
                        rc,
                        rr,
                        1.0,
                        1.0,
                        false,
                        false,
                        false,
                        gemm::Parallelism::None,
                    );
                }
            }
            for (sums, row) in sums.chunks(width).zip(&mut tile.rows) {
                row.narrow(0, sums);
            }
        });
    });
    output
}
