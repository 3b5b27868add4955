//! FP16 conversion of whole slices with x86's F16C instructions.
//!
//! The `half` crate uses them too, but through a call for every eight values, which took an
//! eighth of a training step.

use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

use bytemuck::cast;
use half::f16;

fn is_available() -> bool {
    is_x86_feature_detected!("avx") && is_x86_feature_detected!("f16c")
}

/// Converts as many leading values as it can, and returns how many.
#[inline]
pub fn widen(halves: &[f16], floats: &mut [f32]) -> usize {
    #[target_feature(enable = "avx,f16c")]
    fn convert(halves: &[f16], floats: &mut [f32]) -> usize {
        for (out, &eight) in floats.as_chunks_mut::<8>().0.iter_mut().zip(halves.as_chunks::<8>().0)
        {
            *out = cast(_mm256_cvtph_ps(cast(eight)));
        }
        halves.len() / 8 * 8
    }
    // SAFETY: the CPU has the features that `convert` was compiled for.
    if is_available() { unsafe { convert(halves, floats) } } else { 0 }
}

/// Converts as many leading values as it can, and returns how many.
#[inline]
pub fn narrow(floats: &[f32], halves: &mut [f16]) -> usize {
    #[target_feature(enable = "avx,f16c")]
    fn convert(floats: &[f32], halves: &mut [f16]) -> usize {
        for (out, &eight) in halves.as_chunks_mut::<8>().0.iter_mut().zip(floats.as_chunks::<8>().0)
        {
            *out = cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(eight)));
        }
        floats.len() / 8 * 8
    }
    // SAFETY: the CPU has the features that `convert` was compiled for.
    if is_available() { unsafe { convert(floats, halves) } } else { 0 }
}
