//! The innermost loop of a product, which keeps a tile of sums in registers.

use std::sync::LazyLock;

use bytemuck::{cast_slice, cast_slice_mut};
use pulp::{Scalar128b, Simd, WithSimd};

use super::pack::pack;
use super::{DEPTH, PANEL_ROWS, PITCH};
use crate::host::Matrix;
use crate::host::prefetch::{CACHE_LINE, Prefetch, prefetch};

/// One panel of the left operand, to be multiplied by every panel of a block of the right.
pub struct Panels<'a> {
    pub left: &'a [f32; PANEL_ROWS * PITCH],
    /// Whether `left` is `[row][step]`, and not `[step][row]`.
    pub left_by_rows: bool,
    pub right: &'a [f32],
    pub depth: usize,
    /// `PANEL_ROWS` rows, as wide as the right panels together.
    pub sums: &'a mut [f32],
    /// Whether the product replaces the sums, or is added to them.
    pub replace: bool,
    pub upcoming: &'a mut Upcoming,
}

/// The memory that comes next. Each part advances once for every tile of sums.
#[derive(Default)]
pub struct Upcoming {
    pub left: Prefetch,
    pub right: Prefetch,
    pub output: Prefetch,
}

pub trait MicroKernel: Send + Sync {
    /// The width of a right panel.
    fn columns(&self) -> usize;
    fn pack_right(&self, block: Matrix, panels: &mut [f32]);
    fn multiply(&self, panels: Panels);
}

/// The kernel for the best instruction set that this CPU has.
pub fn best_kernel() -> &'static dyn MicroKernel {
    static BEST: LazyLock<Box<dyn MicroKernel>> =
        LazyLock::new(|| pulp::Arch::new().dispatch(Choose));
    BEST.as_ref()
}

struct Choose;

impl WithSimd for Choose {
    type Output = Box<dyn MicroKernel>;

    /// Sums take three quarters of the registers: 6 × 16 with AVX2 or NEON, 6 × 64 with AVX-512.
    fn with_simd<S: Simd>(self, simd: S) -> Self::Output {
        if const { S::IS_SCALAR } {
            // Plain arrays, which the compiler maps to whatever vectors the target always has.
            Box::new(Registers::<_, 2, false>(Scalar128b))
        } else if const { S::REGISTER_COUNT < 32 } {
            Box::new(Registers::<_, 2, true>(simd))
        } else {
            Box::new(Registers::<_, 4, true>(simd))
        }
    }
}

/// A tile of [`PANEL_ROWS`] by `VECTORS` vectors. Without FMA in hardware, `FUSED` would cost a
/// library call for each term.
#[derive(Clone, Copy)]
pub struct Registers<S, const VECTORS: usize, const FUSED: bool>(pub S);

impl<S: Simd, const VECTORS: usize, const FUSED: bool> MicroKernel
    for Registers<S, VECTORS, FUSED>
{
    fn columns(&self) -> usize {
        VECTORS * S::F32_LANES
    }

    fn pack_right(&self, block: Matrix, panels: &mut [f32]) {
        // Stable Rust cannot compute a constant parameter.
        match const { VECTORS * S::F32_LANES } {
            8 => pack::<8>(block, panels),
            16 => pack::<16>(block, panels),
            64 => pack::<64>(block, panels),
            other => unreachable!("no instruction set has panels of {other}"),
        }
    }

    fn multiply(&self, panels: Panels) {
        let registers = *self;
        self.0.vectorize(
            #[inline(always)]
            move || match panels.left_by_rows {
                true => registers.multiply_row::<PITCH, 1>(panels),
                false => registers.multiply_row::<1, PANEL_ROWS>(panels),
            },
        );
    }
}

impl<S: Simd, const VECTORS: usize, const FUSED: bool> Registers<S, VECTORS, FUSED> {
    /// A value of the left panel lies at row · `ROW` + step · `STEP`.
    #[inline(always)]
    fn multiply_row<const ROW: usize, const STEP: usize>(self, panels: Panels) {
        let right = cast_slice::<_, S::f32s>(panels.right).as_chunks::<VECTORS>().0;
        let right = right.as_chunks::<PITCH>().0;
        let sums = cast_slice_mut::<_, S::f32s>(panels.sums).as_chunks_mut::<VECTORS>().0;
        for (index, panel) in right.iter().enumerate() {
            panels.upcoming.left.advance();
            panels.upcoming.right.advance();
            panels.upcoming.output.advance();
            // The sums arrive while the products are formed.
            for row in 0..PANEL_ROWS {
                let first = sums.as_ptr().wrapping_add(row * right.len() + index).cast::<u8>();
                for line in (0..size_of::<[S::f32s; VECTORS]>()).step_by(CACHE_LINE) {
                    prefetch(first.wrapping_add(line));
                }
            }
            let tile = self.multiply_panels::<ROW, STEP>(panels.left, panel, panels.depth);
            for (row, products) in tile.into_iter().enumerate() {
                let sums = &mut sums[row * right.len() + index];
                for (sum, product) in sums.iter_mut().zip(products) {
                    *sum = if panels.replace { product } else { self.0.add_f32s(*sum, product) };
                }
            }
        }
    }

    #[inline(always)]
    fn multiply_panels<const ROW: usize, const STEP: usize>(
        self,
        left: &[f32; PANEL_ROWS * PITCH],
        right: &[[S::f32s; VECTORS]; PITCH],
        depth: usize,
    ) -> [[S::f32s; VECTORS]; PANEL_ROWS] {
        let simd = self.0;
        let mut tile = [[simd.splat_f32s(0.0); VECTORS]; PANEL_ROWS];
        // The redundant bound lets the compiler drop the index checks.
        for (step, columns) in right[..depth.min(DEPTH)].iter().enumerate() {
            for (row, sums) in tile.iter_mut().enumerate() {
                let a = simd.splat_f32s(left[row * ROW + step * STEP]);
                for (sum, &b) in sums.iter_mut().zip(columns) {
                    *sum = match FUSED {
                        true => simd.mul_add_f32s(a, b, *sum),
                        false => simd.add_f32s(simd.mul_f32s(a, b), *sum),
                    };
                }
            }
        }
        tile
    }
}
