//! How moments and weights are stored. docs/formats.md gives the layouts.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::rules::{Moments, RuleConfig};

/// A block size is a power of two in this range. A GPU holds a block's moments in the registers of
/// one warp, and more would not fit.
pub const BLOCK_SIZES: RangeInclusive<usize> = 32..=1024;

macro_rules! state_formats {
    ($($(#[$doc:meta])* $name:ident = $key:literal, $bits:literal bits;)+) => {
        /// How an optimizer's moments are stored. The sizes are Adam's, in blocks of 256.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[non_exhaustive]
        pub enum StateFormat {
            $($(#[$doc])* $name),+
        }

        impl StateFormat {
            /// Every format, under its name in a config file.
            pub const ALL: &[(&str, Self)] = &[$(($key, Self::$name)),+];

            /// Its name in a config file.
            pub const fn key(self) -> &'static str {
                match self { $(Self::$name => $key),+ }
            }

            /// Bits per moment and element.
            pub const fn bits(self) -> u32 {
                match self { $(Self::$name => $bits),+ }
            }
        }
    };
}

// A new format is a line here, and its codec in lowbit-kernels' optimizer/formats.
state_formats! {
    /// FP32: 8 bytes a parameter.
    Float32 = "32bit", 32 bits;
    /// The second moment on a logarithmic scale between its block's extremes, and the first as a
    /// ratio to it, both rounded stochastically: 2.05 bytes a parameter.
    #[default]
    LogSpan8 = "8bit", 8 bits;
    /// bitsandbytes' dynamic maps, rounded to the nearest: 2.03 bytes a parameter.
    Dynamic8 = "8bit-bnb", 8 bits;
    /// The log span in four bits: 1.05 bytes a parameter. That is too coarse for AdEMAMix.
    LogSpan4 = "4bit", 4 bits;
}

impl StateFormat {
    /// Whether it is fine enough for these moments. In 4 bits, rounding drowns a slow mean.
    pub fn suits(self, moments: Moments) -> bool {
        !moments.slow || self.bits() >= 8
    }
}

/// How AdamW keeps the second moment of a matrix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum SecondMoment {
    /// A value for each element.
    #[default]
    Full,
    /// One for each row and each column, as in Shazeer and Stern's Adafactor. The first moment is then
    /// a mean of gradients that have been divided already.
    Factored,
}

impl SecondMoment {
    /// Whether any parameter that is trained under `rule` can have it.
    pub fn suits(self, rule: RuleConfig) -> bool {
        self == Self::Full || matches!(rule.for_non_matrices(), RuleConfig::AdamW(_))
    }

    /// Both forms, under their names in a config file.
    pub const ALL: &[(&str, Self)] = &[("full", Self::Full), ("factored", Self::Factored)];
}

/// How a weight takes updates that are smaller than its last place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WeightFormat {
    /// An FP32 copy takes them: 4 more bytes. An FP32 weight is its own master.
    Master,
    /// One more byte extends the mantissa by eight bits, and is rounded stochastically.
    Corrected,
    /// The weight itself is rounded stochastically: no more bytes. For BF16 only.
    Stochastic,
    /// A matrix is INT8 codes with a scale for each row, and has no floats. One more byte, the carry,
    /// holds what it has yet to move. With a factored second moment, that byte is the momentum too.
    Int8,
}

impl WeightFormat {
    /// Every format, under its name in a config file.
    pub const ALL: &[(&str, Self)] = &[
        ("master", Self::Master),
        ("corrected", Self::Corrected),
        ("stochastic", Self::Stochastic),
        ("int8", Self::Int8),
    ];

    /// Whether weights of `dtype` can be stored so.
    #[cfg(feature = "burn")]
    pub fn suits(self, dtype: burn::tensor::DType) -> bool {
        use burn::tensor::DType::{BF16, F16, F32};
        match self {
            Self::Master | Self::Int8 => matches!(dtype, F32 | F16 | BF16),
            Self::Corrected => matches!(dtype, F16 | BF16),
            Self::Stochastic => dtype == BF16,
        }
    }
}

impl fmt::Display for StateFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for SecondMoment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
