//! The update rules. Their defaults are PyTorch's and bitsandbytes', which are not always Burn's.

use burn::config::Config;
use lowbit_kernels::Rule;

use crate::error::{Error, require};

/// Adam. Its weight decay is an L2 penalty, as in PyTorch's and Burn's `Adam`.
#[derive(Config, Debug, Copy, PartialEq)]
#[non_exhaustive]
pub struct AdamConfig {
    /// How much of the gradient's running mean a step keeps.
    #[config(default = 0.9)]
    pub beta_1: f64,
    /// How much of the squared gradient's running mean a step keeps.
    #[config(default = 0.999)]
    pub beta_2: f64,
    /// Added to the root of the second moment.
    #[config(default = 1e-8)]
    pub epsilon: f64,
    /// The weight times this is added to its gradient.
    #[config(default = 0.0)]
    pub weight_decay: f64,
}

/// Adam with decoupled weight decay. bitsandbytes' and GPT-NeoX's `Adam` are this one.
#[derive(Config, Debug, Copy, PartialEq)]
#[non_exhaustive]
pub struct AdamWConfig {
    /// How much of the gradient's running mean a step keeps.
    #[config(default = 0.9)]
    pub beta_1: f64,
    /// How much of the squared gradient's running mean a step keeps.
    #[config(default = 0.999)]
    pub beta_2: f64,
    /// Added to the root of the second moment.
    #[config(default = 1e-8)]
    pub epsilon: f64,
    /// A weight shrinks by the learning rate times this, before its update.
    #[config(default = 0.01)]
    pub weight_decay: f64,
}

/// AdamW with a further, slow mean of the gradient in its numerator: three moments in all.
#[derive(Config, Debug, Copy, PartialEq)]
#[non_exhaustive]
pub struct AdEMAMixConfig {
    /// How much of the gradient's fast mean a step keeps.
    #[config(default = 0.9)]
    pub beta_1: f64,
    /// How much of the squared gradient's running mean a step keeps.
    #[config(default = 0.999)]
    pub beta_2: f64,
    /// How much of the gradient's slow mean a step keeps.
    #[config(default = 0.9999)]
    pub beta_3: f64,
    /// The weight of the slow mean beside the fast one.
    #[config(default = 5.0)]
    pub alpha: f64,
    /// Updates over which that weight rises from 0.
    #[config(default = 0)]
    pub alpha_warmup: u64,
    /// Updates over which the slow mean's half-life rises from that of the fast one.
    #[config(default = 0)]
    pub beta_3_warmup: u64,
    /// Added to the root of the second moment.
    #[config(default = 1e-8)]
    pub epsilon: f64,
    /// A weight shrinks by the learning rate times this, before its update.
    #[config(default = 0.01)]
    pub weight_decay: f64,
}

/// Steps by the sign of a blend of momentum and gradient: one moment. It wants about a tenth of
/// Adam's learning rate.
#[derive(Config, Debug, Copy, PartialEq)]
#[non_exhaustive]
pub struct LionConfig {
    /// The momentum's share of the blend.
    #[config(default = 0.9)]
    pub beta_1: f64,
    /// How much of the momentum a step keeps.
    #[config(default = 0.99)]
    pub beta_2: f64,
    /// A weight shrinks by the learning rate times this, before its update.
    #[config(default = 0.0)]
    pub weight_decay: f64,
}

/// Gradient descent with momentum: one moment.
#[derive(Config, Debug, Copy, PartialEq)]
#[non_exhaustive]
pub struct SgdConfig {
    /// How much of the running sum of gradients a step keeps. At 0 there is no moment to store.
    #[config(default = 0.9)]
    pub momentum: f64,
    /// Whether the update looks ahead along that sum.
    #[config(default = false)]
    pub nesterov: bool,
    /// The weight times this is added to its gradient.
    #[config(default = 0.0)]
    pub weight_decay: f64,
}

/// Divides the gradient by the root of its running mean square: one moment.
#[derive(Config, Debug, Copy, PartialEq)]
#[non_exhaustive]
pub struct RmsPropConfig {
    /// How much of that mean a step keeps.
    #[config(default = 0.99)]
    pub alpha: f64,
    /// Added to its root.
    #[config(default = 1e-8)]
    pub epsilon: f64,
    /// The weight times this is added to its gradient.
    #[config(default = 0.0)]
    pub weight_decay: f64,
}

