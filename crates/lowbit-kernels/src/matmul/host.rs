//! Threads take tiles of the output. Each widens its operands a block at a time, so that no FP32
//! copy of a whole operand exists and the sums do not depend on the number of threads.

use std::cell::RefCell;
use std::ops::Range;

use burn::backend::Flex;
use burn::tensor::DType;
use burn_flex::FlexTensor;
use rayon::prelude::*;

use super::packed::{BAND, BLOCK_COLUMNS, Operand, PANEL_COLUMNS, PANEL_ROWS, Workspace};
use super::{MatmulKernels, product_shape};
use crate::host::{Floats, FloatsMut, dense, row_length};

/// The more rows, the more use each packed block of the right operand gets.
const TILE_ROWS: usize = 528;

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
    let width = part_length(columns, BLOCK_COLUMNS, PANEL_COLUMNS);
    let across = columns.div_ceil(width);
    // Shorter tiles where there would be too few to share out evenly.
    let batches = shape.num_elements() / (stored_rows * columns);
    let bands = (3 * rayon::current_num_threads()).div_ceil(batches * across);
    let height = part_length(rows, rows.div_ceil(bands).clamp(BAND, TILE_ROWS), PANEL_ROWS);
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
    static WORKSPACE: RefCell<Workspace> = RefCell::default();
}

fn multiply(mut output: FlexTensor, lhs: FlexTensor, rhs: FlexTensor, start: Start) -> FlexTensor {
    let shape = lhs.layout().shape().clone();
    let (rows, depth) = (shape[shape.num_dims() - 2], row_length(&lhs));
    if rows == 0 || output.layout().num_elements() == 0 {
        return output;
    }
    let (lhs, rhs) = (with_dense_runs(lhs), with_dense_runs(rhs));
    tiles(&mut output, rows).into_par_iter().with_max_len(1).for_each(|mut tile| {
        WORKSPACE.with_borrow_mut(|workspace| {
            for (sums, row) in workspace.start(tile.rows.len(), tile.columns.len()).zip(&tile.rows)
            {
                match start {
                    Start::Zero => sums.fill(0.0),
                    Start::Bias(bias) => sums.copy_from_slice(&bias[tile.columns.clone()]),
                    Start::Output => row.widen(0, sums),
                }
            }
            let lhs = Operand::rows(&lhs, tile.batch, tile.first_row);
            workspace.add_product(
                lhs,
                Operand::columns(&rhs, tile.batch, tile.columns.start),
                depth,
            );
            for (sums, row) in workspace.sums().zip(&mut tile.rows) {
                row.narrow(0, sums);
            }
        });
    });
    output
}
