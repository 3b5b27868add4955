//! Rows of one head in shared memory, and a warp's products with them.
//!
//! A warp holds a matrix of 16 rows as the tensor cores want it. Lane 4g + t has rows g and g + 8,
//! and of every eight columns, 2t and 2t + 1. Its values are ordered by the group of eight columns,
//! then by row, then by column. Operands hold the same values in pairs, so the result of one
//! product becomes the left operand of the next without leaving its registers.

use cubecl::cmma::{MatrixIdent, MmaDefinition};

use super::{BLOCK, Cores, Plan, WARP};
use crate::cube::*;

pub type Pair<X> = Vector<X, Const<2>>;

/// Rows lie this many elements further apart than they are long, so that `ldmatrix` meets no bank
/// twice.
const SKEW: usize = 8;
/// What a lane contributes to one product: eight values of the left operand, and four of the right.
const OPERANDS: usize = 12;

#[cube]
fn lane() -> usize {
    UNIT_POS as usize % WARP
}

/// The row among the cube's of value `index` of this lane.
#[cube]
pub fn row_of(index: usize) -> usize {
    UNIT_POS as usize / WARP * BLOCK + lane() / 4 + index / 2 % 2 * 8
}

#[cube]
pub fn column_of(index: usize) -> usize {
    index / 4 * 8 + lane() % 4 * 2 + index % 2
}

/// A lane's part of a matrix of zeros.
#[cube]
pub fn zeros(#[comptime] columns: usize) -> Array<f32> {
    let mut values = Array::new(comptime![columns / 2]);
    #[unroll]
    for index in 0..comptime![columns / 2] {
        values[index] = 0.0;
    }
    values
}

/// Where one head's `[positions, head size]` matrix lies in a buffer, in elements.
#[derive(CubeType)]
pub struct Matrix {
    pub start: usize,
    pub stride: usize,
    pub rows: usize,
}

#[cube]
impl Matrix {
    /// Rounds a lane's part of the rows from `first` on into `buffer`.
    pub fn write<X: Float>(
        &self,
        buffer: &mut [Pair<X>],
        first: usize,
        values: &Array<f32>,
        #[comptime] plan: Plan,
    ) {
        #[unroll]
        for index in 0..comptime![plan.head_size / 4] {
            let row = first + row_of(2 * index);
            if row < self.rows {
                let at = self.start + row * self.stride + column_of(2 * index);
                buffer[at / 2] = pair::<X>(values[2 * index], values[2 * index + 1]);
            }
        }
    }
}

#[cube]
pub fn pair<X: Float>(first: f32, second: f32) -> Pair<X> {
    let mut pair = Pair::<f32>::new(first);
    pair.insert(1usize, second);
    Vector::cast_from(pair)
}

#[derive(CubeType)]
pub struct Stage<X: Float, N: Size> {
    shared: Shared<[Vector<X, N>]>,
    /// The next tile, on its way from global memory while the warp works on this one.
    ahead: Array<Vector<X, N>>,
    /// Where emulated cores exchange their operands.
    exchange: Shared<[f32]>,
    #[cube(comptime)]
    plan: Plan,
}

impl Plan {
    /// Vectors per row.
    fn vectors(&self) -> usize {
        self.head_size / self.vector
    }

    /// Vectors from one row of a stage to the next.
    fn pitch(&self) -> usize {
        (self.head_size + SKEW) / self.vector
    }

    /// Loads per unit that fetch so many rows.
    fn loads(&self, rows: usize) -> usize {
        (rows * self.vectors()).div_ceil(self.units())
    }
}

#[cube]
impl<X: Float, N: Size> Stage<X, N> {
    pub fn new(#[comptime] plan: Plan) -> Stage<X, N> {
        let exchanged =
            comptime![if plan.cores == Cores::Emulated { plan.units() * OPERANDS } else { 4 }];
        Stage::<X, N> {
            shared: Shared::new_aligned_slice(comptime![plan.rows() * plan.pitch()], 16usize),
            ahead: Array::new(comptime![plan.loads(plan.rows())]),
            exchange: Shared::new_aligned_slice(exchanged, 16usize),
            plan,
        }
    }

