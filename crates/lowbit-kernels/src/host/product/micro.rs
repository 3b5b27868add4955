//! The innermost loop of a product, which keeps a tile of sums in registers.

use std::sync::LazyLock;

use burn::tensor::DType;
use bytemuck::{cast_slice, cast_slice_mut};
use pulp::{Scalar128b, Simd, WithSimd};

use super::arithmetic::{Arithmetic, Fused, Unfused};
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
    /// The terms of each sum.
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
    fn pack_left(&self, band: Matrix, dtype: DType, panels: &mut [f32]);
    fn pack_right(&self, block: Matrix, dtype: DType, panels: &mut [f32]);
    fn multiply(&self, panels: Panels);
}

/// The fastest kernel that this CPU has for floats of `dtype`. All that have FMA give the same sums.
pub fn best_kernel(dtype: DType) -> &'static dyn MicroKernel {
    static WIDENING: LazyLock<Box<dyn MicroKernel>> =
        LazyLock::new(|| pulp::Arch::new().dispatch(Choose));
    static PAIRING: LazyLock<Option<Box<dyn MicroKernel>>> = LazyLock::new(pairing_kernel);
    PAIRING.as_deref().filter(|_| dtype == DType::BF16).unwrap_or(WIDENING.as_ref())
}

fn pairing_kernel() -> Option<Box<dyn MicroKernel>> {
    cfg_select! {
        target_arch = "x86_64" => {
            let pairs = super::x86::Pairs::detect().filter(|pairs| pairs.beats_fma())?;
            Some(Box::new(Registers::<_, 4, 2>(pairs)))
        }
        _ => None,
    }
}

struct Choose;

impl WithSimd for Choose {
    type Output = Box<dyn MicroKernel>;

    /// Sums take three quarters of the registers: 6 × 16 with AVX2 or NEON, 6 × 64 with AVX-512.
    fn with_simd<S: Simd>(self, simd: S) -> Self::Output {
        if const { S::IS_SCALAR } {
            // Plain arrays, which the compiler maps to whatever vectors the target always has.
            Box::new(Registers::<_, 2, 1>(Unfused(Scalar128b)))
        } else if const { S::REGISTER_COUNT < 32 } {
            Box::new(Registers::<_, 2, 1>(Fused(simd)))
        } else {
            Box::new(Registers::<_, 4, 1>(Fused(simd)))
        }
    }
}

/// A tile of [`PANEL_ROWS`] by `VECTORS` vectors, for words of `TERMS` terms.
#[derive(Clone, Copy)]
pub struct Registers<A, const VECTORS: usize, const TERMS: usize>(pub A);

type Vector<A, const TERMS: usize> = <<A as Arithmetic<TERMS>>::Simd as Simd>::f32s;

impl<A: Arithmetic<TERMS>, const VECTORS: usize, const TERMS: usize> MicroKernel
    for Registers<A, VECTORS, TERMS>
{
    fn columns(&self) -> usize {
        VECTORS * A::Simd::F32_LANES
    }

    fn pack_left(&self, band: Matrix, dtype: DType, panels: &mut [f32]) {
        pack::<PANEL_ROWS, TERMS>(band, dtype, panels);
    }

    fn pack_right(&self, block: Matrix, dtype: DType, panels: &mut [f32]) {
        // Stable Rust cannot compute a constant parameter.
        match const { VECTORS * A::Simd::F32_LANES } {
            8 => pack::<8, TERMS>(block, dtype, panels),
            16 => pack::<16, TERMS>(block, dtype, panels),
            64 => pack::<64, TERMS>(block, dtype, panels),
            other => unreachable!("no instruction set has panels of {other}"),
        }
    }

    fn multiply(&self, panels: Panels) {
        let registers = *self;
        self.0.run(
            #[inline(always)]
            move || match panels.left_by_rows {
                true => registers.multiply_row::<PITCH, 1>(panels),
                false => registers.multiply_row::<1, PANEL_ROWS>(panels),
            },
        );
    }
}

impl<A: Arithmetic<TERMS>, const VECTORS: usize, const TERMS: usize> Registers<A, VECTORS, TERMS> {
    /// A word of the left panel lies at row · `ROW` + step · `STEP`.
    #[inline(always)]
    fn multiply_row<const ROW: usize, const STEP: usize>(self, panels: Panels) {
        let (simd, steps) = (self.0.simd(), panels.depth.div_ceil(TERMS));
        let right = cast_slice::<_, Vector<A, TERMS>>(panels.right).as_chunks::<VECTORS>().0;
        let right = right.as_chunks::<PITCH>().0;
        let sums = cast_slice_mut::<_, Vector<A, TERMS>>(panels.sums).as_chunks_mut::<VECTORS>().0;
        for (index, panel) in right.iter().enumerate() {
            panels.upcoming.left.advance();
            panels.upcoming.right.advance();
            panels.upcoming.output.advance();
            // The sums arrive while the products are formed.
            for row in 0..PANEL_ROWS {
                let first = sums.as_ptr().wrapping_add(row * right.len() + index).cast::<u8>();
                for line in (0..size_of::<[Vector<A, TERMS>; VECTORS]>()).step_by(CACHE_LINE) {
                    prefetch(first.wrapping_add(line));
                }
            }
            let tile = self.multiply_panels::<ROW, STEP>(panels.left, panel, steps);
            for (row, products) in tile.into_iter().enumerate() {
                let sums = &mut sums[row * right.len() + index];
                for (sum, product) in sums.iter_mut().zip(products) {
                    *sum = if panels.replace { product } else { simd.add_f32s(*sum, product) };
                }
            }
        }
    }

    #[inline(always)]
    fn multiply_panels<const ROW: usize, const STEP: usize>(
        self,
        left: &[f32; PANEL_ROWS * PITCH],
        right: &[[Vector<A, TERMS>; VECTORS]; PITCH],
        steps: usize,
    ) -> [[Vector<A, TERMS>; VECTORS]; PANEL_ROWS] {
        let simd = self.0.simd();
        let mut tile = [[simd.splat_f32s(0.0); VECTORS]; PANEL_ROWS];
        // The redundant bound lets the compiler drop the index checks.
        for (step, columns) in right[..steps.min(DEPTH)].iter().enumerate() {
            for (row, sums) in tile.iter_mut().enumerate() {
                let a = simd.splat_f32s(left[row * ROW + step * STEP]);
                for (sum, &b) in sums.iter_mut().zip(columns) {
                    *sum = self.0.multiply_add(a, b, *sum);
                }
            }
        }
        tile
    }
}
