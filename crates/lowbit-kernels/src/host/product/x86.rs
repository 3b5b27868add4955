//! AVX-512's products of BF16 pairs.

use std::arch::x86_64::{__cpuid, __m256bh, _mm512_cvtneps_pbh, _mm512_dpbf16_ps};

use burn::tensor::DType;
use bytemuck::cast;
use pulp::f32x16;
use pulp::x86::V4;

use super::arithmetic::Arithmetic;

/// Proof that the CPU has `vdpbf16ps`: only [`Pairs::detect`] makes one. That instruction is two FMAs
/// in a row, except that it takes subnormal numbers for zero.
#[derive(Clone, Copy)]
pub struct Pairs(V4);

impl Pairs {
    pub fn detect() -> Option<Self> {
        V4::try_new().filter(|_| is_x86_feature_detected!("avx512bf16")).map(Self)
    }

    /// AMD's cores take twice as many terms in a cycle this way, and Intel's half as many.
    pub fn beats_fma(self) -> bool {
        let vendor = __cpuid(0);
        cast::<_, [u8; 12]>([vendor.ebx, vendor.edx, vendor.ecx]) == *b"AuthenticAMD"
    }
}

impl Arithmetic<2> for Pairs {
    type Simd = V4;
    const DTYPE: DType = DType::BF16;

    #[inline(always)]
    fn simd(self) -> V4 {
        self.0
    }

    #[inline(always)]
    fn run(self, body: impl FnOnce()) {
        #[target_feature(enable = "avx512f,avx512bf16")]
        fn run(body: impl FnOnce()) {
            body();
        }
        // SAFETY: `self` proves the features.
        unsafe { run(body) }
    }

    #[inline(always)]
    fn multiply_add(self, a: f32x16, b: f32x16, sums: f32x16) -> f32x16 {
        // SAFETY: `self` proves the features.
        cast(unsafe { _mm512_dpbf16_ps(cast(sums), cast(a), cast(b)) })
    }

    #[inline(always)]
    fn round(self, sums: f32x16, bytes: &mut [u8]) {
        // SAFETY: `self` proves the features.
        let halves: __m256bh = unsafe { _mm512_cvtneps_pbh(cast(sums)) };
        bytes.copy_from_slice(bytemuck::bytes_of(&halves));
    }
}
