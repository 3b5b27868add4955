//! x86-64 with AVX2, FMA and F16C. CPUs with AVX-512 run this too: on Zen 4, wider vectors save only a
//! twentieth of an update's time.

use std::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use super::{Cpu, Eight};

/// Proof that the CPU has AVX2, FMA and F16C: only [`Avx2::detect`] makes one.
#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    #[inline]
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        found.then_some(Self(()))
    }

    /// The codes as 16 bits each, in the order that [`Self::in_order`] undoes.
    #[inline(always)]
    fn halve(self, codes: &[i32; 32]) -> [__m256i; 2] {
        let [a, b, c, d]: [__m256i; 4] = cast(*codes);
        // SAFETY: `self` proves AVX2.
        unsafe { [_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d)] }
    }

    /// AVX2 packs within each half of a register, which interleaves runs of four.
    #[inline(always)]
    fn in_order(self, bytes: __m256i) -> [u8; 32] {
        // SAFETY: `self` proves AVX2.
        cast(unsafe { _mm256_permutevar8x32_epi32(bytes, cast([0, 4, 1, 5, 2, 6, 3, 7])) })
    }

    /// Transposes the 4 × 4 matrix in each half of the registers.
    #[inline(always)]
    fn transpose_halves(self, [a, b, c, d]: [__m256; 4]) -> [__m256; 4] {
        // SAFETY: `self` proves AVX2.
        unsafe {
            let low = (_mm256_unpacklo_ps(a, c), _mm256_unpacklo_ps(b, d));
            let high = (_mm256_unpackhi_ps(a, c), _mm256_unpackhi_ps(b, d));
            [
                _mm256_unpacklo_ps(low.0, low.1),
                _mm256_unpackhi_ps(low.0, low.1),
                _mm256_unpacklo_ps(high.0, high.1),
                _mm256_unpackhi_ps(high.0, high.1),
            ]
        }
    }
}

impl Cpu for Avx2 {
    #[inline(always)]
    fn run(self, body: impl FnOnce()) {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn run(body: impl FnOnce()) {
            body();
        }
        // SAFETY: `self` proves the features.
        unsafe { run(body) }
    }

    #[inline(always)]
    fn widen_eight(self, halves: &Eight<f16>) -> Eight<f32> {
        // SAFETY: `self` proves F16C.
        cast(unsafe { _mm256_cvtph_ps(cast(*halves)) })
    }

    #[inline(always)]
    fn narrow_eight(self, floats: &Eight<f32>) -> Eight<f16> {
        // SAFETY: `self` proves F16C.
        cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(*floats)) })
    }

    #[inline(always)]
    fn transpose(self, rows: Eight<Eight<f32>>) -> Eight<Eight<f32>> {
        let [top, bottom]: [[__m256; 4]; 2] = cast(rows);
        let (top, bottom) = (self.transpose_halves(top), self.transpose_halves(bottom));
        let mut columns = [top, bottom];
        for i in 0..4 {
            // SAFETY: `self` proves AVX2.
            unsafe {
                columns[0][i] = _mm256_permute2f128_ps::<0x20>(top[i], bottom[i]);
                columns[1][i] = _mm256_permute2f128_ps::<0x31>(top[i], bottom[i]);
            }
        }
        cast(columns)
    }

    #[inline(always)]
    fn interleave(self, halves: [Eight<u16>; 2]) -> Eight<u32> {
        let [low, high] = cast(halves);
        // SAFETY: `self` proves AVX2.
        cast(unsafe { [_mm_unpacklo_epi16(low, high), _mm_unpackhi_epi16(low, high)] })
    }

    #[inline(always)]
    fn look_up_nibbles(self, table: &[f32; 16], bytes: [u8; 4]) -> Eight<f32> {
        let [low, high]: [__m256; 2] = cast(*table);
        // SAFETY: `self` proves AVX2.
        cast(unsafe {
            let word = _mm256_set1_epi32(i32::from_le_bytes(bytes));
            let codes = _mm256_srlv_epi32(word, cast([4, 0, 12, 8, 20, 16, 28, 24]));
            // A permutation goes by the low three bits, and a blend by the sign.
            _mm256_blendv_ps(
                _mm256_permutevar8x32_ps(low, codes),
                _mm256_permutevar8x32_ps(high, codes),
                _mm256_castsi256_ps(_mm256_slli_epi32::<28>(codes)),
            )
        })
    }

    #[inline(always)]
    fn pack_signed(self, codes: &[i32; 32]) -> [u8; 32] {
        let [low, high] = self.halve(codes);
        // SAFETY: `self` proves AVX2.
        self.in_order(unsafe { _mm256_packs_epi16(low, high) })
    }

    #[inline(always)]
    fn pack_unsigned(self, codes: &[i32; 32]) -> [u8; 32] {
        let [low, high] = self.halve(codes);
        // SAFETY: `self` proves AVX2.
        self.in_order(unsafe { _mm256_packus_epi16(low, high) })
    }
}
