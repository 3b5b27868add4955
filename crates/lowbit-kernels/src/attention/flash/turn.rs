//! Takes the gradients of queries and keys back through their rotation, while they are in registers.

use super::fragment::{Pair, column_of, row_of};
use crate::attention::Setup;
use crate::cube::*;

/// Whether the kernels can do so for a table of so many `dims`. Each lane must hold both values of a pair,
/// and dropout or a wider head leaves no registers for the angles.
pub fn turns_back(dims: usize, Setup { heads, dropout, .. }: Setup) -> bool {
    (dims / 2).is_multiple_of(8) && heads.size() <= 128 && !dropout.is_active()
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

pub fn turn(table: Option<CubeTensor>, sample_rows: usize) -> TurnLaunch {
    let table = table.map(|it| if vector_width(&[&it]) > 1 { it } else { dense(it) });
    let [pitch, dims] = table.as_ref().map_or([0; 2], |it| [it.meta.strides()[0], row_length(it)]);
    TurnLaunch::new(table.map(CubeTensor::into_buffer_arg).into(), pitch, sample_rows, dims / 2)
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
