//! Hopper's instructions: four warps multiply together with `wgmma`, which reads its right operand
//! from shared memory itself, and runs while they go on. Its fragments are those of `mma`.
//!
//! A matrix in shared memory lies in panels of 64 columns. Within a row of a panel, the eight vectors
//! are permuted by the row's number: NVIDIA's 128-byte swizzle.

use cubecl::ir::prelude::Value;

use super::fragment::Matrix;
use super::plan::{BLOCK, PANEL, Plan, VECTOR};
use crate::cube::*;
use crate::special::assemble;

/// The swizzle repeats after so many bytes, and a matrix must start on such a border.
pub const SWIZZLE_BYTES: usize = 8 * ROW_BYTES;
const ROW_BYTES: usize = 2 * PANEL;
/// The units that multiply together, and the rows that they have.
const GROUP: usize = 128;
const GROUP_ROWS: usize = 64;

#[cube]
pub fn address_of<X: Float, N: Size>(shared: &[Vector<X, N>]) -> u32 {
    intrinsic!(|scope| {
        let text = "{ .reg .b64 %wide0; cvta.to.shared.u64 %wide0, $1; cvt.u32.u64 $0, %wide0; }";
        let pointer = shared.__expand_as_ptr_method(scope).value(scope);
        assemble(scope, text, &[("r", u32::__expand_as_type(scope))], &[("l", pointer)], &[])[0]
            .into()
    })
}

#[cube]
fn copy_vector<X: Float, N: Size>(from: &[Vector<X, N>], to: u32) {
    intrinsic!(|scope| {
        let inputs =
            [("r", to.read_value(scope)), ("l", from.__expand_as_ptr_method(scope).value(scope))];
        assemble(scope, "cp.async.cg.shared.global [$0], [$1], 16;", &[], &inputs, &[]);
    })
}

/// Starts to copy `rows` from `first` on to `address`.
#[cube]
pub fn copy_rows<X: Float, N: Size>(
    buffer: &[Vector<X, N>],
    matrix: &Matrix,
    first: usize,
    address: u32,
    #[comptime] rows: usize,
    #[comptime] plan: Plan,
) {
    #[unroll]
    for load in 0..comptime![plan.loads(rows)] {
        let index = load * comptime![plan.units()] + UNIT_POS as usize;
        let (row, vector) = (index / comptime![plan.vectors()], index % comptime![plan.vectors()]);
        if comptime![(load + 1) * plan.units() <= rows * plan.vectors()] || row < rows {
            let place = (vector / 8 * rows + row) * 8 + (vector ^ row) % 8;
            let at = matrix.row_start(first + row) + vector;
            copy_vector::<X, N>(&buffer[at..at + 1], address + (2 * VECTOR * place) as u32);
        }
    }
}

/// Waits for this unit's copies, and shows them to `wgmma`. A barrier must follow.
#[cube]
pub fn finish_copies() {
    intrinsic!(|scope| {
        assemble(scope, "cp.async.wait_all; fence.proxy.async.shared::cta;", &[], &[], &[]);
    })
}

