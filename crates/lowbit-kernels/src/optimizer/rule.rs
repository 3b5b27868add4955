//! The FP32 update rules. Each is one function, which every format and backend shares.
//!
//! A rule takes a gradient and up to three moments, and returns a numerator and the new moments.
//! The weight then moves by `-step_size * numerator`, over `sqrt(second) + epsilon` if the rule
//! has a second moment.

use super::Step;
use super::portable::*;

/// An update rule and its hyperparameters, as in PyTorch and bitsandbytes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Rule {
    /// Kingma and Ba's Adam.
    Adam {
        /// Decay rates of the first and second moment.
        betas: [f64; 2],
        /// Added to the root of the bias-corrected second moment.
        epsilon: f64,
    },
    /// Pagliardini et al.'s AdEMAMix: Adam with a further, slow mean of the gradient.
    AdEMAMix {
        /// Decay rates of the first moment, the second, and the slow mean.
        betas: [f64; 3],
        /// The weight of the slow mean.
        alpha: f64,
        /// Added to the root of the bias-corrected second moment.
        epsilon: f64,
        /// Updates over which `alpha` rises from 0.
        alpha_warmup: u64,
        /// Updates over which the slow mean's half-life rises from that of the first moment.
        beta_3_warmup: u64,
    },
    /// Chen et al.'s Lion.
    Lion {
        /// The momentum's share of the blend whose sign is the update, and its own decay rate.
        betas: [f64; 2],
    },
    /// Gradient descent.
    Sgd {
        /// Decay rate of the running sum of gradients. At 0 there is no state.
        momentum: f64,
        /// Whether the update looks ahead along that sum.
        nesterov: bool,
    },
    /// The gradient over the root of its running mean square.
    RmsProp {
        /// Decay rate of that mean.
        alpha: f64,
        /// Added to its root.
        epsilon: f64,
    },
    /// The gradient over the root of the sum of all its squares.
    Adagrad {
        /// Added to that root.
        epsilon: f64,
    },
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
    /// How many there are.
    pub fn count(self) -> usize {
        self.signed() + usize::from(self.second)
    }

    /// How many come before the second moment.
    pub(super) fn signed(self) -> usize {
        usize::from(self.first) + usize::from(self.slow)
    }
}

/// Which of the functions below a rule is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Formula {
    Adam,
    AdEMAMix,
    Lion,
    Momentum,
    MeanSquare,
}

impl Rule {
    /// The moments that it keeps.
    pub fn moments(&self) -> Moments {
        let (first, slow, second) = match *self {
            Self::Adam { .. } => (true, false, true),
            Self::AdEMAMix { .. } => (true, true, true),
            Self::Lion { .. } => (true, false, false),
            Self::Sgd { momentum, .. } => (momentum > 0.0, false, false),
            Self::RmsProp { .. } | Self::Adagrad { .. } => (false, false, true),
        };
        Moments { first, slow, second }
    }

    pub(super) fn formula(&self) -> Formula {
        match self {
            Self::Adam { .. } => Formula::Adam,
            Self::AdEMAMix { .. } => Formula::AdEMAMix,
            Self::Lion { .. } => Formula::Lion,
            Self::Sgd { .. } => Formula::Momentum,
            Self::RmsProp { .. } | Self::Adagrad { .. } => Formula::MeanSquare,
        }
    }
}

/// A [`Step`], folded in FP64 into the few FP32 factors that an element needs.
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

