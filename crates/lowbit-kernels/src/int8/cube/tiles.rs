//! The product on NVIDIA's INT8 tensor cores. Four warps share a square of the output.
//!
//! Lane 4g + t of a warp gives the cores words of row g of each operand, and gets sums of row g and
//! columns 2t and 2t + 1. A sum's terms may come in any order, so a lane takes the 16 bytes that it
//! can load at once, and not the words that the cores' layout names. Likewise the right operand's
//! rows are dealt out so that a lane ends with eight neighbouring results.

use cubecl::cmma::MmaDefinition;
use cubecl::ir::features::MmaConfig;

use super::encode::Words;
use super::product::{Product, Task};
use crate::cube::*;

const WARP: usize = 32;
const UNITS: usize = 4 * WARP;
/// Vectors of a row that pass through shared memory at a time: one for each lane that shares it.
const QUAD: usize = 4;
/// The side of a warp's square. Its sums take half of a lane's registers.
const SIDE: usize = 64;

type Word = Vector<i8, Const<4>>;
type Pair = Vector<i32, Const<2>>;

/// How a warp multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cores {
    /// `mma.m16n8k32`, from Ampere on.
    Deep,
    /// Four of Turing's `mma.m8n8k16`. CubeCL does not list it, but compiles it.
    Shallow,
}

impl Cores {
    pub fn of(client: &Client) -> Option<Self> {
        let (byte, cd_type) = (i8::elem_type_native(), i32::elem_type_native());
        let deep = MmaConfig { a_type: byte, b_type: byte, cd_type, m: 16, n: 8, k: 32 };
        let matmul = &client.features().matmul;
        match client.properties().identity.fingerprint.strip_prefix("ptx_sm")? {
            _ if matmul.mma.contains(&deep) => Some(Self::Deep),
            // A GTX 16 is Turing without tensor cores.
            "75" if !matmul.cmma.is_empty() => Some(Self::Shallow),
            _ => None,
        }
    }
}

/// A cube's rows of one operand.
#[derive(CubeType)]
struct Band {
    first: usize,
    /// Those of the whole operand.
    rows: usize,
    vectors: usize,
}

#[cube]
impl Band {
    /// Starts to load this unit's share of a step. Past the end, the last row repeats.
    fn fetch(
        &self,
        operand: &[Words],
        step: usize,
        ahead: &mut Array<Words>,
        #[comptime] loads: usize,
    ) {
        #[unroll]
        for load in 0..loads {
            let row = min(self.first + (load * UNITS + UNIT_POS as usize) / QUAD, self.rows - 1);
            ahead[load] = operand[row * self.vectors + step * QUAD + UNIT_POS as usize % QUAD];
        }
    }
}

