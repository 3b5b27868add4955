//! The thresholds of stochastic rounding.
//!
//! An element's threshold advances by the golden ratio at each update, from a keyed start. Such a
//! sequence is uniform, so rounding is unbiased; and it fills the range more evenly than
//! independent draws do, so the errors of successive updates largely cancel in a running mean.

use crate::RandomKey;
use lowbit_spec::portable::*;

/// Thresholds repeat after this many elements, so that the host can keep them in a small table.
/// It is 32 times a prime: a multiple of the vector width, and of no usual row length.
pub const PERIOD: usize = 992;

/// 2³² over the golden ratio.
const PER_UPDATE: u32 = 0x9e37_79b9;
/// 2³² over the plastic number.
const PER_ELEMENT: u32 = 0xc13f_a9a9;

/// Turns the step per update into one of 2³² (√2 − 1), which fills its range as evenly.
const DECORRELATE: u32 = 0x7713_f11f;

/// The threshold of element 0 at update `count`.
pub fn phase(key: RandomKey, count: u64) -> u32 {
    wrapping_mul_add(count as u32, PER_UPDATE, key.bits(0) as u32)
}

/// The threshold of element `index`, as a fraction of 2³².
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn threshold(phase: u32, index: usize) -> u32 {
    aperiodic(phase, index % PERIOD)
}

/// The same with no period, for a kernel that keeps no table.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn aperiodic(phase: u32, index: usize) -> u32 {
    wrapping_mul_add(index as u32, PER_ELEMENT, phase)
}

/// A second threshold for the same element and update, for the slow moment. That is divided by a
/// root that the first has rounded, and the slightest bias from rounding both alike would add up.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn unrelated(threshold: u32) -> u32 {
    wrapping_mul_add(threshold, DECORRELATE, 0u32)
}

/// A threshold as an offset to add before rounding to the nearest integer. It stays 2⁻¹³ short of
/// ±½, so that FP32's own rounding cannot carry the top of a range to a code beyond it.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn offset(threshold: u32) -> f32 {
    ((threshold >> 20) as f32 - 2047.5) / 4096.0
}