    /// Starts to load `count` rows from `first` on. Past the end, the last row repeats.
    pub fn fetch(
        &mut self,
        buffer: &[Vector<X, N>],
        matrix: &Matrix,
        first: usize,
        #[comptime] count: usize,
    ) {
        let plan = comptime![self.plan];
        #[unroll]
        for load in 0..comptime![plan.loads(count)] {
            let index = load * comptime![plan.units()] + UNIT_POS as usize;
            let row = min(first + index / comptime![plan.vectors()], matrix.rows - 1);
            let start = (matrix.start + row * matrix.stride) / comptime![plan.vector];
            self.ahead[load] = buffer[start + index % comptime![plan.vectors()]];
        }
    }

    /// Puts the fetched rows into shared memory. It needs a barrier on either side.
    pub fn publish(&mut self, #[comptime] count: usize) {
        let plan = comptime![self.plan];
        #[unroll]
        for load in 0..comptime![plan.loads(count)] {
            let index = load * comptime![plan.units()] + UNIT_POS as usize;
            let start = index / comptime![plan.vectors()] * comptime![plan.pitch()];
            self.shared[start + index % comptime![plan.vectors()]] = self.ahead[load];
        }
    }

    /// This warp's share of the cube's rows from `first` on, as a left operand.
    pub fn own(
        &mut self,
        buffer: &[Vector<X, N>],
        matrix: &Matrix,
        first: usize,
    ) -> Array<Pair<X>> {
        let plan = comptime![self.plan];
        self.fetch(buffer, matrix, first, comptime![plan.rows()]);
        sync_cube();
        self.publish(comptime![plan.rows()]);
        sync_cube();
        let mut operand = Array::new(comptime![plan.head_size / 4]);
        #[unroll]
        for step in 0..comptime![plan.head_size / BLOCK] {
            let block = self.block(UNIT_POS as usize / WARP * BLOCK, step * BLOCK, false);
            #[unroll]
            for quarter in 0..4usize {
                operand[4 * step + quarter] = block[quarter];
            }
        }
        operand
    }

    /// `left` times the transposed tile.
    pub fn scores(&mut self, left: &Array<Pair<X>>) -> Array<f32> {
        let plan = comptime![self.plan];
        let mut sums = zeros(comptime![plan.tile]);
        #[unroll]
        for step in 0..comptime![plan.head_size / BLOCK] {
            let mut operand = Array::new(4usize);
            #[unroll]
            for quarter in 0..4usize {
                operand[quarter] = left[4 * step + quarter];
            }
            #[unroll]
            for group in 0..comptime![plan.tile / BLOCK] {
                let block = self.block(group * BLOCK, step * BLOCK, false);
                self.multiply(&operand, block[0], block[2], &mut sums, 8 * group);
                self.multiply(&operand, block[1], block[3], &mut sums, 8 * group + 4);
            }
        }
        sums
    }

    /// Adds `weights`, rounded to `X`, times the tile to `sums`.
    pub fn mix(&mut self, weights: &Array<f32>, sums: &mut Array<f32>) {
        let plan = comptime![self.plan];
        #[unroll]
        for step in 0..comptime![plan.tile / BLOCK] {
            let mut operand = Array::new(4usize);
            #[unroll]
            for quarter in 0..4usize {
                let index = 8 * step + 2 * quarter;
                operand[quarter] = pair::<X>(weights[index], weights[index + 1]);
            }
            #[unroll]
            for group in 0..comptime![plan.head_size / BLOCK] {
                let block = self.block(step * BLOCK, group * BLOCK, true);
                self.multiply(&operand, block[0], block[1], sums, 8 * group);
                self.multiply(&operand, block[2], block[3], sums, 8 * group + 4);
            }
        }
    }

