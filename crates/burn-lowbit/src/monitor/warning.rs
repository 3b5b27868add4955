//! What went wrong, where, and what to change.

use std::fmt;

use lowbit_spec::StateFormat;
use serde::{Deserialize, Serialize};

/// A figure has crossed its bound. Each [`Symptom`] is reported once in a run.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Warning {
    /// Which figure.
    pub symptom: Symptom,
    /// The path of the parameter where it is worst.
    pub parameter: String,
    /// Its value there.
    pub value: f64,
    /// How many more parameters are over the bound.
    pub others: usize,
    /// What to change.
    pub remedy: Remedy,
}

/// The figures that have a bound in [`MonitorConfig`](crate::MonitorConfig).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Symptom {
    /// Quantised state distorts the updates.
    UpdateError,
    /// FP16 gradients round to zero.
    Underflow,
    /// FP16 gradients are close to overflow, and the loss scale cannot fall.
    NearOverflow,
    /// Updates are too small to move their weights.
    LostUpdates,
    /// Many steps are skipped.
    Skipped,
    /// INT8 distorts one of a layer's products.
    Int8Error,
    /// Outliers leave much of an INT8 weight as zeros.
    WeightUnderflow,
}

/// A change of setting that removes a [`Symptom`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Remedy {
    /// A dynamic loss scale that starts at 2 to this power.
    DynamicLossScale(u32),
    /// This many clean steps before the loss scale doubles.
    LossScaleWindow(u32),
    /// BF16 in place of FP16, where no loss scale fits all gradients.
    Bf16,
    /// This format for the parameter's state.
    State(StateFormat),
    /// An FP32 master copy of its weight.
    MasterWeights,
    /// A higher learning rate, where even FP32 weights would not move.
    HigherLearningRate,
    /// Leaving the layer out of INT8.
    SkipInt8,
    /// Storing the weight in floats.
    FloatWeights,
}

impl Warning {
    /// The message without its remedy, for a program whose settings have other names.
    pub fn finding(&self) -> String {
        let Self { parameter, value, .. } = self;
        let percent = format!("{:.*}%", if *value < 0.095 { 2 } else { 0 }, value * 100.0);
        let finding = match self.symptom {
            Symptom::UpdateError => {
                format!("quantising the state of `{parameter}` changes its update by {percent}")
            }
            Symptom::Underflow => {
                format!("{percent} of the gradients of `{parameter}` underflow in FP16")
            }
            Symptom::NearOverflow => {
                format!("{percent} of the gradients of `{parameter}` are near overflow in FP16")
            }
            Symptom::LostUpdates => {
                format!("{percent} of the updates of `{parameter}` are lost to rounding")
            }
            Symptom::Int8Error => format!("INT8 changes a product of `{parameter}` by {percent}"),
            Symptom::WeightUnderflow => {
                format!("{percent} of the INT8 weight `{parameter}` is zeros")
            }
            Symptom::Skipped => {
                let skips = value * f64::from(u64::BITS);
                format!("{skips} recent steps were skipped, the last as `{parameter}` overflowed")
            }
        };
        match self.others {
            0 => finding,
            1 => format!("{finding} (1 more tensor is over the threshold)"),
            others => format!("{finding} ({others} more tensors are over the threshold)"),
        }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.finding(), self.remedy)
    }
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DynamicLossScale(power) => {
                write!(f, "set `loss_scale` to a dynamic one, with `initial` at 2^{power}")
            }
            Self::LossScaleWindow(steps) => write!(f, "set the loss scale's `window` to {steps}"),
            Self::Bf16 => f.write_str("set `precision` to `Bf16`"),
            Self::State(format) => write!(f, "set its `state` to `{format:?}`"),
            Self::MasterWeights => f.write_str("set its `weights` to `Master`"),
            Self::FloatWeights => f.write_str("set its `weights` to `Corrected`"),
            Self::HigherLearningRate => f.write_str("raise the learning rate"),
            Self::SkipInt8 => f.write_str("add it to the `skip` of its `Int8Config`"),
        }
    }
}
