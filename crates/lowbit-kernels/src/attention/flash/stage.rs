//! Rows of one head in shared memory, and a warp's products with them.

use cubecl::cmma::{MatrixIdent, MmaDefinition};

use super::fragment::{Matrix, Pair, first_row, lane, pair, zeros};
use super::hopper::{self, Product, SWIZZLE_BYTES};
use super::plan::{BLOCK, Cores, Plan, VECTOR};
use crate::cube::*;

/// A warp's share of its cube's rows, as a left operand: in registers, or parked in shared memory.
#[derive(CubeType)]
pub struct Own<X: Float, N: Size> {
    held: Array<Pair<X>>,
    parked: Shared<[Vector<X, N>]>,
    #[cube(comptime)]
    plan: Plan,
}

#[cube]
impl<X: Float, N: Size> Own<X, N> {
    pub fn none(#[comptime] plan: Plan) -> Own<X, N> {
        Own::<X, N> {
            held: Array::new(1usize),
            parked: Shared::new_aligned_slice(1usize, 16usize),
            plan,
        }
    }

    /// The block that is number `step` along the rows.
    fn block(&self, #[comptime] step: usize) -> Array<Pair<X>> {
        if comptime![self.plan.holds_rows()] {
            let mut block = Array::new(4usize);
            #[unroll]
            for quarter in 0..4usize {
                block[quarter] = self.held[4 * step + quarter];
            }
            block
        } else {
            load_block::<X, N>(&self.parked, first_row(), step * BLOCK, false, self.plan)
        }
    }
}

#[derive(CubeType)]
pub struct Stage<X: Float, N: Size> {
    shared: Shared<[Vector<X, N>]>,
    /// The next tile, on its way from global memory while the warp works on this one.
    ahead: Array<Vector<X, N>>,
    /// Hopper copies straight into shared memory. These are the addresses of this tile and the next.
    turns: Array<u32>,
    #[cube(comptime)]
    plan: Plan,
}

#[cube]
impl<X: Float, N: Size> Stage<X, N> {
    pub fn new(#[comptime] plan: Plan) -> Stage<X, N> {
        let mut stage = Stage::<X, N> {
            shared: reserve::<X, N>(comptime![plan.staged_vectors()], plan),
            ahead: Array::new(comptime![plan.loads(plan.staged_rows())]),
            turns: Array::new(2usize),
            plan,
        };
        if comptime![plan.is_grouped()] {
            let address = hopper::address_of::<X, N>(&stage.shared[0..1]);
            stage.turns[0] = address + comptime![(VECTOR * plan.staged_vectors()) as u32];
            stage.turns[1] = address;
        }
        stage
    }

    /// Starts to load the tile from row `first` on.
    pub fn fetch(&mut self, buffer: &[Vector<X, N>], matrix: &Matrix, first: usize) {
        let (plan, tile) = (comptime![self.plan], comptime![self.plan.tile]);
        if comptime![plan.is_grouped()] {
            hopper::copy_rows::<X, N>(buffer, matrix, first, self.turns[1], tile, plan);
        } else {
            self.load(buffer, matrix, first, tile);
        }
    }

    /// Has two stages go on to the tiles that they have fetched. A barrier must follow.
    pub fn advance_with(&mut self, other: &mut Stage<X, N>) {
        if comptime![self.plan.is_grouped()] {
            hopper::finish_copies();
            self.turn();
            other.turn();
        } else {
            sync_cube();
            self.store(comptime![self.plan.tile]);
            other.store(comptime![self.plan.tile]);
        }
    }

    fn turn(&mut self) {
        let last = self.turns[0];
        self.turns[0] = self.turns[1];
        self.turns[1] = last;
    }

    fn load(
        &mut self,
        buffer: &[Vector<X, N>],
        matrix: &Matrix,
        first: usize,
        #[comptime] rows: usize,
    ) {
        let plan = comptime![self.plan];
        #[unroll]
        for load in 0..comptime![plan.loads(rows)] {
            let index = load * comptime![plan.units()] + UNIT_POS as usize;
            let start = matrix.row_start(first + index / comptime![plan.vectors()]);
            self.ahead[load] = buffer[start + index % comptime![plan.vectors()]];
        }
    }

    fn store(&mut self, #[comptime] rows: usize) {
        let plan = comptime![self.plan];
        #[unroll]
        for load in 0..comptime![plan.loads(rows)] {
            let index = load * comptime![plan.units()] + UNIT_POS as usize;
            let start = index / comptime![plan.vectors()] * comptime![plan.pitch()];
            self.shared[start + index % comptime![plan.vectors()]] = self.ahead[load];
        }
    }

