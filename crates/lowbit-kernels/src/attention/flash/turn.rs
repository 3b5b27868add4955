//! Takes the gradients of queries and keys back through their rotation, while they are in registers.

use super::fragment::{Pair, column_of, row_of};
use crate::RotaryTable;
use crate::cube::*;

/// Whether each lane holds both values of the pairs that `table` turns.
pub fn turns_back(table: &RotaryTable) -> bool {
    (table.dims() / 2).is_multiple_of(8)
}

#[derive(CubeLaunch, CubeType)]
pub struct Turn {
    table: ComptimeOption<Box<[Pair<f32>]>>,
    /// The values from one of its rows to the next.
    pitch: usize,
    /// The rows from one sample's to the next one's.
    sample_rows: usize,
    #[cube(comptime)]
    pairs: usize,
}

pub fn turn(table: Option<&CubeTensor>, sample_rows: usize) -> TurnLaunch {
    let [pitch, dims] = table.map_or([0; 2], |it| [it.meta.strides()[0], row_length(it)]);
    assert!(table.is_none_or(|it| it.meta.strides()[1] == 1 && pitch.is_multiple_of(2)));
    TurnLaunch::new(
        table.map(|it| it.clone().into_buffer_arg()).into(),
        pitch,
        sample_rows,
        dims / 2,
    )
}

#[cube]
impl Turn {
    /// For a lane's part of the rows of `sample` from `first` on. Rows past `last` take its angles.
    pub fn back(&self, values: &mut Array<f32>, sample: usize, first: usize, last: usize) {
        let pairs = comptime![self.pairs];
        #[comptime]
        if let ComptimeOption::Some(table) = &self.table {
            #[unroll]
            for index in 0..comptime![pairs / 4] {
                let row = sample * self.sample_rows + min(first + row_of(2 * index), last);
                let at = row * self.pitch + column_of(2 * index);
                let (cosines, sines) = (table[at / 2], table[(at + pairs) / 2]);
                #[unroll]
                for half in 0..2usize {
                    let (cos, sin) = (cosines.extract(half), sines.extract(half));
                    let (leading, partner) = (2 * index + half, 2 * index + half + pairs / 2);
                    let (a, b) = (values[leading], values[partner]);
                    values[leading] = a * cos + b * sin;
                    values[partner] = b * cos - a * sin;
                }
            }
        }
    }
}
