//! The update rules. Their defaults are PyTorch's and bitsandbytes', which are not always Burn's.
//!
//! A rule's file has its settings, and one FP32 function, `apply`, that every format and backend
//! shares. That takes a gradient and up to three moments, and returns a numerator and the new
//! moments. The weight then moves by `-step_size * numerator`, over `sqrt(second) + epsilon` if the
//! rule has a second moment.

mod adam;
mod ademamix;
mod lion;
mod mean_square;
mod rule;
mod sgd;

use serde::{Deserialize, Serialize};

use crate::settings::check_all;
use crate::{InvalidSetting, Setting};
#[cfg(feature = "cubecl")]
pub use rule::FactorsLaunch;
use rule::Rule;
pub use rule::{Factors, Facts, Moments, Outcome, descend};

macro_rules! rules {
    ($($file:ident: $($variant:ident($config:ident)),+;)+) => { pastey::paste! {
        /// Each rule's settings.
        pub mod configs {
            $(pub use super::$file::{$($config),+};)+
        }
        pub use configs::*;

        /// Any of the update rules. Each of their configs converts into it.
        #[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum RuleConfig {
            $($(#[doc = concat!("See [`", stringify!($config), "`].")] $variant($config),)+)+
        }

        $($(impl From<$config> for RuleConfig {
            fn from(config: $config) -> Self {
                Self::$variant(config)
            }
        })+)+

        impl RuleConfig {
            /// Every rule, at its defaults.
            pub fn all() -> Vec<Self> {
                vec![$($($config::new().into()),+),+]
            }

            /// Its fields.
            pub fn settings(&self) -> Vec<Setting> {
                match self { $($(Self::$variant(config) => config.settings()),+),+ }
            }

            /// Sets the field `name`, if it has one.
            pub fn set(&mut self, name: &str, value: f64) {
                match self { $($(Self::$variant(config) => config.set(name, value)),+),+ }
            }

            /// The function that it applies to each element.
            pub fn formula(&self) -> Formula {
                match self { $($(Self::$variant(_))|+ => Formula::[<$file:camel>]),+ }
            }

            fn parts(&self) -> (&dyn Rule, f64) {
                match self { $($(Self::$variant(config) => (config, config.weight_decay)),+),+ }
            }
        }

        /// Which file's `apply` a rule has. Kernels are specialised on it.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(missing_docs)]
        pub enum Formula {
            $([<$file:camel>]),+
        }

        impl Formula {
            /// The moments that it reads and writes.
            pub const fn moments(self) -> Moments {
                match self { $(Self::[<$file:camel>] => $file::MOMENTS),+ }
            }

            /// One element's update, on the host.
            #[inline(always)]
            pub fn apply(self, k: &Factors, grad: f32, [first, slow, second]: [f32; 3]) -> Outcome {
                match self { $(Self::[<$file:camel>] => $file::apply(k, grad, first, slow, second)),+ }
            }

            /// Runs `job` with this formula as a constant.
            pub fn specialize(self, job: impl Specialized) {
                match self { $(Self::[<$file:camel>] => {
                    struct This;
                    impl ConstFormula for This {
                        const FORMULA: Formula = Formula::[<$file:camel>];
                    }
                    job.run::<This>();
                })+ }
            }
        }

        #[cfg(feature = "cubecl")]
        #[doc(hidden)]
        pub mod cube {
            use super::*;
            use crate::portable::*;

            #[cube]
            pub fn apply(k: &Factors, grad: f32, old: (f32, f32, f32), #[comptime] formula: Formula) -> Outcome {
                match formula { $(Formula::[<$file:camel>] => [<$file>]::apply(k, grad, old.0, old.1, old.2)),+ }
            }
        }
    }};
}

// A new rule is a file, and a line here.
rules! {
    adam: AdamW(AdamWConfig), Adam(AdamConfig);
    lion: Lion(LionConfig);
    sgd: Sgd(SgdConfig), Muon(MuonConfig);
    mean_square: RmsProp(RmsPropConfig), AdaGrad(AdaGradConfig);
    ademamix: AdEMAMix(AdEMAMixConfig);
}

#[cfg(feature = "burn")]
impl burn::config::Config for RuleConfig {}

impl RuleConfig {
    /// What holds for it whatever its settings.
    pub fn facts(&self) -> Facts {
        self.parts().0.facts()
    }

    /// The name under which its state is saved.
    pub fn name(&self) -> &'static str {
        self.facts().name
    }

    /// The moments that it keeps.
    pub fn moments(&self) -> Moments {
        if self.parts().0.has_state() { self.formula().moments() } else { Moments::NONE }
    }

    /// Whether an element's update depends on all the others of its matrix.
    pub fn needs_whole_matrix(&self) -> bool {
        matches!(self, Self::Muon(_))
    }

    /// The rule for vectors, tables and output layers. Only Muon leaves those to another.
    pub fn for_non_matrices(self) -> Self {
        if let Self::Muon(muon) = self { muon.adam_w().into() } else { self }
    }

    /// Its weight decay.
    pub fn weight_decay(&self) -> f64 {
        self.parts().1
    }

    /// Refuses a setting that is out of range.
    pub fn check(&self) -> Result<(), InvalidSetting> {
        check_all(self.settings()).and_then(|()| self.parts().0.check_together())
    }

    /// The factors of a parameter's update number `count`, which is counted from 1.
    pub fn factors(&self, lr: f64, gradient_factor: f64, count: u64) -> Factors {
        let (rule, decay) = self.parts();
        let (decay, l2) = if rule.facts().decouples_decay { (decay, 0.0) } else { (0.0, decay) };
        let mut k = Factors {
            gradient: gradient_factor as f32,
            l2: l2 as f32,
            step_size: lr as f32,
            weight_keep: (1.0 - lr * decay) as f32,
            ..Factors::default()
        };
        rule.fold(&mut k, lr, count as f64);
        k
    }
}

/// A [`Formula`] as a type, so that the moments that it lacks fold away in the host's loops.
pub trait ConstFormula {
    /// The formula.
    const FORMULA: Formula;
    /// How many signed moments come before the second one.
    const SIGNED: usize = Self::FORMULA.moments().signed();
    /// Whether it has a second moment.
    const HAS_SECOND: bool = Self::FORMULA.moments().second;
    /// Whether the numerator is the first moment, so that one division does for both.
    const FOLLOWS_FIRST: bool = matches!(Self::FORMULA, Formula::Adam);
}

/// Work that is compiled once for each formula.
pub trait Specialized {
    /// Does it.
    fn run<F: ConstFormula>(self);
}
