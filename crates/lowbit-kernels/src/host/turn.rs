//! Transposes a block of words.

use bytemuck::cast;

use super::cpu::{self, Cpu, Eight, Kernel};

/// Makes each of the columns of `shape` in `source` a row of `target`. Each comes with the words from one
/// of its rows to the next.
pub fn turn_words(source: (&[i32], usize), shape: [usize; 2], target: (&mut [i32], usize)) {
    cpu::dispatch(Turn { source, shape, target });
}

struct Turn<'a> {
    source: (&'a [i32], usize),
    shape: [usize; 2],
    target: (&'a mut [i32], usize),
}

impl Kernel for Turn<'_> {
    fn run(self, cpu: impl Cpu) {
        let Self { source: (source, from), shape: [rows, columns], target: (target, to) } = self;
        let [whole_rows, whole_columns] = [rows, columns].map(|size| size / 8 * 8);
        cpu.run(
            #[inline(always)]
            || {
                for row in (0..whole_rows).step_by(8) {
                    for column in (0..whole_columns).step_by(8) {
                        let mut square: Eight<Eight<i32>> = Default::default();
                        for (offset, run) in square.iter_mut().enumerate() {
                            run.copy_from_slice(&source[(row + offset) * from + column..][..8]);
                        }
                        let turned: Eight<Eight<i32>> = cast(cpu.transpose(cast(square)));
                        for (offset, run) in turned.iter().enumerate() {
                            target[(column + offset) * to + row..][..8].copy_from_slice(run);
                        }
                    }
                }
            },
        );
        for row in if whole_columns < columns { 0 } else { whole_rows }..rows {
            for column in if row < whole_rows { whole_columns } else { 0 }..columns {
                target[column * to + row] = source[row * from + column];
            }
        }
    }
}
