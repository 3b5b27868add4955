//! What an instruction set does for a dot product.

use burn::tensor::DType;
use bytemuck::Pod;
use pulp::Simd;

use crate::host::Matrix;

/// The columns whose sums are in the registers together.
pub const COLUMNS: usize = 6;

pub trait Lanes: Copy + Send + Sync {
    type Vector: Pod + Send + Sync;
    /// The rows whose sums are in the registers together: 2 or 4.
    const ROWS: usize;
    const WORDS: usize = size_of::<Self::Vector>() / size_of::<f32>();
    /// The type that it multiplies.
    const DTYPE: DType = DType::F32;
    /// The terms of a sum that a vector holds.
    const TERMS: usize = size_of::<Self::Vector>() / Self::DTYPE.size();

    /// Calls `body`, compiled for this instruction set. Only what is inlined into it gains.
    fn run(self, body: impl FnOnce());

    /// Fills `words` with a row of `matrix`, and then with zeros.
    #[inline(always)]
    fn load(matrix: Matrix, row: usize, words: &mut [f32]) {
        let (values, padding) = words.split_at_mut(matrix.shape()[1]);
        matrix.widen_row(row, values);
        padding.fill(0.0);
    }

    fn multiply_add(self, a: Self::Vector, b: Self::Vector, sums: Self::Vector) -> Self::Vector;

    /// Adds all lanes of each vector to its sum.
    fn add_totals(self, vectors: [Self::Vector; COLUMNS], sums: &mut [f32; COLUMNS]);
}

/// FP32 arithmetic on any of pulp's instruction sets.
#[derive(Clone, Copy)]
pub struct Widened<S>(pub S);

impl<S: Simd> Lanes for Widened<S> {
    type Vector = S::f32s;
    const ROWS: usize = if S::REGISTER_COUNT < 32 { 2 } else { 4 };

    #[inline(always)]
    fn run(self, body: impl FnOnce()) {
        self.0.vectorize(body);
    }

    #[inline(always)]
    fn multiply_add(self, a: S::f32s, b: S::f32s, sums: S::f32s) -> S::f32s {
        // Without FMA in hardware, a fused product would cost a library call for each term.
        match S::IS_SCALAR {
            true => self.0.add_f32s(self.0.mul_f32s(a, b), sums),
            false => self.0.mul_add_f32s(a, b, sums),
        }
    }

    #[inline(always)]
    fn add_totals(self, vectors: [S::f32s; COLUMNS], sums: &mut [f32; COLUMNS]) {
        for (sum, vector) in sums.iter_mut().zip(vectors) {
            *sum += self.0.reduce_sum_f32s(vector);
        }
    }
}
