//! Kingma and Ba's Adam, and Loshchilov and Hutter's AdamW.

use super::rule::{Factors, Facts, Moments, Outcome, Rule, mean};
use crate::portable::*;
use crate::settings::settings;

settings! {
    /// Adam with decoupled weight decay. bitsandbytes' and GPT-NeoX's `Adam` are this one.
    AdamWConfig {
        /// How much of the gradient's running mean a step keeps.
        beta_1: f64 = 0.9, BelowOne;
        /// How much of the squared gradient's running mean a step keeps.
        beta_2: f64 = 0.999, BelowOne;
        /// Added to the root of the second moment.
        epsilon: f64 = 1e-8, Epsilon;
        /// A weight shrinks by the learning rate times this, before its update.
        weight_decay: f64 = 0.01, NonNegative;
    }
}

settings! {
    /// Adam. Its weight decay is an L2 penalty, as in PyTorch's and Burn's `Adam`.
    AdamConfig {
        /// How much of the gradient's running mean a step keeps.
        beta_1: f64 = 0.9, BelowOne;
        /// How much of the squared gradient's running mean a step keeps.
        beta_2: f64 = 0.999, BelowOne;
        /// Added to the root of the second moment.
        epsilon: f64 = 1e-8, Epsilon;
        /// The weight times this is added to its gradient.
        weight_decay: f64 = 0.0, NonNegative;
    }
}

impl Rule for AdamWConfig {
    fn facts(&self) -> Facts {
        Facts { name: "AdamW", keys: &["adam", "adamw"], decouples_decay: true, lr: 1e-3 }
    }

    fn fold(&self, k: &mut Factors, lr: f64, count: f64) {
        fold(k, [self.beta_1, self.beta_2], self.epsilon, lr, count);
    }
}

impl Rule for AdamConfig {
    fn facts(&self) -> Facts {
        Facts { name: "Adam", keys: &["adam-l2"], decouples_decay: false, lr: 1e-3 }
    }

    fn fold(&self, k: &mut Factors, lr: f64, count: f64) {
        fold(k, [self.beta_1, self.beta_2], self.epsilon, lr, count);
    }
}

/// The share of its full size that a running mean has after `count` updates.
pub(super) fn bias(beta: f64, count: f64) -> f64 {
    1.0 - beta.powf(count)
}

pub(super) fn fold(k: &mut Factors, [first, second]: [f64; 2], epsilon: f64, lr: f64, count: f64) {
    (k.first_keep, k.first_gain) = mean(first);
    (k.second_keep, k.second_gain) = mean(second);
    k.epsilon = (epsilon * bias(second, count).sqrt()) as f32;
    k.last_epsilon = (epsilon * bias(second, count - 1.0).sqrt()) as f32;
    k.step_size = (lr * bias(second, count).sqrt() / bias(first, count)) as f32;
}

pub const MOMENTS: Moments = Moments { first: true, slow: false, second: true };

#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn apply(k: &Factors, grad: f32, first: f32, slow: f32, second: f32) -> Outcome {
    let first = mul_add(k.first_keep, first, k.first_gain * grad);
    (first, first, slow, mul_add(k.second_keep, second, k.second_gain * grad * grad))
}
