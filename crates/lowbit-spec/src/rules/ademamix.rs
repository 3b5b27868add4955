//! Pagliardini et al.'s AdEMAMix.

use super::adam;
use super::rule::{Factors, Facts, Moments, Outcome, Rule, mean};
use crate::portable::*;
use crate::settings::settings;

settings! {
    /// AdamW with a further, slow mean of the gradient in its numerator: three moments in all.
    AdEMAMixConfig {
        /// How much of the gradient's fast mean a step keeps.
        beta_1: f64 = 0.9, BelowOne;
        /// How much of the squared gradient's running mean a step keeps.
        beta_2: f64 = 0.999, BelowOne;
        /// How much of the gradient's slow mean a step keeps.
        beta_3: f64 = 0.9999, BelowOne;
        /// The weight of the slow mean beside the fast one.
        alpha: f64 = 5.0, NonNegative;
        /// Updates over which that weight rises from 0.
        alpha_warmup: u64 = 0, Whole;
        /// Updates over which the slow mean's half-life rises from that of the fast one.
        beta_3_warmup: u64 = 0, Whole;
        /// Added to the root of the second moment.
        epsilon: f64 = 1e-8, Epsilon;
        /// A weight shrinks by the learning rate times this, before its update.
        weight_decay: f64 = 0.01, NonNegative;
    }
}

impl Rule for AdEMAMixConfig {
    fn facts(&self) -> Facts {
        Facts { name: "AdEMAMix", keys: &["ademamix"], decouples_decay: true, lr: 1e-3 }
    }

    fn fold(&self, k: &mut Factors, lr: f64, count: f64) {
        let Self { beta_1, beta_2, beta_3, alpha, .. } = *self;
        adam::fold(k, [beta_1, beta_2], self.epsilon, lr, count);
        let progress = |warmup: u64| (count / warmup as f64).min(1.0);
        (k.slow_keep, k.slow_gain) = mean(warmed(beta_1, beta_3, progress(self.beta_3_warmup)));
        // The slow mean has no bias correction, so this undoes that in the step size.
        k.other_share = (alpha * progress(self.alpha_warmup) * adam::bias(beta_1, count)) as f32;
    }
}

/// The decay rate whose half-life lies `progress` of the way from that of `from` to that of `to`.
fn warmed(from: f64, to: f64, progress: f64) -> f64 {
    if progress >= 1.0 {
        return to;
    }
    // In reciprocals, so that a rate of 0 is a half-life of 0 and no NaN.
    (1.0 / ((1.0 - progress) / from.ln() + progress / to.ln())).exp().min(to)
}

pub const MOMENTS: Moments = Moments { first: true, slow: true, second: true };

#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn apply(k: &Factors, grad: f32, first: f32, slow: f32, second: f32) -> Outcome {
    let slow = mul_add(k.slow_keep, slow, k.slow_gain * grad);
    let (numerator, first, slow, second) = adam::apply(k, grad, first, slow, second);
    (mul_add(k.other_share, slow, numerator), first, slow, second)
}
