//! Gradient descent, and Jordan et al.'s Muon, which orthogonalises the same momentum.

use super::adam::AdamWConfig;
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

settings! {
    /// Steps by the orthogonal matrix nearest to the momentum: one moment. It is for the matrices of
    /// hidden layers, trained from scratch. Vectors and embedding tables get [AdamW](Self::adam_w) in its
    /// place, and a group should give that to the output layer too.
    ///
    /// A tensor of a higher rank is a matrix with a row for each index of its first axis.
    MuonConfig {
        /// How much of the gradient's running mean a step keeps.
        momentum: f64 = 0.95, BelowOne;
        /// Whether the update looks ahead along that mean.
        nesterov: bool = true, Switch;
        /// The Newton-Schulz iterations that orthogonalise it; fewer than 100.
        ns_steps: u64 = 5, Count;
        /// Whether updates are scaled by 0.2 √max(rows, columns), so that AdamW's learning rates carry
        /// over. If not, they are scaled by √max(1, rows / columns), as PyTorch does by default.
        match_rms_adamw: bool = true, Switch;
        /// That of AdamW, for the other parameters.
        beta_1: f64 = 0.9, BelowOne;
        /// That of AdamW.
        beta_2: f64 = 0.999, BelowOne;
        /// That of AdamW.
        epsilon: f64 = 1e-8, Epsilon;
        /// A weight shrinks by the learning rate times this, before its update.
        weight_decay: f64 = 0.1, NonNegative;
    }
}

impl MuonConfig {
    /// The rule for the parameters that Muon does not suit.
    pub fn adam_w(&self) -> AdamWConfig {
        let Self { beta_1, beta_2, epsilon, weight_decay, .. } = *self;
        AdamWConfig { beta_1, beta_2, epsilon, weight_decay }
    }

    /// The root mean square of an update of full rank, over the learning rate.
    pub fn update_rms(&self, columns: usize) -> f64 {
        if self.match_rms_adamw { 0.2 } else { (columns as f64).sqrt().recip() }
    }
}

impl Rule for MuonConfig {
    fn facts(&self) -> Facts {
        Facts { name: "Muon", keys: &["muon"], decouples_decay: true, lr: 1e-3 }
    }

    fn fold(&self, k: &mut Factors, lr: f64, count: f64) {
        let Self { momentum, nesterov, weight_decay, .. } = *self;
        SgdConfig { momentum, nesterov, weight_decay }.fold(k, lr, count);
    }

    fn has_state(&self) -> bool {
        self.momentum > 0.0
    }

    fn check_together(&self) -> Result<(), InvalidSetting> {
        let (value, expected) = (self.ns_steps as f64, "below 100");
        InvalidSetting { name: "ns_steps", value, expected }.unless(self.ns_steps < 100)
    }
}

pub const MOMENTS: Moments = Moments { first: true, slow: false, second: false };

#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn apply(k: &Factors, grad: f32, first: f32, slow: f32, second: f32) -> Outcome {
    let first = mul_add(k.first_keep, first, grad);
    (mul_add(k.first_share, first, k.other_share * grad), first, slow, second)
}
