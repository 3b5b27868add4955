//! Turns a matrix's columns of codes into rows.

use rayon::prelude::*;

use crate::host::integer::Codes;
use crate::host::{turn_words, vectorized};
use crate::int8::{PADDING, pitch};

/// A square at a time, whose rows and columns are a cache line each. Four rows are joined into words
/// first, which leaves a quarter as many values to move.
pub fn transpose(codes: Codes, output: &mut [i32]) {
    let (rows, pitch) = (codes.count(), pitch(codes.count()));
    output.par_chunks_mut(PADDING * pitch).enumerate().for_each(|(panel, output)| {
        let run = |row: usize| match row < rows {
            true => bytemuck::cast_slice::<_, u8>(codes.row(row)).as_chunks().0[panel],
            false => [0; PADDING],
        };
        vectorized(
            #[inline(always)]
            || {
                for first in (0..rows).step_by(PADDING) {
                    let mut joined = [[0; PADDING]; PADDING / 4];
                    for (joined, row) in joined.iter_mut().zip((first..).step_by(4)) {
                        let runs = [run(row), run(row + 1), run(row + 2), run(row + 3)];
                        for (i, word) in joined.iter_mut().enumerate() {
                            *word = i32::from_le_bytes([
                                runs[0][i], runs[1][i], runs[2][i], runs[3][i],
                            ]);
                        }
                    }
                    let shape = [PADDING / 4, output.len() / pitch];
                    turn_words(
                        (joined.as_flattened(), PADDING),
                        shape,
                        (&mut output[first / 4..], pitch),
                    );
                }
            },
        );
    });
}