    /// The 8 × 8 quarters of a block, down and then across, each transposed if asked.
    fn block(&self, row: usize, column: usize, #[comptime] transposed: bool) -> Array<Pair<X>> {
        let (pitch, vector) = (comptime![self.plan.pitch()], comptime![self.plan.vector]);
        if comptime![self.plan.cores == Cores::Emulated] {
            let mut quarters = Array::new(4usize);
            #[unroll]
            for quarter in 0..4usize {
                let mut values = Pair::<X>::empty();
                #[unroll]
                for element in 0..2usize {
                    let (major, minor) = (lane() / 4, lane() % 4 * 2 + element);
                    let down = row + quarter % 2 * 8 + if transposed { minor } else { major };
                    let across = column + quarter / 2 * 8 + if transposed { major } else { minor };
                    let stored = self.shared[down * pitch + across / vector];
                    values.insert(element, stored.extract_dynamic(across % vector));
                }
                quarters[quarter] = values;
            }
            quarters
        } else {
            // Each lane names one row of one quarter.
            let at = (row + lane() % BLOCK) * pitch + (column + lane() / BLOCK * 8) / vector;
            MmaDefinition::<X, X, f32>::new(16usize, 8usize, 16usize).load_matrix::<_, Const<2>>(
                &self.shared[at..at + 1],
                MatrixIdent::A,
                4usize,
                transposed,
            )
        }
    }

    /// Adds a 16 × 16 block times a 16 × 8 one to the four sums from `first` on.
    fn multiply(
        &mut self,
        left: &Array<Pair<X>>,
        upper: Pair<X>,
        lower: Pair<X>,
        sums: &mut Array<f32>,
        first: usize,
    ) {
        let mut right = Array::new(2usize);
        right[0] = upper;
        right[1] = lower;
        let mut total = Array::new(2usize);
        total[0] = pair::<f32>(sums[first], sums[first + 1]);
        total[1] = pair::<f32>(sums[first + 2], sums[first + 3]);
        match comptime![self.plan.cores] {
            Cores::Deep => MmaDefinition::<X, X, f32>::new(16usize, 8usize, 16usize)
                .execute_inplace(left, &right, &mut total),
            Cores::Shallow => multiply_in_halves::<X>(left, &right, &mut total),
            Cores::Emulated => emulate::<X>(&mut self.exchange, left, &right, &mut total),
        }
        #[unroll]
        for index in 0..4usize {
            sums[first + index] = total[index / 2].extract(comptime![index % 2]);
        }
    }
}

#[cube]
fn multiply_in_halves<X: Float>(
    left: &Array<Pair<X>>,
    right: &Array<Pair<X>>,
    total: &mut Array<Pair<f32>>,
) {
    let cores = MmaDefinition::<X, X, f32>::new(16usize, 8usize, 8usize);
    #[unroll]
    for half in 0..2usize {
        let mut rows = Array::new(2usize);
        rows[0] = left[2 * half];
        rows[1] = left[2 * half + 1];
        let mut columns = Array::new(1usize);
        columns[0] = right[half];
        cores.execute_inplace(&rows, &columns, total);
    }
}

/// What `mma.m16n8k16` does. Column n of the right operand lies with lanes 4n to 4n + 3.
#[cube]
fn emulate<X: Float>(
    exchange: &mut Shared<[f32]>,
    left: &Array<Pair<X>>,
    right: &Array<Pair<X>>,
    total: &mut Array<Pair<f32>>,
) {
    let mine = UNIT_POS as usize * OPERANDS;
    #[unroll]
    for index in 0..8usize {
        exchange[mine + index] = f32::cast_from(left[index / 2].extract(comptime![index % 2]));
    }
    #[unroll]
    for index in 0..4usize {
        exchange[mine + 8 + index] = f32::cast_from(right[index / 2].extract(comptime![index % 2]));
    }
    sync_cube();
    let warp = UNIT_POS as usize - lane();
    for term in 0..BLOCK {
        let (half, holder, element) = (term / 8, term % 8 / 2, term % 2);
        let row = (warp + lane() / 4 * 4 + holder) * OPERANDS + 4 * half + element;
        let column = (warp + lane() % 4 * 8 + holder) * OPERANDS + 8 + 2 * half + element;
        let columns = pair::<f32>(exchange[column], exchange[column + 4 * OPERANDS]);
        total[0] += Vector::new(exchange[row]) * columns;
        total[1] += Vector::new(exchange[row + 2]) * columns;
    }
    sync_cube();
}
