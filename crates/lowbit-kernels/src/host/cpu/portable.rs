//! What an instruction set offers, and portable code for all of it.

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

    /// Words whose low halves are the first eight values, and whose high halves the second.
    #[inline(always)]
    fn interleave(self, [low, high]: [Eight<u16>; 2]) -> Eight<u32> {
        from_fn(|i| u32::from(low[i]) | u32::from(high[i]) << 16)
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

    /// The entries of `table` that the halves of `bytes` name, the high half of each first.
    #[inline(always)]
    fn look_up_nibbles(self, table: &[f32; 16], bytes: [u8; 4]) -> Eight<f32> {
        from_fn(|i| table[usize::from(bytes[i / 2] >> (4 - i % 2 * 4) & 0xf)])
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
