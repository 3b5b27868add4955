//! How one element and one row's scales move. The host and the CubeCL kernel compile these same functions.

use lowbit_spec::portable::*;

use crate::optimizer::codec::stochastic::{aperiodic, offset, unrelated};

/// The largest code, of the weight and of its carry.
const TOP: f32 = 127.0;
/// A row keeps its scale while its peak is between these codes: a new one rounds every element afresh.
const LEAST_PEAK: f32 = 96.0;
const MOST_PEAK: f32 = 127.49;
/// A new scale leaves the peak room to grow.
const NEW_PEAK: f32 = 124.0;
/// A smaller scale has no finite inverse, and its row is stored as zeros.
const LEAST_SCALE: f32 = 1e-30;

/// An update's settings.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "cubecl", derive(CubeLaunch, CubeType))]
pub struct Motion {
    /// Multiplies both scales first. So weight decay rounds nothing.
    pub keep: f32,
    /// The carry gains `gain` times the drive, less `less` times the weight.
    pub gain: f32,
    pub less: f32,
    /// The share of the carry by which the codes then move, on average.
    pub release: f32,
    /// Where the thresholds of stochastic rounding stand.
    pub phase: u32,
}

/// An element's carry, before its code moves.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn gap(k: &Motion, weight: f32, carried: f32, drive: f32) -> f32 {
    carried + (k.gain * drive - k.less * weight)
}

/// How far from zero an element's new code may have to reach.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn reach(weight: f32, gap: f32) -> u32 {
    u32::max(f32::to_bits(f32::abs(weight)), f32::to_bits(f32::abs(weight + gap)))
}

/// A row's new scales, and the factors that take values to their steps.
#[derive(Clone, Copy)]
#[cfg_attr(feature = "cubecl", derive(CubeType))]
pub struct Steps {
    pub weight: f32,
    pub carry: f32,
    per_old_step: f32,
    per_value: f32,
    carry_per_step: f32,
}

/// From the row's scale, its largest [`reach`] and its largest [`gap`].
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn steps(old: f32, peak: f32, widest_gap: f32) -> Steps {
    let stays = peak >= LEAST_PEAK * old && peak < MOST_PEAK * old;
    let weight = if stays { old } else { peak / NEW_PEAK };
    // A code that moves leaves less than its gap, or than half a step. A new scale adds half a step.
    let bound = if stays { f32::max(widest_gap, 0.5 * weight) } else { widest_gap + 0.5 * weight };
    let per_value = if weight >= LEAST_SCALE { 1.0 / weight } else { 0.0f32 };
    Steps {
        weight,
        carry: bound / TOP,
        per_old_step: if stays { 1.0f32 } else { old * per_value },
        per_value,
        carry_per_step: if weight >= LEAST_SCALE { TOP * weight / bound } else { 0.0f32 },
    }
}

/// The new code and carry of element `index`.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn moved(k: &Motion, steps: &Steps, code: f32, gap: f32, index: usize) -> (i32, i32) {
    let (threshold, exact) = (aperiodic(k.phase, index), code * steps.per_old_step);
    let start = nearest(exact);
    let gap = mul_add(gap, steps.per_value, exact - start as f32);
    // Never past the code that is nearest to the goal, and so never away from it.
    let (whole, drawn) = (nearest(gap), nearest(mul_add(k.release, gap, offset(threshold))));
    let way = i32::min(i32::max(drawn, i32::min(whole, 0i32)), i32::max(whole, 0i32));
    let carry = mul_add(gap - way as f32, steps.carry_per_step, offset(unrelated(threshold)));
    (start + way, nearest(carry))
}
