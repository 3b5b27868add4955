//! How stored values become the 32-bit words that a micro-kernel multiplies.

use bytemuck::{Pod, cast};
use half::bf16;

use crate::host::Float;
use crate::host::cpu::{Cpu, Eight};
use crate::host::math::lanes;

/// A type of which `TERMS` consecutive terms of a sum make one word.
pub trait Words<const TERMS: usize>: Pod {
    /// Eight words of one lane, from its terms in order.
    fn along(cpu: impl Cpu, terms: &Eight<[Self; TERMS]>) -> Eight<f32>;

    /// One word for each of eight lanes.
    fn across(cpu: impl Cpu, terms: [&Eight<Self>; TERMS]) -> Eight<f32>;
}

/// A word is the value in FP32.
impl<E: Float> Words<1> for E {
    #[inline(always)]
    fn along(cpu: impl Cpu, terms: &Eight<[E; 1]>) -> Eight<f32> {
        E::widen(cpu, bytemuck::cast_ref(terms))
    }

    #[inline(always)]
    fn across(cpu: impl Cpu, [terms]: [&Eight<E>; 1]) -> Eight<f32> {
        E::widen(cpu, terms)
    }
}

/// The earlier term takes the high half, which `vdpbf16ps` adds first. The sums then round exactly as
/// those of FMA do.
impl Words<2> for bf16 {
    #[inline(always)]
    fn along(_: impl Cpu, terms: &Eight<[Self; 2]>) -> Eight<f32> {
        let words: Eight<u32> = cast(*terms);
        lanes(|i| f32::from_bits(u32::from_le(words[i]).rotate_left(16)))
    }

    #[inline(always)]
    fn across(_: impl Cpu, terms: [&Eight<Self>; 2]) -> Eight<f32> {
        let bits = |term: usize, lane: usize| u32::from(terms[term][lane].to_bits());
        lanes(|i| f32::from_bits(bits(0, i) << 16 | bits(1, i)))
    }
}
