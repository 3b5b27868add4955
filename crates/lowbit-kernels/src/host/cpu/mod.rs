//! The few conversions and shuffles that neither the compiler nor pulp vectorises well.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

pub use portable::{Cpu, Eight, Portable};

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
    use std::array::from_fn;

    use half::f16;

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
            let table = from_fn(|i| i as f32);
            for bytes in (0..=u8::MAX).map(|byte| from_fn(|i| byte.wrapping_mul(2 * i as u8 + 1))) {
                assert_eq!(
                    cpu.look_up_nibbles(&table, bytes),
                    Portable.look_up_nibbles(&table, bytes)
                );
            }
            let halves = [0, 0x8000].map(|first| from_fn(|i| first + 257 * i as u16));
            assert_eq!(cpu.interleave(halves), Portable.interleave(halves));
            let rows = from_fn(|row| from_fn(|column| (8 * row + column) as f32));
            assert_eq!(cpu.transpose(rows), Portable.transpose(rows));
        }
    }

    #[test]
    fn this_cpu_converts_every_value_as_the_portable_code_does() {
        dispatch(SameAsPortable);
    }
}