/// The matrix descriptor of the ISA: the address, the stride of eight rows twice, and the swizzle.
#[cube]
fn descriptor(address: u32) -> u64 {
    let stride = comptime![SWIZZLE_BYTES as u64 >> 4];
    ((address & 0x3ffff) >> 4) as u64 | comptime![stride << 16 | stride << 32 | 1 << 62]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Product {
    /// The cube's own rows times the transposed tile. Those must come from shared memory: given the
    /// same registers in each turn of a loop, `ptxas` 13.0 overwrites them with the other product's.
    Scores,
    /// Weights times the tile, added to the sums.
    Mix,
}

impl Product {
    fn sums(self, plan: Plan) -> usize {
        (if self == Self::Scores { plan.tile } else { plan.head_size }) / 2
    }

    /// The registers of the left operand. With none, it is in shared memory.
    fn registers(self, plan: Plan) -> usize {
        if self == Self::Scores { 0 } else { plan.tile / 4 }
    }

    /// Its operands are the sums, the left and the right descriptor, and the left operand's registers.
    fn text(self, plan: Plan) -> String {
        let (sums, kind) = (self.sums(plan), if plan.is_bf16 { "bf16" } else { "f16" });
        let list = |first: usize, count: usize| {
            let names: Vec<_> = (first..first + count).map(|it| format!("${it}")).collect();
            format!("{{{}}}", names.join(", "))
        };
        let held = |step: usize| list(sums + 2 + 4 * step, 4);
        let moved = |side: usize, bytes: usize| {
            format!("add.s64 %side{side}, ${}, {};\n", sums + side, bytes >> 4)
        };
        let multiply = |first: usize, columns: usize, left: &str, flags: &str| {
            let (shape, sums) =
                (format!("m64n{columns}k16.f32.{kind}.{kind}"), list(first, columns / 2));
            format!("wgmma.mma_async.sync.aligned.{shape} {sums}, {left}, %side1, {flags};\n")
        };
        let mut text = String::new();
        if self == Self::Scores {
            let offset = |step: usize, rows: usize| {
                (step * BLOCK / PANEL * rows * PANEL + step * BLOCK % PANEL) * 2
            };
            for step in 0..plan.head_size / BLOCK {
                text += &(moved(0, offset(step, plan.rows())) + &moved(1, offset(step, plan.tile)));
                let flags = format!("{}, 1, 1, 0, 0", u8::from(step > 0));
                text += &multiply(0, plan.tile, "%side0", &flags);
            }
        } else {
            for step in 0..plan.tile / BLOCK {
                for column in (0..plan.head_size).step_by(PANEL) {
                    text += &moved(1, (column / PANEL * plan.tile + step * BLOCK) * ROW_BYTES);
                    let columns = PANEL.min(plan.head_size - column);
                    text += &multiply(column / 2, columns, &held(step), "1, 1, 1, 1");
                }
            }
        }
        format!(
            "{{ .reg .b64 %side<2>;\nwgmma.fence.sync.aligned;\n{text}wgmma.commit_group.sync.aligned; }}"
        )
    }
}

#[cube]
fn get<E: CubePrimitive>(array: &Array<E>, #[comptime] index: usize) -> E {
    array[index]
}

#[cube]
fn set(array: &mut Array<f32>, #[comptime] index: usize, value: f32) {
    array[index] = value;
}

/// Assembles `text`, whose first `count` operands are `sums`.
fn change_sums(
    scope: &Scope,
    text: &str,
    (sums, count): (&mut NativeExpand<Array<f32>>, usize),
    inputs: &[(&str, Value)],
    reads_sums: bool,
) {
    let old = (0..count).filter(|_| reads_sums);
    let old: Vec<_> =
        old.map(|index| get::expand::<f32>(scope, sums, index).read_value(scope)).collect();
    let outputs = vec![("f", f32::__expand_as_type(scope)); count];
    for (index, new) in assemble(scope, text, &outputs, inputs, &old).into_iter().enumerate() {
        set::expand(scope, sums, index, new.into());
    }
}

#[cube]
fn start_described(
    sums: &mut Array<f32>,
    held: &Array<u32>,
    left: u64,
    right: u64,
    #[comptime] product: Product,
    #[comptime] plan: Plan,
) {
    intrinsic!(|scope| {
        let mut inputs = vec![("l", left.read_value(scope)), ("l", right.read_value(scope))];
        for index in 0..product.registers(plan) {
            inputs.push(("r", get::expand::<u32>(scope, held, index).read_value(scope)));
        }
        let (text, count) = (product.text(plan), product.sums(plan));
        change_sums(scope, &text, (sums, count), &inputs, product == Product::Mix);
    })
}

/// Starts a product with the tile at `right`. Its left operand is `held`, or else the cube's rows at
/// `left`. Nothing may touch `sums` before [`finish`].
#[cube]
pub fn start(
    sums: &mut Array<f32>,
    held: &Array<u32>,
    left: u32,
    right: u32,
    #[comptime] product: Product,
    #[comptime] plan: Plan,
) {
    let own_rows = left + (UNIT_POS as usize / GROUP * GROUP_ROWS * ROW_BYTES) as u32;
    start_described(sums, held, descriptor(own_rows), descriptor(right), product, plan);
}

/// Waits for all products but the `later` ones that were started after that of `sums`.
#[cube]
pub fn finish(sums: &mut Array<f32>, #[comptime] count: usize, #[comptime] later: usize) {
    intrinsic!(|scope| {
        let text = format!("wgmma.wait_group.sync.aligned {later};");
        change_sums(scope, &text, (sums, count), &[], true);
    })
}
