//! How stored values become the 32-bit words that a micro-kernel multiplies.

use bytemuck::{Pod, cast};
use half::bf16;

use crate::host::Float;
use crate::host::cpu::{Cpu, Eight};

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

/// A word is two values as they lie in memory.
impl Words<2> for bf16 {
    #[inline(always)]
    fn along(_: impl Cpu, terms: &Eight<[Self; 2]>) -> Eight<f32> {
        cast(*terms)
    }

    #[inline(always)]
    fn across(cpu: impl Cpu, [first, second]: [&Eight<Self>; 2]) -> Eight<f32> {
        cast(cpu.interleave([cast(*first), cast(*second)]))
    }
}
