//! How one value is stored.
//!
//! Every code is rounded stochastically. Rounded to the nearest, a moment that changes by less than
//! half a code per update would never change at all.

use crate::blockwise::MAGNITUDE;
use lowbit_spec::portable::*;

/// The bits of 1.
const ONE: u32 = 127 << 23;
/// A root below this share of epsilon is raised to it, which its update hardly feels. Otherwise one
/// that decays for ever would stretch its block's span, and coarsen every code in it.
const FLOOR: f32 = 1.0 / 256.0;
/// A block of signed values that are all below this is stored as zeros.
const NEGLIGIBLE: f32 = 1e-30;

/// The largest signed code of `bits` bits. The smallest is its negative.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
fn top_code(bits: u32) -> u32 {
    (1u32 << (bits - 1)) - 1
}

/// A magnitude as an integer, in which form a maximum vectorises and keeps a NaN.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn magnitude(x: f32) -> u32 {
    f32::to_bits(x) & MAGNITUDE
}

/// Ranks roots so that the highest rank is that of the smallest one above zero.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn smallness(root: f32) -> u32 {
    wrapping_sub(0u32, f32::to_bits(root))
}

/// The lower end of a block's span, from the maxima of [`smallness`] and [`magnitude`].
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn span_start(smallness: u32, largest: u32, epsilon: f32) -> f32 {
    let floor = u32::min(f32::to_bits(epsilon * FLOOR), largest);
    f32::from_bits(u32::max(wrapping_sub(0u32, smallness), floor))
}

/// How far the bit patterns of neighbouring codes lie apart. A float's bit pattern is nearly its
/// logarithm. The slack keeps `end` below the last code, whatever the rounding.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn stride(start: f32, end: f32, bits: u32) -> u32 {
    wrapping_sub(f32::to_bits(end), f32::to_bits(start)) / (2 * top_code(bits)) + 2
}

/// Code 0 is zero, and code 1 is `start`.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn decode_root(code: u32, start: f32, stride: u32) -> f32 {
    let root = wrapping_mul_add(code, stride, wrapping_sub(f32::to_bits(start), stride));
    // The negative of every code but zero is larger than any root's bits.
    f32::from_bits(u32::min(root, wrapping_sub(0u32, code)))
}

/// `per_stride` is 1 over the stride, and `offset` the rounding noise.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn encode_root(root: f32, start: f32, per_stride: f32, offset: f32) -> i32 {
    let bits = f32::to_bits(root);
    let above = i32::max(wrapping_sub(bits, f32::to_bits(start)) as i32, 0i32);

    // The bits of every root but zero are larger than any code.
    i32::min(nearest(mul_add(above as f32, per_stride, offset)) + 1, bits as i32)
}

/// What `root` will be decoded as. The slow moment is divided by this, not by the exact root: it
/// remembers so long that the root's rounding would otherwise compound in it.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn rounded_root(root: f32, start: f32, stride: u32, offset: f32) -> f32 {
    decode_root(encode_root(root, start, 1.0 / stride as f32, offset) as u32, start, stride)
}

/// The value of code 1, in a block whose largest magnitude is to get the value `top`.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
fn unit(largest: u32, top: f32) -> f32 {
    if f32::from_bits(largest) < NEGLIGIBLE { 0.0f32 } else { f32::from_bits(largest) / top }
}

/// What to multiply a value by before it is encoded.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn per_unit(unit: f32) -> f32 {
    if unit == 0.0 { 0.0f32 } else { 1.0 / unit }
}

/// The scale of a block of ratios: signed moments that have been divided by the update's
/// denominator, which leaves them all of one size. Even steps suit them.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn ratio_unit(largest: u32, bits: u32) -> f32 {
    unit(largest, top_code(bits) as f32)
}

#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn decode_ratio(code: i32, unit: f32) -> f32 {
    code as f32 * unit
}

#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn encode_ratio(ratio: f32, per_unit: f32, offset: f32) -> i32 {
    nearest(mul_add(ratio, per_unit, offset))
}

/// A moment with no denominator varies widely within a block, so its steps double three times
/// from zero to the top: code c stands for the float that lies `c << shift` above 1, less 1.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
fn shift(bits: u32) -> u32 {
    26 - bits
}

#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn companded_unit(largest: u32, bits: u32) -> f32 {
    unit(largest, decode_companded(top_code(bits) as i32, 1.0f32, bits))
}

#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn decode_companded(code: i32, unit: f32, bits: u32) -> f32 {
    let size = (f32::from_bits(ONE + ((i32::max(code, -code) as u32) << shift(bits))) - 1.0) * unit;
    if code < 0 { -size } else { size }
}

#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn encode_companded(x: f32, per_unit: f32, offset: f32, bits: u32) -> i32 {
    let above = wrapping_sub(f32::to_bits(mul_add(f32::abs(x), per_unit, 1.0f32)), ONE) as i32;
    let level = above as f32 / (1u32 << shift(bits)) as f32;
    nearest(if x < 0.0 { offset - level } else { offset + level })
}

#[cfg(test)]
mod tests;
