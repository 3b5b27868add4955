//! The names of state and weight formats, and which weights suit which precision.

use serde_json::Value;

use crate::reader::choose;
use crate::{OptimizerState, Precision, WeightFormat};

pub(super) const STATES: &[(&str, OptimizerState)] = &[
    ("32bit", OptimizerState::Bits32),
    ("8bit", OptimizerState::Bits8),
    ("8bit-bnb", OptimizerState::Bits8Bnb),
    ("4bit", OptimizerState::Bits4),
];

const WEIGHTS: &[(&str, WeightFormat)] = &[
    ("master", WeightFormat::Master),
    ("corrected", WeightFormat::Corrected),
    ("stochastic", WeightFormat::Stochastic),
];

pub(super) fn default_weights(precision: Precision) -> WeightFormat {
    match precision {
        Precision::Fp32 => WeightFormat::Master,
        Precision::Fp16(_) => WeightFormat::Corrected,
        Precision::Bf16 => WeightFormat::Stochastic,
    }
}

/// The format that `name` gives at this precision. FP32 weights are their own master.
pub(super) fn weights(name: &Value, precision: Precision) -> Result<WeightFormat, String> {
    match (choose(name, WEIGHTS)?, precision) {
        (_, Precision::Fp32) => Ok(WeightFormat::Master),
        (WeightFormat::Stochastic, Precision::Fp16(_)) => {
            Err("stochastic needs BF16; in FP16 neox8 takes master or corrected".to_owned())
        }
        (format, _) => Ok(format),
    }
}
