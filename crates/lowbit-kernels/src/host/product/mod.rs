//! Matrix products, in the manner of BLIS.
//!
//! A fast product must copy its operands into cache-sized panels anyway, so widening 16-bit values in
//! that copy is free, and decoding a weight's codes nearly so. The `gemm` crate can only be handed
//! FP32 that was widened beforehand, or else rounds its partial sums to FP16.
//!
//! The order of an element's sum depends on the depth alone, so however an output is cut into
//! tiles, the bits are the same.

mod arithmetic;
mod blocks;
mod dots;
mod micro;
mod pack;
mod packed;
mod start;
#[cfg(test)]
mod tests;
mod tiling;
mod vector;
mod words;
#[cfg(target_arch = "x86_64")]
mod x86;

use burn::tensor::DType;

use super::{Matrix, MatrixMut};
pub use micro::host_favors_bf16;
pub use packed::Packed;
pub use start::Start;
pub use tiling::Work;

/// Rows of sums in the registers.
const PANEL_ROWS: usize = 6;
/// The most words that are summed in one pass over a tile.
const STEPS: usize = 512;
/// Steps that a panel has room for. Packing may spill into the spare ones, and without them the same
/// step of every panel would fall into one set of the cache.
const PITCH: usize = STEPS + 8;
/// A packed block of the right operand is 256 KiB, half of a small L2 cache.
const BLOCK_COLUMNS: usize = 256;
/// Rows that are packed together from a left operand with dense columns.
const BAND: usize = 16 * PANEL_ROWS;

/// `output = start + lhs × rhs`, summed in FP32 and rounded once.
pub struct Product<'a> {
    pub lhs: Matrix<'a>,
    pub rhs: Matrix<'a>,
    pub start: Start<'a>,
    pub output: MatrixMut<'a>,
}

impl Product<'_> {
    /// That of the left operand, and of the right unless that has codes.
    fn dtype(&self) -> DType {
        self.lhs.data.dtype().expect("only a right operand has codes")
    }

    fn tiles(self, shape: [usize; 2]) -> impl Iterator<Item = Self> {
        let Self { lhs, rhs, start, output } = self;
        let ([rows, depth], [rhs_depth, columns]) = (lhs.shape(), rhs.shape());
        assert!(depth == rhs_depth && output.shape() == [rows, columns]);
        output.tiles(shape).map(move |(output, [rows, columns])| Self {
            lhs: lhs.rows(rows.clone()),
            rhs: rhs.columns(columns.clone()),
            output,
            start: start.part(rows, columns),
        })
    }
}
