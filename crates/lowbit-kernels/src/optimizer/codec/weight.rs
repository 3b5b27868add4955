//! Weights in 16 bits, with and without a correction byte.
//!
//! FP16 and BF16 are FP32 with the last `dropped` bits of the mantissa gone. A correction holds the
//! first eight of those, as a signed offset from the nearest 16-bit value. Working on bit patterns
//! makes all of this exact, across powers of two as well, so a weight with no update never moves.

use burn::tensor::DType;

use lowbit_spec::portable::*;

/// A weight of this size has FP16's smallest step as its last corrected place, and keeps its
/// exponent when any subnormal is added to it.
const SUBNORMAL_OFFSET: f32 = 1.5 / 64.0;

/// What the codecs need to know of a weight's type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Resolution {
    /// Mantissa bits that it has fewer than FP32.
    pub dropped: u32,
    /// Below this its steps stop shrinking, where FP32's go on.
    pub smallest_normal: f32,
}

impl Resolution {
    pub const fn of(dtype: DType) -> Self {
        match dtype {
            DType::F16 => Self { dropped: 13, smallest_normal: 1.0 / 16384.0 },
            DType::BF16 => Self { dropped: 16, smallest_normal: 0.0 },
            _ => Self { dropped: 0, smallest_normal: 0.0 },
        }
    }
}

/// The top `count` bits of a threshold.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn noise(threshold: u32, count: u32) -> u32 {
    threshold >> 1 >> (31 - count)
}

/// Clears the last `count` bits of `x` after adding `noise`, which is below 2^`count`.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn round(x: f32, noise: u32, count: u32) -> f32 {
    f32::from_bits(wrapping_add(f32::to_bits(x), noise) >> count << count)
}

#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn join(weight: f32, correction: i32, dropped: u32) -> f32 {
    let offset = (correction as u32) << (dropped - 8);
    let joined = wrapping_add(f32::to_bits(weight), offset);
    // A weight that was pruned to zero may have kept a negative correction, which would wrap.
    if ((joined ^ f32::to_bits(weight)) as i32) < 0 { weight } else { f32::from_bits(joined) }
}

/// Rounds `x` stochastically to 24 bits, by `dropped - 8` bits of `noise`. Returns the nearest
/// 16-bit weight, exactly, and its correction.
///
/// An FP16 subnormal is rounded to FP16's own step of 2⁻²⁴, and has no correction.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn split(x: f32, noise: u32, dropped: u32, smallest_normal: f32) -> (f32, i32) {
    let offset = if f32::abs(x) < smallest_normal { SUBNORMAL_OFFSET } else { 0.0f32 };
    let fine = round(x + offset, noise, dropped - 8) - offset;
    let weight = round(fine, 1u32 << (dropped - 1), dropped);
    (weight, wrapping_sub(f32::to_bits(fine), f32::to_bits(weight)) as i32 >> (dropped - 8) as i32)
}

/// The master, unless `weight` is no longer its rounded copy. Then someone has set the weight, by
/// loading or clamping it, say, and that must count.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn current(weight: f32, master: f32, dropped: u32, smallest_normal: f32) -> f32 {
    let last_place = f32::from_bits((104 + dropped) << 23);
    let gap = f32::max(f32::abs(weight), smallest_normal) * last_place;
    if f32::abs(master - weight) <= gap { master } else { weight }
}

#[cfg(test)]
mod tests;
