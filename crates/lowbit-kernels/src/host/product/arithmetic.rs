//! The one instruction that a micro-kernel repeats.

use burn::tensor::DType;
use pulp::Simd;

/// Multiplies vectors of [words](super::words) that have `TERMS` terms, into FP32 sums.
pub trait Arithmetic<const TERMS: usize>: Copy + Send + Sync {
    type Simd: Simd;
    /// That of a term.
    const DTYPE: DType = DType::F32;

    fn simd(self) -> Self::Simd;

    /// Calls `body`, compiled for this instruction set. Only what is inlined into it gains.
    #[inline(always)]
    fn run(self, body: impl FnOnce()) {
        self.simd().vectorize(body);
    }

    fn multiply_add(
        self,
        a: Vector<Self::Simd>,
        b: Vector<Self::Simd>,
        sums: Vector<Self::Simd>,
    ) -> Vector<Self::Simd>;

    /// Stores `sums` in the type of a term.
    #[inline(always)]
    fn round(self, sums: Vector<Self::Simd>, bytes: &mut [u8]) {
        bytes.copy_from_slice(bytemuck::bytes_of(&sums));
    }
}

type Vector<S> = <S as Simd>::f32s;

/// A CPU without FMA is not `FUSED`: that would cost it a library call for each term.
#[derive(Clone, Copy)]
pub struct Floats<S, const FUSED: bool>(pub S);

impl<S: Simd, const FUSED: bool> Arithmetic<1> for Floats<S, FUSED> {
    type Simd = S;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn multiply_add(self, a: S::f32s, b: S::f32s, sums: S::f32s) -> S::f32s {
        match FUSED {
            true => self.0.mul_add_f32s(a, b, sums),
            false => self.0.add_f32s(self.0.mul_f32s(a, b), sums),
        }
    }
}