impl From<&Step> for Factors {
    fn from(step: &Step) -> Self {
        let count = step.count as f64;
        let mean = |beta: f64| (beta as f32, (1.0 - beta) as f32);
        let bias = |beta: f64, count: f64| 1.0 - beta.powf(count);
        let mut k = Self {
            gradient: step.gradient_factor as f32,
            l2: step.l2 as f32,
            step_size: step.lr as f32,
            weight_keep: (1.0 - step.lr * step.weight_decay) as f32,
            ..Self::default()
        };
        let mut adam = |[first, second]: [f64; 2], epsilon: f64| {
            (k.first_keep, k.first_gain) = mean(first);
            (k.second_keep, k.second_gain) = mean(second);
            k.epsilon = (epsilon * bias(second, count).sqrt()) as f32;
            k.last_epsilon = (epsilon * bias(second, count - 1.0).sqrt()) as f32;
            k.step_size = (step.lr * bias(second, count).sqrt() / bias(first, count)) as f32;
        };
        match step.rule {
            Rule::Adam { betas, epsilon } => adam(betas, epsilon),
            Rule::AdEMAMix { betas, alpha, epsilon, alpha_warmup, beta_3_warmup } => {
                let [first, second, slow] = betas;
                adam([first, second], epsilon);
                let progress = |warmup: u64| (count / warmup as f64).min(1.0);
                (k.slow_keep, k.slow_gain) = mean(warmed(first, slow, progress(beta_3_warmup)));
                // The slow mean has no bias correction, so this undoes that in the step size.
                k.other_share = (alpha * progress(alpha_warmup) * bias(first, count)) as f32;
            }
            Rule::Lion { betas: [blend, decay] } => {
                (k.first_share, k.other_share) = mean(blend);
                (k.first_keep, k.first_gain) = mean(decay);
            }
            Rule::Sgd { momentum, nesterov } => {
                k.first_keep = momentum as f32;
                (k.first_share, k.other_share) =
                    if nesterov { (momentum as f32, 1.0) } else { (1.0, 0.0) };
            }
            Rule::RmsProp { alpha, epsilon } => {
                (k.second_keep, k.second_gain) = mean(alpha);
                k.epsilon = epsilon as f32;
            }
            Rule::Adagrad { epsilon } => {
                (k.second_keep, k.second_gain) = (1.0, 1.0);
                k.epsilon = epsilon as f32;
            }
        }
        k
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

/// The numerator, then the first, slow and second moment.
pub type Outcome = (f32, f32, f32, f32);

#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn adam(k: &Factors, grad: f32, first: f32, slow: f32, second: f32) -> Outcome {
    let first = mul_add(k.first_keep, first, k.first_gain * grad);
    (first, first, slow, mul_add(k.second_keep, second, k.second_gain * grad * grad))
}

#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn ademamix(k: &Factors, grad: f32, first: f32, slow: f32, second: f32) -> Outcome {
    let slow = mul_add(k.slow_keep, slow, k.slow_gain * grad);
    let (numerator, first, slow, second) = adam(k, grad, first, slow, second);
    (mul_add(k.other_share, slow, numerator), first, slow, second)
}

#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn lion(k: &Factors, grad: f32, first: f32, slow: f32, second: f32) -> Outcome {
    let blend = mul_add(k.first_share, first, k.other_share * grad);
    // Not `signum`, which would move a weight that has never had a gradient.
    let sign = ((blend > 0.0) as i32 - (blend < 0.0) as i32) as f32;
    (sign, mul_add(k.first_keep, first, k.first_gain * grad), slow, second)
}

#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn momentum(k: &Factors, grad: f32, first: f32, slow: f32, second: f32) -> Outcome {
    let first = mul_add(k.first_keep, first, grad);
    (mul_add(k.first_share, first, k.other_share * grad), first, slow, second)
}

/// RMSprop and Adagrad.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn mean_square(k: &Factors, grad: f32, first: f32, slow: f32, second: f32) -> Outcome {
    (grad, first, slow, mul_add(k.second_keep, second, k.second_gain * grad * grad))
}

/// The weight after its decay and its move along `direction`.
#[cfg_attr(feature = "cubecl", cube)]
#[inline(always)]
pub fn descend(k: &Factors, weight: f32, direction: f32) -> f32 {
    mul_add(weight, k.weight_keep, -k.step_size * direction)
}
