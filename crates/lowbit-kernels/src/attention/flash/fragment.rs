//! Which values of a matrix each lane has, and where they lie in global memory.
//!
//! A warp holds a matrix of 16 rows as the tensor cores want it. Lane 4g + t has rows g and g + 8,
//! and of every eight columns, 2t and 2t + 1. Its values are ordered by the group of eight columns,
//! then by row, then by column. Operands hold the same values in pairs, so the result of one
//! product becomes the left operand of the next without leaving its registers.

use super::plan::{BLOCK, Plan, VECTOR, WARP};
use crate::cube::*;

pub type Pair<X> = Vector<X, Const<2>>;

#[cube]
pub fn lane() -> usize {
    UNIT_POS as usize % WARP
}

/// This warp's first row among the cube's.
#[cube]
pub fn first_row() -> usize {
    UNIT_POS as usize / WARP * BLOCK
}

/// The row among the cube's of value `index` of this lane.
#[cube]
pub fn row_of(index: usize) -> usize {
    first_row() + lane() / 4 + index / 2 % 2 * 8
}

#[cube]
pub fn column_of(index: usize) -> usize {
    index / 4 * 8 + lane() % 4 * 2 + index % 2
}

/// A lane's part of a matrix of zeros.
#[cube]
pub fn zeros(#[comptime] columns: usize) -> Array<f32> {
    let mut values = Array::new(comptime![columns / 2]);
    #[unroll]
    for index in 0..comptime![columns / 2] {
        values[index] = 0.0;
    }
    values
}

/// Where one head's `[positions, head size]` matrix lies in a buffer, in elements.
#[derive(CubeType)]
pub struct Matrix {
    pub start: usize,
    pub stride: usize,
    pub rows: usize,
}

#[cube]
impl Matrix {
    pub fn up_to(&self, rows: usize) -> Matrix {
        Matrix { start: self.start, stride: self.stride, rows }
    }

    /// The matrix that lies so many `columns` further on.
    pub fn beside(&self, columns: usize) -> Matrix {
        Matrix { start: self.start + columns, stride: self.stride, rows: self.rows }
    }

    /// Where `row` starts, in vectors. Past the end, the last row repeats.
    pub fn row_start(&self, row: usize) -> usize {
        (self.start + min(row, self.rows - 1) * self.stride) / VECTOR
    }

    /// Rounds a lane's part of the rows from `first` on into `buffer`.
    pub fn write<X: Float>(
        &self,
        buffer: &mut [Pair<X>],
        first: usize,
        values: &Array<f32>,
        #[comptime] plan: Plan,
    ) {
        #[unroll]
        for index in 0..comptime![plan.head_size / 4] {
            let row = first + row_of(2 * index);
            if row < self.rows {
                let at = self.start + row * self.stride + column_of(2 * index);
                buffer[at / 2] = pair::<X>(values[2 * index], values[2 * index + 1]);
            }
        }
    }
}

#[cube]
pub fn pair<X: Float>(first: f32, second: f32) -> Pair<X> {
    let mut pair = Pair::<f32>::new(first);
    pair.insert(1usize, second);
    Vector::cast_from(pair)
}
