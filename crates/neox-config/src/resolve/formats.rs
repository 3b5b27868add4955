//! Which weight formats suit which precision.

use serde_json::Value;

use crate::reader::choose;
use crate::{Precision, WeightFormat};

pub(super) fn default_weights(precision: Precision) -> WeightFormat {
    match precision {
        Precision::Fp32 => WeightFormat::Master,
        Precision::Fp16(_) => WeightFormat::Corrected,
        Precision::Bf16 => WeightFormat::Stochastic,
    }
}

/// The format that `name` gives at this precision. FP32 weights are their own master.
pub(super) fn weights(name: &Value, precision: Precision) -> Result<WeightFormat, String> {
    match (choose(name, WeightFormat::ALL)?, precision) {
        (_, Precision::Fp32) => Ok(WeightFormat::Master),
        (WeightFormat::Stochastic, Precision::Fp16(_)) => {
            Err("stochastic needs BF16; in FP16 neox8 takes master or corrected".to_owned())
        }
        (format, _) => Ok(format),
    }
}
