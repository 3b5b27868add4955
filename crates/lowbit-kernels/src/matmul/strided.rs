//! Tensors as BLAS describes them: dense runs at one pitch, in matrices at one stride.

/// A batch of matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrices {
    /// Whether the dense runs are the tensor's columns, not its rows.
    pub transposed: bool,
    /// The length of a run.
    pub run: usize,
    /// Runs per matrix.
    pub runs: usize,
    pub pitch: usize,
    pub stride: usize,
}

impl Matrices {
    /// `None` if BLAS cannot describe the layout. A dimension of length 1 may have any stride.
    pub fn of(shape: &[usize], strides: &[usize]) -> Option<Self> {
        let axes: Vec<_> = shape.iter().copied().zip(strides.iter().copied()).collect();
        let (outer, &[rows, columns]) = axes.split_last_chunk()?;
        let outer: Vec<_> = outer.iter().filter(|&&(length, _)| length > 1).collect();
        if outer.windows(2).any(|pair| pair[0].1 != pair[1].0 * pair[1].1) {
            return None;
        }
        let stride = outer.last().map_or(0, |&&(_, stride)| stride);
        let along = |transposed, (run, step): (usize, usize), (runs, pitch): (usize, usize)| {
            let pitch = if runs == 1 { run } else { pitch };
            let matrices = Self { transposed, run, runs, pitch, stride };
            ((step == 1 || run == 1) && pitch >= run).then_some(matrices)
        };
        along(false, columns, rows).or_else(|| along(true, rows, columns))
    }
}

/// `output = lhs × rhs`, for each of `batches`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub batches: usize,
    pub lhs: Matrices,
    pub rhs: Matrices,
    pub output: Matrices,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every layout of small tensors that is accepted puts every element where the strides do.
    #[test]
    fn a_description_finds_every_element() {
        let digits = |n: usize, of: &[usize]| -> [usize; 4] {
            std::array::from_fn(|axis| of[n / of.len().pow(axis as u32) % of.len()])
        };
        let mut accepted = 0;
        for shape in (0..81).map(|n| digits(n, &[1, 2, 3])) {
            for strides in (0..2401).map(|n| digits(n, &[0, 1, 2, 3, 6, 12, 18])) {
                let Some(matrices) = Matrices::of(&shape, &strides) else { continue };
                accepted += 1;
                let [_, inner, rows, columns] = shape;
                for n in 0..shape.iter().product() {
                    let (batch, row, column) =
                        (n / (rows * columns), n / columns % rows, n % columns);
                    let index = [batch / inner, batch % inner, row, column];
                    let (run, step) =
                        if matrices.transposed { (column, row) } else { (row, column) };
                    assert!(run < matrices.runs && step < matrices.run);
                    assert_eq!(
                        batch * matrices.stride + run * matrices.pitch + step,
                        index.iter().zip(strides).map(|(i, stride)| i * stride).sum::<usize>(),
                        "{shape:?} by {strides:?}"
                    );
                }
            }
        }
        assert!(accepted > 10_000);
    }

    #[test]
    fn padded_and_transposed_matrices_need_no_copy() {
        let flags = [[16, 1], [1, 8]].map(|strides| Matrices::of(&[5, 9], &strides));
        assert_eq!(flags.map(|matrices| matrices.map(|m| m.transposed)), [Some(false), Some(true)]);
    }
}
