//! The figures of one monitored step, from samples of its tensors.

use std::time::Duration;

use burn::tensor::DType;
use lowbit_kernels::{Fp16Range, Layout, Rounding};
use serde::Serialize;

/// FP16's smallest positive number.
pub(super) const FP16_SMALLEST: f64 = 1.0 / (1 << 24) as f64;

/// What low precision cost in one step.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Reading {
    /// Which update it was, counted from 1.
    pub update: u64,
    /// Steps skipped since the reading before.
    pub skipped: u64,
    /// Each parameter that had state and a gradient, in the module's order.
    pub tensors: Vec<TensorReading>,
    /// How long taking it added to the step.
    pub elapsed: Duration,
}

/// One parameter's figures, from a sample of its blocks. Errors are relative, in the L2 norm, and
/// shares run from 0 to 1. `None` does not apply, or had only zeros to go by.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TensorReading {
    /// The parameter's path.
    pub name: String,
    /// What quantising added to the first moment in this step; or to AdEMAMix's slow one, if more.
    pub first_moment_error: Option<f64>,
    /// The same for the second moment.
    pub second_moment_error: Option<f64>,
    /// What those errors do to the next update, if the gradient stays the same.
    pub update_error: Option<f64>,
    /// The share of FP16 gradients that were rounded to zero. It is an estimate, which leaves out
    /// those that are zero by the model's structure.
    pub underflow: Option<f64>,
    /// The share that are below 2⁻¹⁴ but not zero, and so have fewer digits.
    pub subnormal: Option<f64>,
    /// The share that two more doublings of the loss scale would overflow.
    pub near_overflow: Option<f64>,
    /// Of the weights that had a gradient, the share whose update changed nothing. One that
    /// stochastic rounding keeps on average is not lost.
    pub lost_updates: Option<f64>,
    /// For the weight of an INT8 layer, what quantising added to its forward product, less the bias.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub int8_output_error: Option<f64>,
    /// The same for its input's gradient.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub int8_input_gradient_error: Option<f64>,
    /// The same for its own gradient.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub int8_weight_gradient_error: Option<f64>,
    /// For a weight that is stored in INT8, the share of its codes that are zero. Outliers raise it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight_underflow: Option<f64>,
    /// The noise that rounding its carry adds to this update. It has no bias.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub carry_error: Option<f64>,
}

impl TensorReading {
    /// The figures that apply, with the names of their fields.
    pub fn figures(&self) -> impl Iterator<Item = (&'static str, f64)> + use<> {
        let figures = [
            ("first_moment_error", self.first_moment_error),
            ("second_moment_error", self.second_moment_error),
            ("update_error", self.update_error),
            ("underflow", self.underflow),
            ("subnormal", self.subnormal),
            ("near_overflow", self.near_overflow),
            ("lost_updates", self.lost_updates),
            ("int8_output_error", self.int8_output_error),
            ("int8_input_gradient_error", self.int8_input_gradient_error),
            ("int8_weight_gradient_error", self.int8_weight_gradient_error),
            ("weight_underflow", self.weight_underflow),
            ("carry_error", self.carry_error),
        ];
        figures.into_iter().filter_map(|(name, value)| Some((name, value?)))
    }
}

/// What a step saw of one parameter.
pub(crate) struct Observed {
    pub path: String,
    pub layout: Layout,
    pub is_table: bool,
    /// The root mean square of the whole gradient, with the loss scale.
    pub rms: f64,
    pub range: Fp16Range,
    pub rounding: Rounding,
    /// Those of the output, the input's gradient and the weight's.
    pub int8_errors: [Option<f64>; 3],
}

fn share(part: usize, whole: usize) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

impl Observed {
    pub(super) fn is_fp16(&self) -> bool {
        self.layout.dtype == DType::F16
    }

    /// For a bias, the weight of its layer, by Burn's names.
    pub(super) fn weight_beside<'a>(&self, all: &'a [Self]) -> Option<&'a Self> {
        let (layer, name) = self.path.split_at(self.path.rfind('.').map_or(0, |dot| dot + 1));
        let weight = match name {
            "bias" => "weight",
            "beta" => "gamma",
            _ => return None,
        };
        all.iter().find(|other| other.path.strip_prefix(layer) == Some(weight))
    }

    /// Whether it has a gradient, most of which is at the bottom of FP16's range.
    fn is_faint(&self) -> bool {
        let faint = match share(self.range.subnormal, self.range.nonzero) {
            Some(subnormal) => subnormal > 0.5,
            // The sample missed the few values that there are.
            None => self.rms > 0.0 && self.rms < FP16_SMALLEST / 16.0,
        };
        faint && self.is_fp16()
    }

    /// How many of the sample's zeros were rounded from something else.
    ///
    /// Rows of zeros look the same whatever their cause. They count if the rest of the tensor is
    /// faint, unless it is a table, which has unused rows at any scale. A tensor of zeros counts if
    /// the model is `fading`.
    fn flushed(&self, fading: bool) -> usize {
        let Fp16Range { nonzero, flushed, blank, .. } = self.range;
        let blanks_count = match self.rms == 0.0 {
            true => fading,
            false => self.is_faint() && (nonzero == 0 || !self.is_table),
        };
        flushed + if blanks_count { blank } else { 0 }
    }

    /// `count` as a share of the FP16 gradients that are not zero by the model's structure.
    fn share_of(&self, count: usize, fading: bool) -> Option<f64> {
        share(count, self.range.nonzero + self.flushed(fading)).filter(|_| self.is_fp16())
    }

    fn underflow(&self, fading: bool) -> Option<f64> {
        self.share_of(self.flushed(fading), fading)
    }

    /// The figures of each. With a `loss` of exactly zero, gradients may rightly be zero too.
    pub fn readings(all: &[Self], loss: f64) -> Vec<TensorReading> {
        let fading = match all.iter().all(|one| one.rms == 0.0) {
            true => loss != 0.0,
            false => all.iter().any(|one| one.is_faint() && one.weight_beside(all).is_none()),
        };
        let reading = |one: &Self| {
            let Self { range, rounding, int8_errors, .. } = one;
            // A bias sums what its layer's weight does. If it alone is faint, its terms cancel, as
            // those of attention's key bias do.
            let weight = one.weight_beside(all);
            let most = weight.and_then(|weight| weight.underflow(fading)).unwrap_or(1.0);
            TensorReading {
                name: one.path.clone(),
                first_moment_error: rounding.first_moment_error,
                second_moment_error: rounding.second_moment_error,
                update_error: rounding.update_error,
                underflow: one.underflow(fading).map(|share| share.min(most)),
                subnormal: one.share_of(range.subnormal, fading),
                near_overflow: one.share_of(range.near_overflow, fading),
                lost_updates: share(rounding.lost, rounding.updates),
                int8_output_error: int8_errors[0],
                int8_input_gradient_error: int8_errors[1],
                int8_weight_gradient_error: int8_errors[2],
                weight_underflow: rounding.weight_underflow,
                carry_error: rounding.carry_error,
            }
        };
        all.iter().map(reading).collect()
    }
}
