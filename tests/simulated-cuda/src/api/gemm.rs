//! What cuBLASLt computes, and what `cublasLt.h` and its manual ask of a product's description.

use crate::Outcome;
use crate::memory::Memory;
use crate::number::Float;

/// A batch of matrices, column by column. Lengths are in elements.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    pub kind: Float,
    pub rows: usize,
    pub columns: usize,
    pub leading: usize,
    pub batches: usize,
    pub stride: usize,
}

impl Layout {
    fn column(&self, start: u64, batch: usize, column: usize) -> u64 {
        start + ((batch * self.stride + column * self.leading) * self.kind.size()) as u64
    }

    /// One matrix, dense and by columns, after it is transposed if asked.
    fn read(&self, from: &mut Memory, start: u64, batch: usize, flip: bool) -> Outcome<Vec<f32>> {
        let mut values = vec![0.0; self.rows * self.columns];
        for column in 0..self.columns {
            let bytes =
                from.read(self.column(start, batch, column), self.rows * self.kind.size())?;
            for (row, value) in self.kind.decode(bytes).enumerate() {
                values[if flip { row * self.columns + column } else { column * self.rows + row }] =
                    value;
            }
        }
        Ok(values)
    }

    fn shape(&self, flip: bool) -> [usize; 2] {
        if flip { [self.columns, self.rows] } else { [self.rows, self.columns] }
    }
}

/// What the bias's address is for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Epilogue {
    #[default]
    None,
    /// It has a term for each row of D.
    Bias,
    /// It gets the sum of each column of op(B).
    BiasGradient,
}

/// D = alpha · op(A) · op(B) + beta · C + bias.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gemm {
    /// Of A, B, C and D.
    pub layouts: [Layout; 4],
    pub transposed: [bool; 2],
    pub epilogue: Epilogue,
}

impl Gemm {
    pub fn depth(&self) -> usize {
        self.layouts[0].shape(self.transposed[0])[1]
    }

    pub fn check(&self, capability: u32) -> Outcome {
        let [a, b, c, d] = self.layouts;
        for it in self.layouts {
            require!(it.rows * it.columns * it.batches > 0, "a matrix is empty: {it:?}");
            require!(it.leading >= it.rows, "columns overlap: {it:?}");
            require!(it.batches == d.batches, "the batch counts differ: {self:?}");
        }
        let ([m, k], [depth, n]) = (a.shape(self.transposed[0]), b.shape(self.transposed[1]));
        let fits = k == depth && [c, d].iter().all(|it| it.shape(false) == [m, n]);
        require!(fits, "the shapes do not fit: {self:?}");
        let is_listed =
            a.kind == b.kind && c.kind == d.kind && [a.kind, Float::F32].contains(&d.kind);
        require!(is_listed, "no product has these types: {self:?}");
        require!(a.kind != Float::Bf16 || capability >= 80, "BF16 needs sm_80");
        let is_summable = self.transposed[1] && d.batches == 1;
        require!(self.epilogue != Epilogue::BiasGradient || is_summable, "B cannot be summed");
        let is_apart = d.stride >= (n - 1) * d.leading + m
            || (d.stride >= m && d.leading >= (d.batches - 1) * d.stride + m);
        require!(d.batches == 1 || is_apart, "the results overlap: {d:?}");
        Ok(())
    }

    pub fn run(
        &self,
        memory: &mut Memory,
        [a, b, c, d]: [u64; 4],
        bias: u64,
        [alpha, beta]: [f32; 2],
    ) -> Outcome {
        let ([left, right, addend, result], depth) = (self.layouts, self.depth());
        require!(c != d || addend == result, "in place, C and D must have one layout");
        require!(![a, b].contains(&d), "D is also an operand");
        let (rows, kind) = (result.rows, result.kind);
        let terms: Vec<f32> = match self.epilogue {
            Epilogue::Bias => kind.decode(memory.read(bias, rows * kind.size())?).collect(),
            _ => vec![0.0; rows],
        };
        for batch in 0..result.batches {
            let left = left.read(memory, a, batch, self.transposed[0])?;
            let right = right.read(memory, b, batch, self.transposed[1])?;
            if self.epilogue == Epilogue::BiasGradient {
                memory.write(bias, &kind.encode(right.chunks(depth).map(|it| it.iter().sum())))?;
            }
            let addend = match beta {
                0.0 => vec![0.0; rows * result.columns],
                _ => addend.read(memory, c, batch, false)?,
            };
            for (column, (factors, addend)) in
                right.chunks(depth).zip(addend.chunks(rows)).enumerate()
            {
                let mut sums = vec![0.0; rows];
                for (factor, terms) in factors.iter().zip(left.chunks(rows)) {
                    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
                }
                let values =
                    (0..rows).map(|row| alpha * sums[row] + beta * addend[row] + terms[row]);
                memory.write(result.column(d, batch, column), &kind.encode(values))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gemm(shapes: [[usize; 3]; 3], kinds: [Float; 2]) -> Gemm {
        let layouts = [0, 1, 2, 2].map(|index| {
            let ([rows, columns, leading], kind) = (shapes[index], kinds[index / 2]);
            Layout { kind, rows, columns, leading, batches: 1, stride: 0 }
        });
        Gemm { layouts, transposed: [true, false], epilogue: Epilogue::Bias }
    }

    const SHAPES: [[usize; 3]; 3] = [[3, 2, 4], [3, 1, 3], [2, 1, 2]];

    #[test]
    fn matrices_lie_by_columns_and_a_bias_has_a_value_for_each_row() {
        let mut memory = Memory::new(0, 1000);
        let [a, b, d, bias] =
            [&[1., 2., 3., f32::NAN, 4., 5., 6.][..], &[1., 10., 100.], &[0.5, 0.25], &[1e3, 2e3]]
                .map(|values| {
                    let address = memory.allocate(4 * values.len()).unwrap();
                    memory.write(address, &Float::F32.encode(values.iter().copied())).unwrap();
                    address
                });
        gemm(SHAPES, [Float::F32; 2]).run(&mut memory, [a, b, d, d], bias, [1.0, 1.0]).unwrap();
        let result: Vec<_> = Float::F32.decode(memory.read(d, 8).unwrap()).collect();
        assert_eq!(result, [1321.5, 2654.25]);
    }

    #[test]
    fn forbidden_descriptions_are_faults() {
        assert_eq!(gemm(SHAPES, [Float::Bf16, Float::F32]).check(80), Ok(()));
        for (shapes, kinds, words) in [
            (SHAPES, [Float::Bf16; 2], "needs sm_80"),
            (SHAPES, [Float::F32, Float::F16], "these types"),
            ([[3, 2, 2], SHAPES[1], SHAPES[2]], [Float::F16; 2], "columns overlap"),
            ([[2, 3, 4], SHAPES[1], SHAPES[2]], [Float::F16; 2], "do not fit"),
        ] {
            assert!(gemm(shapes, kinds).check(75).unwrap_err().contains(words), "{words}");
        }
    }
}