#[cube(launch, address_type = "dynamic")]
fn tiles_kernel<B: Float, O: Numeric, N: Size>(
    product: Product<B>,
    output: &mut [Vector<O, N>],
    #[comptime] cores: Cores,
    #[comptime] width: usize,
    #[define(B, O)] _types: [ElemType; 2],
) {
    // One operand's part of a stage, and a unit's share of it.
    let (part, loads) = (comptime![2 * SIDE * QUAD], comptime![2 * SIDE * QUAD / UNITS]);
    let (tile, across) = (ABSOLUTE_POS / UNITS, product.columns.div_ceil(2 * SIDE));
    let (top, first) = (tile / across * 2 * SIDE, tile % across * 2 * SIDE);
    let (unit, steps) = (UNIT_POS as usize, product.vectors / QUAD);
    let (down, right, g, t) = (unit / WARP / 2, unit / WARP % 2, unit % WARP / 4, unit % 4);

    // Two stages take turns, so one barrier a step is enough.
    let mut stages = Shared::<[Words]>::new_aligned_slice(comptime![4 * part], 16usize);
    let mut lhs_ahead = Array::<Words>::new(loads);
    let mut rhs_ahead = Array::<Words>::new(loads);
    // For each eight rows, the pairs of each eight columns.
    let eights = comptime![SIDE / 8];
    let mut sums = Array::<Pair>::new(comptime![eights * eights]);
    #[unroll]
    for index in 0..comptime![eights * eights] {
        sums[index] = Pair::new(0i32);
    }

    let lhs = Band { first: top, rows: product.rows, vectors: product.vectors };
    let rhs = Band { first, rows: product.columns, vectors: product.vectors };
    lhs.fetch(&product.lhs, 0usize, &mut lhs_ahead, loads);
    rhs.fetch(&product.rhs, 0usize, &mut rhs_ahead, loads);
    for step in 0..steps {
        let stage = step % 2 * 2 * part;
        #[unroll]
        for load in 0..loads {
            stages[stage + load * UNITS + unit] = lhs_ahead[load];
            stages[stage + part + load * UNITS + unit] = rhs_ahead[load];
        }
        sync_cube();
        let next = min(step + 1, steps - 1);
        lhs.fetch(&product.lhs, next, &mut lhs_ahead, loads);
        rhs.fetch(&product.rhs, next, &mut rhs_ahead, loads);

        let mut lefts = Array::<Words>::new(eights);
        #[unroll]
        for i in 0..eights {
            lefts[i] = stages[stage + (down * SIDE + 8 * i + g) * QUAD + t];
        }
        #[unroll]
        for j in 0..eights {
            let column = right * SIDE + j / 4 * 32 + g / 2 * 8 + j % 4 * 2 + g % 2;
            let words = stages[stage + part + column * QUAD + t];
            #[unroll]
            for i in 0..comptime![eights / 2] {
                let (upper, lower) = (2 * i * eights + j, (2 * i + 1) * eights + j);
                let mut pairs = Array::<Pair>::new(2usize);
                pairs[0] = sums[upper];
                pairs[1] = sums[lower];
                multiply(lefts[2 * i], lefts[2 * i + 1], words, &mut pairs, cores);
                sums[upper] = pairs[0];
                sums[lower] = pairs[1];
            }
        }
    }

    #[unroll]
    for i in 0..eights {
        let row = top + down * SIDE + 8 * i + g;
        #[unroll]
        for vector in 0..comptime![SIDE / 4 / width] {
            let start = comptime![vector * width];
            let column = first + right * SIDE + start / 8 * 32 + t * 8 + start % 8;
            if row < product.rows && column < product.columns {
                let mut values = Vector::<O, N>::empty();
                #[unroll]
                for element in 0..width {
                    let pair = sums[comptime![i * eights + (start + element) / 2]];
                    let sum = pair.extract(comptime![(start + element) % 2]);
                    values.insert(element, product.finish::<O>(sum, row, column + element));
                }
                output[(row * product.columns + column) / width] = values;
            }
        }
    }
}

/// Adds 16 rows times 8 columns, 64 codes deep, to the `sums` of the upper and the lower eight.
#[cube]
fn multiply(
    upper: Words,
    lower: Words,
    right: Words,
    sums: &mut Array<Pair>,
    #[comptime] cores: Cores,
) {
    if comptime![cores == Cores::Deep] {
        #[unroll]
        for half in 0..2usize {
            let mut rows = Array::<Word>::new(4usize);
            let mut columns = Array::<Word>::new(2usize);
            #[unroll]
            for quarter in 0..2usize {
                let word = comptime![2 * half + quarter];
                rows[2 * quarter] = Word::reinterpret(upper.extract(word));
                rows[2 * quarter + 1] = Word::reinterpret(lower.extract(word));
                columns[quarter] = Word::reinterpret(right.extract(word));
            }
            MmaDefinition::<i8, i8, i32>::new(16usize, 8usize, 32usize)
                .execute_inplace(&rows, &columns, sums);
        }
    } else {
        #[unroll]
        for word in 0..4usize {
            sums[0] = eight_by_eight(upper.extract(word), right.extract(word), sums[0]);
            sums[1] = eight_by_eight(lower.extract(word), right.extract(word), sums[1]);
        }
    }
}

/// `mma.m8n8k16`. Column n of the right operand lies with lanes 4n to 4n + 3.
#[cube]
fn eight_by_eight(left: i32, right: i32, sums: Pair) -> Pair {
    let mut total = Array::<Pair>::new(1usize);
    let mut rows = Array::<Word>::new(1usize);
    let mut columns = Array::<Word>::new(1usize);
    total[0] = sums;
    rows[0] = Word::reinterpret(left);
    columns[0] = Word::reinterpret(right);
    MmaDefinition::<i8, i8, i32>::new(8usize, 8usize, 16usize)
        .execute_inplace(&rows, &columns, &mut total);
    total[0]
}

pub fn launch(cores: Cores, task: &Task) {
    let sides = task.output.meta.shape().iter().map(|size| size.div_ceil(2 * SIDE));
    let grid = Grid::cubes(sides.product(), UNITS, &task.tensors());
    let width = vector_width(&[&task.output]);
    launch!(tiles_kernel[grid](
        width,
        task.argument(),
        buffer(&task.output),
        cores,
        width,
        task.types(),
    ));
}

#[cfg(all(test, feature = "cuda"))]
crate::ptx::check!(|gpu| {
    super::try_on(gpu, Some(if gpu.arch < 80 { Cores::Shallow } else { Cores::Deep }));
});
