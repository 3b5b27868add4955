//! Chen et al.'s Lion.

use super::rule::{Factors, Facts, Moments, Outcome, Rule, mean};
use crate::portable::*;
use crate::settings::settings;

settings! {
    /// Steps by the sign of a blend of momentum and gradient: one moment. It wants about a tenth of
    /// Adam's learning rate.
    LionConfig {
        /// The momentum's share of the blend.
        beta_1: f64 = 0.9, BelowOne;
        /// How much of the momentum a step keeps.
        beta_2: f64 = 0.99, BelowOne;
        /// A weight shrinks by the learning rate times this, before its update.
        weight_decay: f64 = 0.0, NonNegative;
    }
}

impl Rule for LionConfig {
    fn facts(&self) -> Facts {
        Facts { name: "Lion", keys: &["lion"], decouples_decay: true, lr: 1e-4 }
    }

    fn fold(&self, k: &mut Factors, _lr: f64, _count: f64) {
        (k.first_share, k.other_share) = mean(self.beta_1);
        (k.first_keep, k.first_gain) = mean(self.beta_2);
    }
}

pub const MOMENTS: Moments = Moments { first: true, slow: false, second: false };

#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn apply(k: &Factors, grad: f32, first: f32, slow: f32, second: f32) -> Outcome {
    let blend = mul_add(k.first_share, first, k.other_share * grad);
    // Not `signum`, which would move a weight that has never had a gradient.
    let sign = ((blend > 0.0) as i32 - (blend < 0.0) as i32) as f32;
    (sign, mul_add(k.first_keep, first, k.first_gain * grad), slow, second)
}
