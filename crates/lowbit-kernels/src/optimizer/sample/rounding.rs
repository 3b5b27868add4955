//! What one update of a sample loses to the formats of its state and weight.

use burn::tensor::DType;
use lowbit_spec::rules::{Factors, RuleConfig, descend};
use lowbit_spec::{StateFormat, WeightFormat};
use serde::{Deserialize, Serialize};

use super::Sample;
use crate::host::vectorized;
use crate::optimizer::Step;
use crate::optimizer::codec::weight::{Resolution, current, join, noise, split};
use crate::optimizer::decoded::Decoded;
use crate::optimizer::layout::Part;

/// A norm below which updates have died away, and the codecs may drop them.
const NEGLIGIBLE: f64 = 1e-20;

/// The cost of one update's rounding. The errors are relative, in the L2 norm, and `None` for state
/// that is 32-bit, absent or all zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Rounding {
    /// Of the stored first moment, against the one before rounding; or of the slow one, if worse.
    pub first_moment_error: Option<f64>,
    /// The same for the second moment.
    pub second_moment_error: Option<f64>,
    /// What those do to the next update, if the gradient stays the same.
    pub update_error: Option<f64>,
    /// Elements that have a gradient, and that the rule means to move.
    pub updates: usize,
    /// Those that end where they would have without it, however stochastic rounding falls.
    pub lost: usize,
    /// Those of them that an FP32 weight would lose too.
    pub lost_in_fp32: usize,
    /// The noise that rounding the carry of an INT8 weight adds to this update, on average.
    pub carry_error: Option<f64>,
    /// The share of an INT8 weight's codes that are zero, in rows that have others.
    pub weight_underflow: Option<f64>,
}

impl Sample {
    /// Tries `step`, which is the parameter's next, and changes nothing.
    pub fn rounding(&self, step: &Step) -> Rounding {
        match &self.by_rows {
            Some(by_rows) => by_rows.rounding(self, step),
            None => self.by_elements(step, &[]),
        }
    }

    pub(super) fn by_elements(&self, step: &Step, carry_steps: &[f32]) -> Rounding {
        // Without this, each fused multiply-add is a call.
        vectorized(
            #[inline(always)]
            || {
                let (k, weights) = (step.factors(), self.precise_weights());
                let mut grads = self.grad.clone();
                for (grad, &weight) in grads.iter_mut().zip(&weights) {
                    *grad = k.l2.mul_add(weight, *grad * k.gradient);
                }
                let mut exact = self.moments(k.last_epsilon);
                let mut directions = advance(step, &grads, &mut exact);
                if let RuleConfig::Muon(muon) = step.rule {
                    // A sample cannot be orthogonalised, but its size afterwards is known.
                    resize(&mut directions, muon.update_rms(self.columns));
                }
                let carry_error = carry_error(&directions, k.step_size, carry_steps);
                let losses = Rounding { carry_error, ..self.losses(&k, &weights, &directions) };
                if self.layout.state == StateFormat::Float32 {
                    return losses;
                }
                let mut stored = self.stored_after(step, &grads, k.epsilon);
                let [first, slow, second] = [0, 1, 2].map(|i| error(&stored[i], &exact[i], 0.0));
                let next = Step { count: step.count + 1, ..*step };
                let from_stored = advance(&next, &grads, &mut stored);
                let from_exact = advance(&next, &grads, &mut exact);
                Rounding {
                    first_moment_error: first.into_iter().chain(slow).max_by(f64::total_cmp),
                    second_moment_error: second,
                    update_error: error(&from_stored, &from_exact, NEGLIGIBLE),
                    ..losses
                }
            },
        )
    }

    /// Each weight, as precisely as its format holds it.
    fn precise_weights(&self) -> Vec<f32> {
        let Resolution { dropped, smallest_normal } = Resolution::of(self.layout.dtype);
        let mut weights = self.weight.clone();
        for (weight, &master) in weights.iter_mut().zip(&self.parts[Part::Master as usize]) {
            *weight = current(*weight, master, dropped, smallest_normal);
        }
        for (weight, &byte) in weights.iter_mut().zip(&self.parts[Part::Corrections as usize]) {
            *weight = join(*weight, (byte as u8 as i8).into(), dropped);
        }
        weights
    }

