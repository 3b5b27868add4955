//! What a product is added to.

use std::ops::Range;

use crate::host::prefetch::Prefetch;
use crate::host::{Matrix, MatrixMut, math, vectorized};

#[derive(Clone, Copy)]
pub enum Start<'a> {
    /// One value for each column, a matrix of the output's shape, both or neither.
    Terms {
        bias: Option<&'a [f32]>,
        addend: Option<Matrix<'a>>,
    },
    Output,
}

impl<'a> Start<'a> {
    pub const ZERO: Self = Self::bias(None);

    pub const fn bias(bias: Option<&'a [f32]>) -> Self {
        Self::Terms { bias, addend: None }
    }

    pub(super) fn is_zero(self) -> bool {
        matches!(self, Self::Terms { bias: None, addend: None })
    }

    pub fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let Self::Terms { bias, addend } = self else { return self };
        Self::Terms {
            bias: bias.map(|bias| &bias[columns.clone()]),
            addend: addend.map(|addend| addend.rows(rows).columns(columns)),
        }
    }

    /// Sets the first sums of a row. Zeros are left to the caller.
    pub fn load(self, output: &mut MatrixMut, row: usize, sums: &mut [f32]) {
        match self {
            Self::Output => output.row(row).widen(0, sums),
            Self::Terms { bias: None, addend: None } => {}
            Self::Terms { bias: Some(bias), addend: None } => sums.copy_from_slice(bias),
            Self::Terms { bias, addend: Some(addend) } => {
                addend.widen_row(row, sums);
                vectorized(
                    #[inline(always)]
                    || math::add(sums, bias.unwrap_or_default()),
                );
            }
        }
    }

    pub(super) fn prefetch(self, output: &MatrixMut, rows: Range<usize>, turns: usize) -> Prefetch {
        match self {
            Self::Output => output.prefetch(rows, turns),
            Self::Terms { addend: Some(addend), .. } => addend.rows(rows).prefetch(turns),
            Self::Terms { addend: None, .. } => Prefetch::default(),
        }
    }
}