    /// The cube's rows from `first` on. This must be the stage's first use, and they arrive with its
    /// first tile.
    pub fn own(&mut self, buffer: &[Vector<X, N>], matrix: &Matrix, first: usize) -> Own<X, N> {
        let (plan, vectors) = (comptime![self.plan], comptime![self.plan.vectors()]);
        let mut own = Own::<X, N> {
            held: Array::new(comptime![plan.head_size / 4]),
            parked: reserve::<X, N>(comptime![plan.parked_vectors()], plan),
            plan,
        };
        if comptime![plan.is_grouped()] {
            let address = hopper::address_of::<X, N>(&own.parked[0..1]);
            hopper::copy_rows::<X, N>(buffer, matrix, first, address, comptime![plan.rows()], plan);
        } else if comptime![plan.holds_rows()] {
            self.load(buffer, matrix, first, comptime![plan.rows()]);
            self.store(comptime![plan.rows()]);
            sync_cube();
            #[unroll]
            for step in 0..comptime![plan.head_size / BLOCK] {
                let block =
                    load_block::<X, N>(&self.shared, first_row(), step * BLOCK, false, plan);
                #[unroll]
                for quarter in 0..4usize {
                    own.held[4 * step + quarter] = block[quarter];
                }
            }
        } else {
            #[unroll]
            for load in 0..comptime![plan.loads(plan.rows())] {
                let index = load * comptime![plan.units()] + UNIT_POS as usize;
                let (row, vector) = (index / vectors, index % vectors);
                own.parked[row * comptime![plan.pitch()] + vector] =
                    buffer[matrix.row_start(first + row) + vector];
            }
        }
        own
    }

    /// Starts `left` times the transposed tile. The result is there after [`Self::finish`].
    pub fn scores(&self, left: &Own<X, N>) -> Array<f32> {
        let plan = comptime![self.plan];
        let mut sums = zeros(comptime![plan.tile]);
        if comptime![plan.is_grouped()] {
            let parked = hopper::address_of::<X, N>(&left.parked[0..1]);
            hopper::start(
                &mut sums,
                &Array::new(1usize),
                parked,
                self.turns[0],
                Product::Scores,
                plan,
            );
        } else {
            #[unroll]
            for step in 0..comptime![plan.head_size / BLOCK] {
                let operand = left.block(step);
                #[unroll]
                for group in 0..comptime![plan.tile / BLOCK] {
                    let block =
                        load_block::<X, N>(&self.shared, group * BLOCK, step * BLOCK, false, plan);
                    self.multiply(&operand, block[0], block[2], &mut sums, 8 * group);
                    self.multiply(&operand, block[1], block[3], &mut sums, 8 * group + 4);
                }
            }
        }
        sums
    }

    /// Starts to add `weights`, rounded to `X`, times the tile to `sums`.
    pub fn mix(&self, weights: &Array<f32>, sums: &mut Array<f32>) {
        let plan = comptime![self.plan];
        if comptime![plan.is_grouped()] {
            let mut held = Array::<u32>::new(comptime![plan.tile / 4]);
            #[unroll]
            for index in 0..comptime![plan.tile / 4] {
                held[index] =
                    u32::reinterpret(pair::<X>(weights[2 * index], weights[2 * index + 1]));
            }
            hopper::start(sums, &held, 0u32, self.turns[0], Product::Mix, plan);
        } else {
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
                    let block =
                        load_block::<X, N>(&self.shared, step * BLOCK, group * BLOCK, true, plan);
                    self.multiply(&operand, block[0], block[1], sums, 8 * group);
                    self.multiply(&operand, block[2], block[3], sums, 8 * group + 4);
                }
            }
        }
    }

    /// Waits for `sums` of so many `columns`, after which `later` products were started. None may be
    /// under way when the stages advance.
    pub fn finish(
        &self,
        sums: &mut Array<f32>,
        #[comptime] columns: usize,
        #[comptime] later: usize,
    ) {
        if comptime![self.plan.is_grouped()] {
            hopper::finish(sums, comptime![columns / 2], later);
        }
    }

    /// Adds a 16 × 16 block times a 16 × 8 one to the four sums from `first` on.
    fn multiply(
        &self,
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
        if comptime![self.plan.cores == Cores::Shallow] {
            multiply_in_halves::<X>(left, &right, &mut total);
        } else {
            MmaDefinition::<X, X, f32>::new(16usize, 8usize, 16usize)
                .execute_inplace(left, &right, &mut total);
        }
        #[unroll]
        for index in 0..4usize {
            sums[first + index] = total[index / 2].extract(comptime![index % 2]);
        }
    }
}

#[cube]
fn reserve<X: Float, N: Size>(
    #[comptime] vectors: usize,
    #[comptime] plan: Plan,
) -> Shared<[Vector<X, N>]> {
    Shared::new_aligned_slice(
        vectors,
        comptime![if plan.is_grouped() { SWIZZLE_BYTES } else { 16 }],
    )
}

/// The 8 × 8 quarters of a block, down and then across, each transposed if asked.
#[cube]
fn load_block<X: Float, N: Size>(
    rows: &Shared<[Vector<X, N>]>,
    row: usize,
    column: usize,
    #[comptime] transposed: bool,
    #[comptime] plan: Plan,
) -> Array<Pair<X>> {
    // Each lane names one row of one quarter.
    let at = (row + lane() % BLOCK) * comptime![plan.pitch()] + column / VECTOR + lane() / BLOCK;
    MmaDefinition::<X, X, f32>::new(16usize, 8usize, 16usize).load_matrix::<_, Const<2>>(
        &rows[at..at + 1],
        MatrixIdent::A,
        4usize,
        transposed,
    )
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
