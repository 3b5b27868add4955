//! One running mean of squares. The host and the CubeCL kernel compile these same functions.

use lowbit_spec::portable::*;
use lowbit_spec::rules::AdamWConfig;

/// An update's settings.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "cubecl", derive(CubeLaunch, CubeType))]
pub struct Averaging {
    /// Multiplies the gradient first.
    pub gradient: f32,
    pub keep: f32,
    pub gain: f32,
    /// One over the share of its full size that the mean has reached.
    pub unbias: f32,
    pub epsilon: f32,
}

impl Averaging {
    pub fn new(rule: AdamWConfig, gradient_factor: f64, count: u64) -> Self {
        Self {
            gradient: gradient_factor as f32,
            keep: rule.beta_2 as f32,
            gain: (1.0 - rule.beta_2) as f32,
            unbias: (1.0 - rule.beta_2.powf(count as f64)).recip() as f32,
            epsilon: rule.epsilon as f32,
        }
    }
}

/// Takes in the `sum` of `count` squares of a gradient that has yet to be multiplied by `factor`.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn advanced(k: &Averaging, old: f32, sum: f32, count: f32, factor: f32) -> f32 {
    // One factor at a time: its square may be below FP32's range.
    mul_add(k.keep, old, k.gain * (sum / count * factor * factor))
}

#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn denominator(k: &Averaging, mean: f32) -> f32 {
    f32::sqrt(mean * k.unbias) + k.epsilon
}
