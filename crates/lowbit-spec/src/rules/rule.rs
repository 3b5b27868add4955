//! What every rule has.

// `#[cube]` adds public items of its own.
#![allow(missing_docs)]

use crate::InvalidSetting;
use crate::portable::*;

pub(super) trait Rule {
    fn facts(&self) -> Facts;

    /// Sets the factors that its `apply` reads in update number `count`.
    fn fold(&self, k: &mut Factors, lr: f64, count: f64);

    /// Whether these settings need its moments at all.
    fn has_state(&self) -> bool {
        true
    }

    /// Refuses settings that are each within their bounds, and do not go together.
    fn check_together(&self) -> Result<(), InvalidSetting> {
        Ok(())
    }
}

/// What holds for a rule whatever its settings.
#[derive(Clone, Copy, Debug)]
pub struct Facts {
    /// The name under which its state is saved.
    pub name: &'static str,
    /// Its names in a config file.
    pub keys: &'static [&'static str],
    /// Whether weight decay shrinks the weight itself; if not, it goes into the gradient.
    pub decouples_decay: bool,
    /// The learning rate that bitsandbytes or PyTorch gives it by default.
    pub lr: f64,
}

/// Which moments a rule keeps. They are stored in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Moments {
    /// A running mean or sum of the gradient.
    pub first: bool,
    /// A slower one.
    pub slow: bool,
    /// A running mean or sum of its square.
    pub second: bool,
}

impl Moments {
    /// No moment at all.
    pub const NONE: Self = Self { first: false, slow: false, second: false };

    /// How many there are.
    pub const fn count(self) -> usize {
        self.signed() + self.second as usize
    }

    /// How many come before the second moment.
    pub const fn signed(self) -> usize {
        self.first as usize + self.slow as usize
    }
}

/// An update's settings, folded in FP64 into the few FP32 factors that an element needs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "cubecl", derive(CubeLaunch, CubeType))]
pub struct Factors {
    pub gradient: f32,
    pub l2: f32,
    pub first_keep: f32,
    pub first_gain: f32,
    pub slow_keep: f32,
    pub slow_gain: f32,
    pub second_keep: f32,
    pub second_gain: f32,
    /// The shares of the first moment, and of whatever else, in a numerator that mixes two terms.
    pub first_share: f32,
    pub other_share: f32,
    pub epsilon: f32,
    /// The `epsilon` of the update before, which log-span state was divided with.
    pub last_epsilon: f32,
    pub step_size: f32,
    pub weight_keep: f32,
}

/// What a running mean with this decay rate keeps, and what it gains.
pub(super) fn mean(beta: f64) -> (f32, f32) {
    (beta as f32, (1.0 - beta) as f32)
}

/// The numerator, then the first, slow and second moment.
pub type Outcome = (f32, f32, f32, f32);

/// The weight after its decay and its move along `direction`.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn descend(k: &Factors, weight: f32, direction: f32) -> f32 {
    mul_add(weight, k.weight_keep, -k.step_size * direction)
}
