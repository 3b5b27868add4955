//! The few conversions that the compiler does not vectorise well by itself, a group at a time.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::optimizer::layout::GROUP;

pub type Group<T> = [T; GROUP];

/// Applies `f` to each lane of a group, in a loop that the compiler vectorises.
#[inline(always)]
pub fn lanes<T: Copy + Default>(mut f: impl FnMut(usize) -> T) -> Group<T> {
    let mut group = [T::default(); GROUP];
    for (lane, value) in group.iter_mut().enumerate() {
        *value = f(lane);
    }
    group
}

/// An instruction set. Every one gives the same bits.
pub trait Cpu: Copy {
    /// Calls `body`, compiled for this instruction set. Only what is inlined into it gains.
    fn run(self, body: impl FnOnce());
    fn widen(self, halves: &Group<f16>) -> Group<f32>;
    fn narrow(self, floats: &Group<f32>) -> Group<f16>;
    /// The bytes of codes from −128 to 127.
    fn pack_signed(self, codes: &Group<i32>) -> Group<u8>;
    /// The bytes of codes from 0 to 255.
    fn pack_unsigned(self, codes: &Group<i32>) -> Group<u8>;
}

/// Code that is compiled once for each instruction set.
pub trait Kernel {
    fn run(self, cpu: impl Cpu);
}

/// Runs `kernel` on the best instruction set that this CPU has.
pub fn dispatch(kernel: impl Kernel) {
    #[cfg(target_arch = "x86_64")]
    if let Some(cpu) = avx2::Avx2::detect() {
        return kernel.run(cpu);
    }
    kernel.run(Portable);
}

#[derive(Clone, Copy)]
pub struct Portable;

impl Cpu for Portable {
    #[inline(always)]
    fn run(self, body: impl FnOnce()) {
        body();
    }

    #[inline(always)]
    fn widen(self, halves: &Group<f16>) -> Group<f32> {
        let mut floats = [0.0; GROUP];
        halves.convert_to_f32_slice(&mut floats);
        floats
    }

    #[inline(always)]
    fn narrow(self, floats: &Group<f32>) -> Group<f16> {
        let mut halves = [f16::ZERO; GROUP];
        halves.convert_from_f32_slice(floats);
        halves
    }

    #[inline(always)]
    fn pack_signed(self, codes: &Group<i32>) -> Group<u8> {
        codes.map(|code| code as u8)
    }

    #[inline(always)]
    fn pack_unsigned(self, codes: &Group<i32>) -> Group<u8> {
        codes.map(|code| code as u8)
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::*;

    /// Proof that the CPU has AVX2, FMA and F16C: only [`Avx2::detect`] makes one.
    #[derive(Clone, Copy)]
    pub struct Avx2(());

    impl Avx2 {
        pub fn detect() -> Option<Self> {
            let found = is_x86_feature_detected!("avx2")
                && is_x86_feature_detected!("fma")
                && is_x86_feature_detected!("f16c");
            found.then_some(Self(()))
        }

        /// The codes as 16 bits each, in the order that [`Self::in_order`] undoes.
        #[inline(always)]
        fn halve(self, codes: &Group<i32>) -> [__m256i; 2] {
            let [a, b, c, d]: [__m256i; 4] = cast(*codes);
            // SAFETY: `self` proves AVX2.
            unsafe { [_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d)] }
        }

        /// AVX2 packs within each half of a register, which interleaves runs of four.
        #[inline(always)]
        fn in_order(self, bytes: __m256i) -> Group<u8> {
            // SAFETY: `self` proves AVX2.
            cast(unsafe { _mm256_permutevar8x32_epi32(bytes, cast([0, 4, 1, 5, 2, 6, 3, 7])) })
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
        fn widen(self, halves: &Group<f16>) -> Group<f32> {
            let [a, b, c, d]: [__m128i; 4] = cast(*halves);
            // SAFETY: `self` proves F16C.
            cast(unsafe {
                [_mm256_cvtph_ps(a), _mm256_cvtph_ps(b), _mm256_cvtph_ps(c), _mm256_cvtph_ps(d)]
            })
        }

        #[inline(always)]
        fn narrow(self, floats: &Group<f32>) -> Group<f16> {
            use _mm256_cvtps_ph as convert;
            const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
            let [a, b, c, d]: [__m256; 4] = cast(*floats);
            // SAFETY: `self` proves F16C.
            cast(unsafe {
                let (a, b) = (convert::<NEAREST>(a), convert::<NEAREST>(b));
                [a, b, convert::<NEAREST>(c), convert::<NEAREST>(d)]
            })
        }

        #[inline(always)]
        fn pack_signed(self, codes: &Group<i32>) -> Group<u8> {
            let [low, high] = self.halve(codes);
            // SAFETY: `self` proves AVX2.
            self.in_order(unsafe { _mm256_packs_epi16(low, high) })
        }

        #[inline(always)]
        fn pack_unsigned(self, codes: &Group<i32>) -> Group<u8> {
            let [low, high] = self.halve(codes);
            // SAFETY: `self` proves AVX2.
            self.in_order(unsafe { _mm256_packus_epi16(low, high) })
        }
    }
}

#[cfg(test)]
mod tests {
    use std::array::from_fn;

    use super::*;

    struct SameAsPortable;

    impl Kernel for SameAsPortable {
        fn run(self, cpu: impl Cpu) {
            for first in (0..=u16::MAX).step_by(GROUP) {
                let halves = from_fn(|i| f16::from_bits(first + i as u16));
                let floats = cpu.widen(&halves);
                assert_eq!(floats.map(f32::to_bits), Portable.widen(&halves).map(f32::to_bits));
                let ties = floats.map(|x| f32::from_bits(x.to_bits() | 1 << 12));
                let narrowed = [cpu.narrow(&ties), Portable.narrow(&ties)];
                assert_eq!(narrowed[0].map(f16::to_bits), narrowed[1].map(f16::to_bits));
            }
            for first in (0..256).step_by(GROUP) {
                let codes = from_fn(|i| first + i as i32);
                assert_eq!(cpu.pack_unsigned(&codes), Portable.pack_unsigned(&codes));
                let codes = codes.map(|code| code - 128);
                assert_eq!(cpu.pack_signed(&codes), Portable.pack_signed(&codes));
            }
        }
    }

    #[test]
    fn this_cpu_converts_every_value_as_the_portable_code_does() {
        dispatch(SameAsPortable);
    }
}
