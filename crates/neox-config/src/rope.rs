//! Rotary positions: how fast each pair of a head's dimensions turns.

use std::f64::consts::TAU;

use serde::{Deserialize, Serialize};

/// The frequencies of rotary positions.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rope {
    /// Before scaling, the longest wavelength is about 2π times this.
    pub base: f64,
    /// How they are stretched for texts longer than the model first learnt.
    pub scaling: Option<RopeScaling>,
}

/// Ways to slow rotary positions down by a `factor`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RopeScaling {
    /// All pairs (Chen et al., 2023).
    Linear {
        /// Divides the frequencies.
        factor: f64,
    },
    /// The slow pairs, blending by how often a pair turns within the original length.
    Llama3 {
        /// Divides the frequencies.
        factor: f64,
        /// The length that the model first learnt.
        original_positions: usize,
        /// A pair with fewer turns than the first is slowed, and one with more than the second is not.
        turns: [f64; 2],
    },
    /// The same, blending by the pair's number (Peng et al., 2023).
    Yarn {
        /// Divides the frequencies.
        factor: f64,
        /// The length that the model first learnt.
        original_positions: usize,
        /// As for [`Llama3`](Self::Llama3).
        turns: [f64; 2],
        /// Whether the blend is widened to whole pairs.
        truncate: bool,
        /// Multiplies queries and keys where they are turned.
        magnitude: f64,
    },
}

impl Rope {
    /// The radians a position of each pair of `dims` dimensions.
    pub fn frequencies(&self, dims: usize) -> impl Iterator<Item = f64> {
        (0..dims / 2).map(move |pair| self.unscaled(pair, dims) / self.slowing(pair, dims))
    }

    /// What a turned vector's length is multiplied by.
    pub fn magnitude(&self) -> f64 {
        match self.scaling {
            Some(RopeScaling::Yarn { magnitude, .. }) => magnitude,
            _ => 1.0,
        }
    }

    /// What scaling divides the frequency of `pair` by.
    pub fn slowing(&self, pair: usize, dims: usize) -> f64 {
        let (factor, slowed_share) = match self.scaling {
            None => return 1.0,
            Some(RopeScaling::Linear { factor }) => return factor,
            Some(RopeScaling::Llama3 { factor, original_positions, turns: [few, many] }) => {
                let turns = original_positions as f64 * self.unscaled(pair, dims) / TAU;
                (factor, (many - turns) / (many - few))
            }
            Some(RopeScaling::Yarn { factor, original_positions, turns, truncate, .. }) => {
                let pair_with = |turns: f64| {
                    (original_positions as f64 / turns / TAU).log(self.base) * dims as f64 / 2.0
                };
                let [mut last, mut first] = turns.map(pair_with);
                if truncate {
                    (first, last) = (first.floor(), last.ceil());
                }
                // The bound is that of the published code, which counts dimensions and not pairs.
                let (first, last) = (first.max(0.0), last.min(dims as f64 - 1.0));
                (factor, (pair as f64 - first) / if first == last { 1e-3 } else { last - first })
            }
        };
        let share = slowed_share.clamp(0.0, 1.0);
        (share / factor + 1.0 - share).recip()
    }

    /// Whether its frequencies are finite numbers.
    pub(crate) fn is_sound(&self) -> bool {
        let is_positive = |number: f64| number > 0.0 && (number as f32).is_normal();
        let is_scaling_sound = |scaling| match scaling {
            RopeScaling::Linear { factor } => is_positive(factor),
            RopeScaling::Llama3 { factor, turns: [few, many], .. } => {
                [factor, few, many - few].into_iter().all(is_positive)
            }
            RopeScaling::Yarn { factor, turns: [few, many], magnitude, .. } => {
                [factor, few, many, magnitude, self.base - 1.0].into_iter().all(is_positive)
            }
        };
        is_positive(self.base) && self.scaling.is_none_or(is_scaling_sound)
    }

    fn unscaled(&self, pair: usize, dims: usize) -> f64 {
        self.base.powf(-2.0 * pair as f64 / dims as f64)
    }
}
