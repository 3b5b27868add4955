//! RMSprop and Adagrad.

use super::rule::{Factors, Facts, Moments, Outcome, Rule, mean};
use crate::portable::*;
use crate::settings::settings;

settings! {
    /// Divides the gradient by the root of its running mean square: one moment.
    RmsPropConfig {
        /// How much of that mean a step keeps.
        alpha: f64 = 0.99, BelowOne;
        /// Added to its root.
        epsilon: f64 = 1e-8, Epsilon;
        /// The weight times this is added to its gradient.
        weight_decay: f64 = 0.0, NonNegative;
    }
}

settings! {
    /// Divides the gradient by the root of the sum of all its squares so far: one moment.
    AdaGradConfig {
        /// Added to that root.
        epsilon: f64 = 1e-10, Epsilon;
        /// The weight times this is added to its gradient.
        weight_decay: f64 = 0.0, NonNegative;
    }
}

impl Rule for RmsPropConfig {
    fn facts(&self) -> Facts {
        Facts { name: "RMSprop", keys: &["rmsprop"], decouples_decay: false, lr: 1e-2 }
    }

    fn fold(&self, k: &mut Factors, _lr: f64, _count: f64) {
        (k.second_keep, k.second_gain) = mean(self.alpha);
        k.epsilon = self.epsilon as f32;
    }
}

impl Rule for AdaGradConfig {
    fn facts(&self) -> Facts {
        Facts { name: "Adagrad", keys: &["adagrad"], decouples_decay: false, lr: 1e-2 }
    }

    fn fold(&self, k: &mut Factors, _lr: f64, _count: f64) {
        (k.second_keep, k.second_gain, k.epsilon) = (1.0, 1.0, self.epsilon as f32);
    }
}

pub const MOMENTS: Moments = Moments { first: false, slow: false, second: true };

#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn apply(k: &Factors, grad: f32, first: f32, slow: f32, second: f32) -> Outcome {
    (grad, first, slow, mul_add(k.second_keep, second, k.second_gain * grad * grad))
}
