//! x86-64, with and without VNNI, at two widths.

use std::arch::x86_64::*;

use super::dot::Dot;

/// Defines a type whose values prove that the CPU has some features, and its [`Dot`].
macro_rules! instruction_set {
    (
        $name:ident, [$vector:ty; $parts:literal], [$($feature:tt),+], $splat:ident,
        $arithmetic:ident!$uses:tt
    ) => {
        #[derive(Clone, Copy)]
        pub struct $name(());

        impl $name {
            pub fn detect() -> Option<Self> {
                ($(is_x86_feature_detected!($feature))&&+).then_some(Self(()))
            }
        }

        impl Dot<$parts> for $name {
            type Vector = $vector;
            const NAME: &str = stringify!($name);

            #[inline(always)]
            fn run(self, body: impl FnOnce()) {
                $(#[target_feature(enable = $feature)])+
                fn run(body: impl FnOnce()) {
                    body();
                }
                // SAFETY: `self` proves the features.
                unsafe { run(body) }
            }

            #[inline(always)]
            fn splat(self, lane: i32) -> $vector {
                // SAFETY: `self` proves the features.
                unsafe { $splat(lane) }
            }

            $arithmetic!$uses;
        }
    };
}

/// `vpdpbusd` wants one operand unsigned, so the right one has 128 added to each code.
macro_rules! by_bytes {
    ($vector:ty, $xor:ident, $dpbusd:ident) => {
        #[inline(always)]
        fn left(self, words: $vector) -> [$vector; 1] {
            [words]
        }

        #[inline(always)]
        fn right(self, words: $vector) -> [$vector; 1] {
            // SAFETY: `self` proves the features.
            [unsafe { $xor(words, self.splat(i32::from_ne_bytes([0x80; 4]))) }]
        }

        #[inline(always)]
        fn dot(self, sums: $vector, [left]: [$vector; 1], [right]: [$vector; 1]) -> $vector {
            // SAFETY: `self` proves the features.
            unsafe { $dpbusd(sums, right, left) }
        }
    };
}

/// `vpmaddubsw` saturates at large codes, so the even and the odd ones are widened for `vpmaddwd`.
///
/// Fewer of a core's ports multiply than add. A tile therefore halves its multiplications with
/// Winograd's identity: (a₀ + b₁)(a₁ + b₀) = a₀b₀ + a₁b₁ + a₀a₁ + b₀b₁.
macro_rules! by_halves {
    ($vector:ty, $shl:ident, $shr:ident, $madd:ident, $add_halves:ident, $add:ident) => {
        #[inline(always)]
        fn left(self, words: $vector) -> [$vector; 2] {
            // SAFETY: `self` proves the features.
            unsafe { [$shr::<8>($shl::<8>(words)), $shr::<8>(words)] }
        }

        #[inline(always)]
        fn right(self, words: $vector) -> [$vector; 2] {
            self.left(words)
        }

        #[inline(always)]
        fn dot(self, sums: $vector, a: [$vector; 2], b: [$vector; 2]) -> $vector {
            // SAFETY: `self` proves the features.
            unsafe { $add(sums, $add($madd(a[0], b[0]), $madd(a[1], b[1]))) }
        }

        #[inline(always)]
        fn tile_dot(self, sums: $vector, a: [$vector; 2], b: [$vector; 2]) -> $vector {
            // SAFETY: `self` proves the features.
            unsafe { $add(sums, $madd($add_halves(a[0], b[1]), $add_halves(a[1], b[0]))) }
        }
    };
}

instruction_set! {
    Avx512Vnni, [__m512i; 1], ["avx512bw", "avx512vnni"], _mm512_set1_epi32,
    by_bytes!(__m512i, _mm512_xor_si512, _mm512_dpbusd_epi32)
}

instruction_set! {
    AvxVnni, [__m256i; 1], ["avx2", "avxvnni"], _mm256_set1_epi32,
    by_bytes!(__m256i, _mm256_xor_si256, _mm256_dpbusd_avx_epi32)
}

instruction_set! {
    Avx512, [__m512i; 2], ["avx512bw"], _mm512_set1_epi32,
    by_halves!(
        __m512i, _mm512_slli_epi16, _mm512_srai_epi16, _mm512_madd_epi16, _mm512_add_epi16,
        _mm512_add_epi32
    )
}

instruction_set! {
    Avx2, [__m256i; 2], ["avx2"], _mm256_set1_epi32,
    by_halves!(
        __m256i, _mm256_slli_epi16, _mm256_srai_epi16, _mm256_madd_epi16, _mm256_add_epi16,
        _mm256_add_epi32
    )
}
