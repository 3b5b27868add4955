//! One type for the forms that a weight's codes can have.

use std::ops::Range;

use burn::tensor::{DType, Int, Tensor};

use crate::{Int8Matrix, Nf4Matrix, SquareSums, convert};

/// About so many rows speak for a matrix in [`Coded::error_against`].
const SAMPLE_ROWS: usize = 64;

/// A matrix that is stored in fewer bits than a float has.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "what holds one for long has it in a box")]
pub enum Coded {
    /// With a scale for each row.
    Int8(Int8Matrix),
    /// With a quantised scale for each 64 elements.
    Nf4(Nf4Matrix),
}

impl Coded {
    /// Its rows and columns.
    pub fn dims(&self) -> [usize; 2] {
        match self {
            Self::Int8(matrix) => matrix.dims(),
            Self::Nf4(matrix) => matrix.dims(),
        }
    }

    /// What its codes and scales take.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Int8(matrix) => Int8Matrix::bytes(matrix.dims()),
            Self::Nf4(matrix) => Nf4Matrix::bytes(matrix.dims()),
        }
    }

    /// The values that it stands for.
    pub fn dequantize(&self, dtype: DType) -> Tensor<2> {
        match self {
            Self::Int8(matrix) => matrix.dequantize(dtype),
            Self::Nf4(matrix) => matrix.dequantize(dtype),
        }
    }

    /// How far it is from `original`, relative to that and in the L2 norm, on evenly spaced rows.
    /// `None` if those are all zeros. This waits for the device.
    ///
    /// # Panics
    /// If `original` has another shape.
    pub fn error_against(&self, original: Tensor<2>) -> Option<f64> {
        let ([count, _], original) = (self.dims(), original.inner());
        assert_eq!(original.dims(), self.dims(), "the shape of the original");
        let rows: Vec<_> =
            (0..count).step_by(count.div_ceil(SAMPLE_ROWS)).map(|row| row as i32).collect();
        let rows = Tensor::<1, Int>::from_data(&rows[..], (&original.device(), DType::I32));
        let exact = convert(original.select(0, rows.clone()), DType::F32);
        let mut sums = SquareSums::default();
        sums.push(self.select(rows, DType::F32) - exact.clone());
        sums.push(exact);
        let sums: Vec<f64> = sums.finish()?.into_data().iter().collect();
        (sums[1] != 0.0).then(|| (sums[0] / sums[1]).sqrt())
    }

    /// The values of the rows that `ids` names.
    pub(crate) fn select(&self, ids: Tensor<1, Int>, dtype: DType) -> Tensor<2> {
        match self {
            Self::Int8(matrix) => matrix.select(ids).dequantize(dtype),
            Self::Nf4(matrix) => matrix.select(ids, dtype),
        }
    }

    pub(crate) fn rows(&self, run: &Range<usize>) -> Self {
        match self {
            Self::Int8(matrix) => Self::Int8(matrix.rows(run.start, run.len())),
            Self::Nf4(matrix) => Self::Nf4(matrix.rows(run)),
        }
    }
}
