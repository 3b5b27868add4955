//! The FP32 update rule, which every state format and backend shares.

#[cfg(feature = "cubecl")]
use cubecl::prelude::*;

use super::AdamStep;

/// [`AdamStep`] folded in FP64 into the few FP32 factors that an element needs.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "cubecl", derive(CubeLaunch, CubeType))]
pub struct Rule {
    pub gradient_factor: f32,
    pub first_keep: f32,
    pub first_gain: f32,
    pub second_keep: f32,
    pub second_gain: f32,
    pub epsilon: f32,
    pub step_size: f32,
    pub weight_keep: f32,
}

impl From<AdamStep> for Rule {
    fn from(step: AdamStep) -> Self {
        let [first, second] = step.betas;
        let first_bias = 1.0 - first.powf(step.count as f64);
        let second_bias = (1.0 - second.powf(step.count as f64)).sqrt();
        Self {
            gradient_factor: step.gradient_factor as f32,
            first_keep: first as f32,
            first_gain: (1.0 - first) as f32,
            second_keep: second as f32,
            second_gain: (1.0 - second) as f32,
            epsilon: (step.epsilon * second_bias) as f32,
            step_size: (step.lr * second_bias / first_bias) as f32,
            weight_keep: (1.0 - step.lr * step.weight_decay) as f32,
        }
    }
}

/// Adam for one element: the new weight, first moment and second moment. The host and the CubeCL
/// kernels both compile this one function.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn update(rule: &Rule, weight: f32, grad: f32, first: f32, second: f32) -> (f32, f32, f32) {
    let grad = grad * rule.gradient_factor;
    let first = rule.first_keep * first + rule.first_gain * grad;
    let second = rule.second_keep * second + rule.second_gain * grad * grad;
    let direction = first / (f32::sqrt(second) + rule.epsilon);
    (weight * rule.weight_keep - rule.step_size * direction, first, second)
}