    #[inline(always)]
    fn losses(&self, k: &Factors, weights: &[f32], directions: &[f32]) -> Rounding {
        let Resolution { dropped, smallest_normal } = Resolution::of(self.layout.dtype);
        // Stochastic rounding keeps on average all that FP32 holds. But a corrected weight that is
        // subnormal in FP16 is rounded to the nearest before that.
        let rounds_early =
            (self.layout.dtype, self.layout.weights) == (DType::F16, WeightFormat::Corrected);
        let same_at = |threshold: u32, a: f32, b: f32| {
            let noise = noise(threshold, dropped - 8);
            split(a, noise, dropped, smallest_normal) == split(b, noise, dropped, smallest_normal)
        };
        let mut rounding = Rounding::default();
        for ((&weight, &direction), &grad) in weights.iter().zip(directions).zip(&self.grad) {
            if grad == 0.0 || direction == 0.0 || k.step_size == 0.0 {
                continue;
            }
            let (moved, unmoved) = (descend(k, weight, direction), descend(k, weight, 0.0));
            // Of the 32 thresholds, the two ends tell most apart, and are tried first.
            let mut thresholds = [0, 31].into_iter().chain(1..31).map(|step: u32| step << 27);
            let lost_early = rounds_early
                && weight.abs() < smallest_normal
                && thresholds.all(|threshold| same_at(threshold, moved, unmoved));
            rounding.updates += 1;
            rounding.lost_in_fp32 += usize::from(moved == unmoved);
            rounding.lost += usize::from(moved == unmoved || lost_early);
        }
        rounding
    }
}

/// Applies the rule to unrounded moments, and returns the direction of each update.
#[inline(always)]
fn advance(step: &Step, grads: &[f32], [firsts, slows, seconds]: &mut Decoded) -> Vec<f32> {
    let (k, formula, divides) = (step.factors(), step.rule.formula(), step.rule.moments().second);
    let mut directions = grads.to_vec();
    for (((x, first), slow), second) in directions.iter_mut().zip(firsts).zip(slows).zip(seconds) {
        (*x, *first, *slow, *second) = formula.apply(&k, *x, [*first, *slow, *second]);
        if divides {
            *x /= second.sqrt() + k.epsilon;
        }
    }
    directions
}

/// Gives `values` this root mean square, unless all are zero.
fn resize(values: &mut [f32], rms: f64) {
    let squares: f64 = values.iter().map(|&x| f64::from(x).powi(2)).sum();
    let factor = if squares > 0.0 { rms * (values.len() as f64 / squares).sqrt() } else { 0.0 };
    values.iter_mut().for_each(|x| *x = (f64::from(*x) * factor) as f32);
}

/// Rounding a fraction p of a step stochastically has a variance of p (1 − p) steps squared.
fn carry_error(directions: &[f32], step_size: f32, carry_steps: &[f32]) -> Option<f64> {
    let (mut variance, mut size) = (0.0, 0.0);
    for (&direction, &step) in directions.iter().zip(carry_steps).filter(|(_, step)| **step > 0.0) {
        let (update, step) = (f64::from(direction * step_size).abs(), f64::from(step));
        variance += update % step * (step - update % step);
        size += update * update;
    }
    (size.sqrt() > NEGLIGIBLE).then(|| (variance / size).sqrt())
}

/// `None` unless the norm of `exact` is above `least`.
fn error(rounded: &[f32], exact: &[f32], least: f64) -> Option<f64> {
    let (mut difference, mut size) = (0.0, 0.0);
    for (&rounded, &exact) in rounded.iter().zip(exact) {
        difference += f64::from(rounded - exact).powi(2);
        size += f64::from(exact).powi(2);
    }
    (size.sqrt() > least).then(|| (difference / size).sqrt())
}
