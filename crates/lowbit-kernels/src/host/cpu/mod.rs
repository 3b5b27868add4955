//! The few conversions and shuffles that neither the compiler nor pulp vectorises well.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "aarch64")]
mod neon;

use std::array::from_fn;

use half::f16;
use half::slice::HalfFloatSliceExt;

/// The values that one conversion takes.
pub type Eight<T> = [T; 8];

/// An instruction set, with portable code for what it lacks. Every one gives the same bits.
pub trait Cpu: Copy {
    /// Calls `body`, compiled for this instruction set. Only what is inlined into it gains.
    #[inline(always)]
    fn run(self, body: impl FnOnce()) {
        body();
    }

    #[inline(always)]
    fn widen_eight(self, halves: &Eight<f16>) -> Eight<f32> {
        let mut floats = [0.0; 8];
        halves.convert_to_f32_slice(&mut floats);
        floats
    }

    #[inline(always)]
    fn narrow_eight(self, floats: &Eight<f32>) -> Eight<f16> {
        let mut halves = [f16::ZERO; 8];
        halves.convert_from_f32_slice(floats);
        halves
    }

    #[inline(always)]
    fn transpose(self, rows: Eight<Eight<f32>>) -> Eight<Eight<f32>> {
        from_fn(|column| from_fn(|row| rows[row][column]))
    }

    /// The bytes of codes from −128 to 127.
    #[inline(always)]
    fn pack_signed(self, codes: &[i32; 32]) -> [u8; 32] {
        codes.map(|code| code as u8)
    }

    /// The bytes of codes from 0 to 255.
    #[inline(always)]
    fn pack_unsigned(self, codes: &[i32; 32]) -> [u8; 32] {
        codes.map(|code| code as u8)
    }

    #[inline(always)]
    fn widen<const N: usize>(self, halves: &[f16; N]) -> [f32; N] {
        const { assert!(N.is_multiple_of(8)) };
        let mut floats = [0.0; N];
        for (out, eight) in floats.as_chunks_mut().0.iter_mut().zip(halves.as_chunks().0) {
            *out = self.widen_eight(eight);
        }
        floats
    }

    #[inline(always)]
    fn narrow<const N: usize>(self, floats: &[f32; N]) -> [f16; N] {
        const { assert!(N.is_multiple_of(8)) };
        let mut halves = [f16::ZERO; N];
        for (out, eight) in halves.as_chunks_mut().0.iter_mut().zip(floats.as_chunks().0) {
            *out = self.narrow_eight(eight);
        }
        halves
    }
}

#[derive(Clone, Copy)]
pub struct Portable;

impl Cpu for Portable {}

/// Code that is compiled once for each instruction set.
pub trait Kernel {
    fn run(self, cpu: impl Cpu);
}

/// Runs `kernel` on the best instruction set that this CPU has.
#[inline]
pub fn dispatch(kernel: impl Kernel) {
    let best = cfg_select! {
        target_arch = "x86_64" => avx2::Avx2::detect(),
        target_arch = "aarch64" => neon::Neon::detect(),
        _ => None::<Portable>,
    };
    match best {
        Some(cpu) => kernel.run(cpu),
        None => kernel.run(Portable),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct SameAsPortable;

    impl Kernel for SameAsPortable {
        fn run(self, cpu: impl Cpu) {
            for first in (0..=u16::MAX).step_by(32) {
                let halves: [f16; 32] = from_fn(|i| f16::from_bits(first + i as u16));
                let floats = cpu.widen(&halves);
                assert_eq!(floats.map(f32::to_bits), Portable.widen(&halves).map(f32::to_bits));
                let ties = floats.map(|x| f32::from_bits(x.to_bits() | 1 << 12));
                let narrowed = [cpu.narrow(&ties), Portable.narrow(&ties)];
                assert_eq!(narrowed[0].map(f16::to_bits), narrowed[1].map(f16::to_bits));
            }
            for first in (0..256).step_by(32) {
                let codes = from_fn(|i| first + i as i32);
                assert_eq!(cpu.pack_unsigned(&codes), Portable.pack_unsigned(&codes));
                let codes = codes.map(|code| code - 128);
                assert_eq!(cpu.pack_signed(&codes), Portable.pack_signed(&codes));
            }
            let rows = from_fn(|row| from_fn(|column| (8 * row + column) as f32));
            assert_eq!(cpu.transpose(rows), Portable.transpose(rows));
        }
    }

    #[test]
    fn this_cpu_converts_every_value_as_the_portable_code_does() {
        dispatch(SameAsPortable);
    }
}
