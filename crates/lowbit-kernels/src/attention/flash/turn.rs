//! Rotary positions inside attention. A cube turns its own queries, and the gradients of queries and keys are
//! turned back while they are in registers. Many cubes read each key, so those are turned beforehand.

use super::fragment::{Matrix, Pair, column_of, row_of};
use super::plan::{Plan, VECTOR};
use crate::attention::Setup;
use crate::cube::*;

/// Whether the kernels can do so for a table of so many `dims`. Each lane must hold both values of a pair,
/// and dropout or a wider head leaves no registers for the angles.
pub fn can_turn(dims: usize, Setup { heads, dropout, .. }: Setup) -> bool {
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
    /// Turns the cube's rows of `sample`, from `first` on, in place: the backward pass reads them too.
    pub fn forth<X: Float, N: Size>(
        &self,
        qkv: &mut [Vector<X, N>],
        matrix: &Matrix,
        sample: usize,
        first: usize,
        #[comptime] plan: Plan,
    ) {
        let vectors = comptime![self.pairs / VECTOR];
        #[comptime]
        if let ComptimeOption::Some(table) = &self.table {
            let end = min(first + comptime![plan.rows()], matrix.rows);
            #[unroll]
            for load in 0..comptime![(plan.rows() * vectors).div_ceil(plan.units())] {
                let index = load * comptime![plan.units()] + UNIT_POS as usize;
                let (row, vector) = (first + index / vectors, index % vectors);
                if row < end {
                    let entry = (sample * self.sample_rows + row) * self.pitch + vector * VECTOR;
                    let cos = entries::<N>(table, entry);
                    let sin = entries::<N>(table, entry + comptime![self.pairs]);
                    let at = matrix.row_start(row) + vector;
                    let (a, b) = (widen(qkv[at]), widen(qkv[at + vectors]));
                    qkv[at] = Vector::cast_from(a * cos - b * sin);
                    qkv[at + vectors] = Vector::cast_from(b * cos + a * sin);
                }
            }
            sync_cube();
        }
    }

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

#[cube]
fn entries<N: Size>(table: &[Pair<f32>], first: usize) -> Floats<N> {
    let mut values = Floats::<N>::new(0.0f32);
    #[unroll]
    for index in 0..VECTOR {
        values.insert(index, table[first / 2 + index / 2].extract(comptime![index % 2]));
    }
    values
}
