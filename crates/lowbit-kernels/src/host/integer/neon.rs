//! AArch64 with NEON's dot products, as from Apple's M1, Graviton 2 and the Cortex-A75 on.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::dot::Dot;

/// Proof that the CPU has `sdot`: only [`Neon::detect`] makes one.
#[derive(Clone, Copy)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

/// Its intrinsic is not stable yet.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: int32x4_t, left: int32x4_t, right: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only the registers that are named.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) left, in(vreg) right,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Dot<1> for Neon {
    type Vector = int32x4_t;
    const NAME: &str = "Neon";

    #[inline(always)]
    fn run(self, body: impl FnOnce()) {
        #[target_feature(enable = "dotprod")]
        fn run(body: impl FnOnce()) {
            body();
        }
        // SAFETY: `self` proves the feature.
        unsafe { run(body) }
    }

    #[inline(always)]
    fn splat(self, lane: i32) -> int32x4_t {
        // SAFETY: `self` proves NEON.
        unsafe { vdupq_n_s32(lane) }
    }

    #[inline(always)]
    fn left(self, words: int32x4_t) -> [int32x4_t; 1] {
        [words]
    }

    #[inline(always)]
    fn right(self, words: int32x4_t) -> [int32x4_t; 1] {
        [words]
    }

    #[inline(always)]
    fn dot(self, sums: int32x4_t, [left]: [int32x4_t; 1], [right]: [int32x4_t; 1]) -> int32x4_t {
        // SAFETY: `self` proves the feature.
        unsafe { sdot(sums, left, right) }
    }
}