/// Divides the gradient by the root of the sum of all its squares so far: one moment.
#[derive(Config, Debug, Copy, PartialEq)]
#[non_exhaustive]
pub struct AdaGradConfig {
    /// Added to that root.
    #[config(default = 1e-10)]
    pub epsilon: f64,
    /// The weight times this is added to its gradient.
    #[config(default = 0.0)]
    pub weight_decay: f64,
}

macro_rules! rule_config {
    ($($variant:ident($config:ident) = $name:literal),+) => {
        /// Any of the update rules. Each of their configs converts into it.
        #[derive(Config, Debug, Copy, PartialEq)]
        #[non_exhaustive]
        pub enum RuleConfig {
            $(#[doc = concat!("See [`", stringify!($config), "`].")] $variant($config)),+
        }

        $(impl From<$config> for RuleConfig {
            fn from(config: $config) -> Self {
                Self::$variant(config)
            }
        })+

        impl RuleConfig {
            /// The name under which its state is saved.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$variant(_) => $name),+
                }
            }

            pub(crate) fn weight_decay(&self) -> f64 {
                match self {
                    $(Self::$variant(config) => config.weight_decay),+
                }
            }
        }
    };
}

rule_config!(
    Adam(AdamConfig) = "Adam",
    AdamW(AdamWConfig) = "AdamW",
    AdEMAMix(AdEMAMixConfig) = "AdEMAMix",
    Lion(LionConfig) = "Lion",
    Sgd(SgdConfig) = "SGD",
    RmsProp(RmsPropConfig) = "RMSprop",
    AdaGrad(AdaGradConfig) = "Adagrad"
);

impl RuleConfig {
    /// Whether weight decay shrinks the weight itself; if not, it goes into the gradient.
    pub(crate) fn decouples_decay(&self) -> bool {
        matches!(self, Self::AdamW(_) | Self::AdEMAMix(_) | Self::Lion(_))
    }

    pub(crate) fn checked(&self) -> Result<Rule, Error> {
        let rate = |name, value: f64| {
            require(name, value, (0.0..1.0).contains(&value), "at least 0 and below 1")
        };
        // Without it, a weight whose gradient has always been zero would divide 0 by 0.
        let floor = |value: f64| require("epsilon", value, value >= 1e-30, "at least 1e-30");
        Ok(match *self {
            Self::Adam(AdamConfig { beta_1, beta_2, epsilon, .. })
            | Self::AdamW(AdamWConfig { beta_1, beta_2, epsilon, .. }) => Rule::Adam {
                betas: [rate("beta_1", beta_1)?, rate("beta_2", beta_2)?],
                epsilon: floor(epsilon)?,
            },
            Self::AdEMAMix(config) => Rule::AdEMAMix {
                betas: [
                    rate("beta_1", config.beta_1)?,
                    rate("beta_2", config.beta_2)?,
                    rate("beta_3", config.beta_3)?,
                ],
                alpha: require("alpha", config.alpha, config.alpha >= 0.0, "at least 0")?,
                epsilon: floor(config.epsilon)?,
                alpha_warmup: config.alpha_warmup,
                beta_3_warmup: config.beta_3_warmup,
            },
            Self::Lion(LionConfig { beta_1, beta_2, .. }) => {
                Rule::Lion { betas: [rate("beta_1", beta_1)?, rate("beta_2", beta_2)?] }
            }
            Self::Sgd(SgdConfig { momentum, nesterov, .. }) => {
                require(
                    "momentum",
                    momentum,
                    momentum > 0.0 || !nesterov,
                    "positive for `nesterov`",
                )?;
                Rule::Sgd { momentum: rate("momentum", momentum)?, nesterov }
            }
            Self::RmsProp(RmsPropConfig { alpha, epsilon, .. }) => {
                Rule::RmsProp { alpha: rate("alpha", alpha)?, epsilon: floor(epsilon)? }
            }
            Self::AdaGrad(AdaGradConfig { epsilon, .. }) => {
                Rule::Adagrad { epsilon: floor(epsilon)? }
            }
        })
    }
}
