//! The one instruction that a micro-kernel repeats.

use pulp::Simd;

/// Multiplies vectors of [words](super::words) that have `TERMS` terms, into FP32 sums.
pub trait Arithmetic<const TERMS: usize>: Copy + Send + Sync {
    type Simd: Simd;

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
}

type Vector<S> = <S as Simd>::f32s;

#[derive(Clone, Copy)]
pub struct Fused<S>(pub S);

impl<S: Simd> Arithmetic<1> for Fused<S> {
    type Simd = S;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn multiply_add(self, a: S::f32s, b: S::f32s, sums: S::f32s) -> S::f32s {
        self.0.mul_add_f32s(a, b, sums)
    }
}

/// For a CPU without FMA, where [`Fused`] would cost a library call for each term.
#[derive(Clone, Copy)]
pub struct Unfused<S>(pub S);

impl<S: Simd> Arithmetic<1> for Unfused<S> {
    type Simd = S;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn multiply_add(self, a: S::f32s, b: S::f32s, sums: S::f32s) -> S::f32s {
        self.0.add_f32s(self.0.mul_f32s(a, b), sums)
    }
}
