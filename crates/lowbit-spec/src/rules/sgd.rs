//! Gradient descent.

use super::rule::{Factors, Facts, Moments, Outcome, Rule};
use crate::InvalidSetting;
use crate::portable::*;
use crate::settings::settings;

settings! {
    /// Gradient descent with momentum: one moment.
    SgdConfig {
        /// How much of the running sum of gradients a step keeps. At 0 there is no moment to store.
        momentum: f64 = 0.9, BelowOne;
        /// Whether the update looks ahead along that sum.
        nesterov: bool = false, Switch;
        /// The weight times this is added to its gradient.
        weight_decay: f64 = 0.0, NonNegative;
    }
}

impl Rule for SgdConfig {
    fn facts(&self) -> Facts {
        Facts { name: "SGD", keys: &["sgd"], decouples_decay: false, lr: 1e-3 }
    }

    fn fold(&self, k: &mut Factors, _lr: f64, _count: f64) {
        k.first_keep = self.momentum as f32;
        (k.first_share, k.other_share) =
            if self.nesterov { (self.momentum as f32, 1.0) } else { (1.0, 0.0) };
    }

    fn has_state(&self) -> bool {
        self.momentum > 0.0
    }

    fn check_together(&self) -> Result<(), InvalidSetting> {
        let (value, expected) = (self.momentum, "positive for `nesterov`");
        InvalidSetting { name: "momentum", value, expected }.unless(value > 0.0 || !self.nesterov)
    }
}

pub const MOMENTS: Moments = Moments { first: true, slow: false, second: false };

#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn apply(k: &Factors, grad: f32, first: f32, slow: f32, second: f32) -> Outcome {
    let first = mul_add(k.first_keep, first, grad);
    (mul_add(k.first_share, first, k.other_share * grad), first, slow, second)
}
