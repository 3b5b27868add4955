//! AVX-512, whose wide vectors make adding up their lanes a cost to mind, and its BF16 products.

use std::arch::x86_64::*;

use burn::tensor::DType;
use bytemuck::{cast, cast_slice_mut};

use super::lanes::{COLUMNS, Lanes};
use crate::host::Matrix;
use crate::host::product::arithmetic::Arithmetic;
use crate::host::product::x86::Pairs;

/// Proof that the CPU has AVX-512: only [`Avx512::detect`] makes one.
#[derive(Clone, Copy)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        is_x86_feature_detected!("avx512f").then_some(Self(()))
    }

    pub fn for_pairs_of(self, dtype: DType) -> Option<Avx512Bf16> {
        Some(Avx512Bf16(self, Pairs::detect().filter(|_| dtype == DType::BF16)?))
    }
}

impl Lanes for Avx512 {
    type Vector = __m512;
    const ROWS: usize = 4;

    #[inline(always)]
    fn run(self, body: impl FnOnce()) {
        #[target_feature(enable = "avx512f")]
        fn run(body: impl FnOnce()) {
            body();
        }
        // SAFETY: `self` proves the feature.
        unsafe { run(body) }
    }

    #[inline(always)]
    fn multiply_add(self, a: __m512, b: __m512, sums: __m512) -> __m512 {
        // SAFETY: `self` proves the feature.
        unsafe { _mm512_fmadd_ps(a, b, sums) }
    }

    /// Each round packs two vectors' partial sums into one.
    #[inline(always)]
    fn add_totals(self, [a, b, c, d, e, f]: [__m512; COLUMNS], sums: &mut [f32; COLUMNS]) {
        // SAFETY: `self` proves the feature.
        let totals: [f32; 16] = cast(unsafe {
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            let ef = _mm512_add_ps(_mm512_unpacklo_ps(e, f), _mm512_unpackhi_ps(e, f));
            // Each quarter of `first` has a sum for a, b, c and d, and each of `last` for e and f.
            let first =
                _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            let last = _mm512_add_ps(ef, _mm512_permute_ps::<0x4e>(ef));
            let halves = _mm512_add_ps(
                _mm512_shuffle_f32x4::<0x44>(first, last),
                _mm512_shuffle_f32x4::<0xee>(first, last),
            );
            _mm512_add_ps(
                _mm512_shuffle_f32x4::<0x88>(halves, halves),
                _mm512_shuffle_f32x4::<0xdd>(halves, halves),
            )
        });
        for (sum, total) in sums.iter_mut().zip(totals) {
            *sum += total;
        }
    }
}

/// Multiplies pairs of BF16 into FP32 sums.
#[derive(Clone, Copy)]
pub struct Avx512Bf16(Avx512, Pairs);

impl Lanes for Avx512Bf16 {
    type Vector = __m512;
    const ROWS: usize = 4;
    const DTYPE: DType = DType::BF16;

    #[inline(always)]
    fn run(self, body: impl FnOnce()) {
        self.1.run(body);
    }

    #[inline(always)]
    fn load(matrix: Matrix, row: usize, words: &mut [f32]) {
        let bytes = matrix.row_bytes(row);
        let (values, padding) = cast_slice_mut(words).split_at_mut(bytes.len());
        values.copy_from_slice(bytes);
        padding.fill(0);
    }

    #[inline(always)]
    fn multiply_add(self, a: __m512, b: __m512, sums: __m512) -> __m512 {
        cast(self.1.multiply_add(cast(a), cast(b), cast(sums)))
    }

    #[inline(always)]
    fn add_totals(self, vectors: [__m512; COLUMNS], sums: &mut [f32; COLUMNS]) {
        self.0.add_totals(vectors, sums);
    }
}
