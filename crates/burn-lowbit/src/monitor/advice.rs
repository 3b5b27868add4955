//! Which figures call for a warning, and which setting would remove each.

use lowbit_spec::{LossScalerConfig, MonitorConfig, StateFormat};
use serde::{Deserialize, Serialize};

use super::reading::FP16_SMALLEST;
use super::{Observed, Remedy, Symptom, TensorReading, Warning};

/// Where a new loss scale puts the largest gradient seen. If one that was not seen overflows, the
/// scale falls by itself.
const AIM: f64 = 32_768.0;
/// A scale that turns out too high costs a skipped step for each halving, so there is a limit.
const MOST_RAISE: f64 = (1 << 26) as f64;

/// A step's loss scale, with its settings.
#[derive(Clone, Copy)]
pub(crate) struct Scaling {
    pub config: LossScalerConfig,
    pub scale: f64,
}

impl Scaling {
    /// The power of two at or below `factor` times this scale.
    fn power(&self, factor: f64) -> u32 {
        ((self.scale * factor).log2() as u32).min(f32::MAX_EXP as u32 - 1)
    }

    /// For a scale that is too high, and does not fall by itself.
    fn lowered(&self) -> Remedy {
        let default = LossScalerConfig::new();
        if self.scale <= default.minimum {
            return Remedy::Bf16;
        }
        Remedy::DynamicLossScale(self.power((default.initial / self.scale).min(1.0 / 8.0)))
    }
}

/// All that monitoring remembers between steps. It is saved, so that a resumed run warns as the
/// whole one would have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MonitorState {
    warned: Vec<Symptom>,
    last_lr: f64,
    peak_lr: f64,
    skipped_since_reading: u64,
    /// A bit for each of the last 64 steps, set if the loss scale's settings made it skip.
    recent_skips: u64,
    has_overflowed: bool,
}

impl MonitorState {
    /// Lets each warning be given again.
    pub(crate) fn rearm(&mut self) {
        *self = Self { warned: Vec::new(), recent_skips: 0, has_overflowed: false, ..*self };
    }

    /// Takes note of an update, after any reading of it.
    pub(crate) fn note_update(&mut self, lr: f64) {
        (self.last_lr, self.peak_lr) = (lr, self.peak_lr.max(lr));
        self.recent_skips <<= 1;
    }

    pub(crate) fn take_skipped(&mut self) -> u64 {
        std::mem::take(&mut self.skipped_since_reading)
    }

    /// Whether this is the first time.
    fn announce(&mut self, symptom: Symptom) -> bool {
        let is_new = !self.warned.contains(&symptom);
        self.warned.extend(is_new.then_some(symptom));
        is_new
    }

    /// The warnings that a reading calls for, and that have not been given.
    pub(crate) fn review<'a>(
        &mut self,
        config: &MonitorConfig,
        (all, readings): (&'a [Observed], &[TensorReading]),
        scaling: Scaling,
        lr: f64,
    ) -> Vec<Warning> {
        // A dynamic scale is meant to stay near overflow.
        let can_fall = scaling.config.dynamic && scaling.scale > scaling.config.minimum;
        // A warm-up and the end of a decay are meant to have tiny updates.
        let at_full_rate = lr <= self.last_lr && lr >= self.peak_lr / 2.0;
        // FP32 too loses the updates of a few large gains, so that counts only of a model as a whole.
        let size = |one: &Observed| one.layout.len;
        let stuck: usize = all.iter().filter(|one| one.is_stuck_in_fp32(config)).map(size).sum();
        let is_stalled = 2 * stuck > all.iter().map(size).sum();
        let should_move = |one: &Observed| {
            at_full_rate && !cancels(one, all) && (is_stalled || !one.is_stuck_in_fp32(config))
        };
        let mut warnings = Vec::new();
        for symptom in [
            Symptom::Underflow,
            Symptom::NearOverflow,
            Symptom::UpdateError,
            Symptom::LostUpdates,
            Symptom::Int8Error,
            Symptom::WeightUnderflow,
        ] {
            let excessive = |(one, reading): (&'a Observed, &TensorReading)| {
                let (value, bound) = match symptom {
                    Symptom::Underflow => (reading.underflow, config.max_underflow),
                    Symptom::NearOverflow if !can_fall => {
                        (reading.near_overflow, config.max_near_overflow)
                    }
                    Symptom::WeightUnderflow => (reading.weight_underflow, config.max_underflow),
                    Symptom::UpdateError => (reading.update_error, config.max_update_error),
                    Symptom::LostUpdates if should_move(one) => {
                        (reading.lost_updates, config.max_lost_updates)
                    }
                    Symptom::Int8Error => (
                        one.int8_errors.into_iter().flatten().reduce(f64::max),
                        config.max_int8_error,
                    ),
                    _ => return None,
                };
                Some((one, value.filter(|&value| value > bound)?))
            };
            let over: Vec<_> = all.iter().zip(readings).filter_map(excessive).collect();
            // Reversed, so that the first of equals is named.
            let worst = over.iter().rev().max_by(|(_, a), (_, b)| a.total_cmp(b));
            let Some(&(worst, value)) = worst.filter(|_| self.announce(symptom)) else {
                continue;
            };
            let remedy = match symptom {
                Symptom::Underflow => self.for_underflow(all, &over, scaling),
                Symptom::UpdateError if worst.layout.state == StateFormat::LogSpan8 => {
                    Remedy::State(StateFormat::Float32)
                }
                Symptom::UpdateError => Remedy::State(StateFormat::LogSpan8),
                Symptom::LostUpdates if worst.is_stuck_in_fp32(config) => {
                    Remedy::HigherLearningRate
                }
                Symptom::LostUpdates => Remedy::MasterWeights,
                Symptom::Int8Error => Remedy::SkipInt8,
                Symptom::WeightUnderflow => Remedy::FloatWeights,
                Symptom::NearOverflow | Symptom::Skipped => scaling.lowered(),
            };
            let (parameter, others) = (worst.path.clone(), over.len() - 1);
            warnings.push(Warning { symptom, parameter, value, others, remedy });
        }
        warnings
    }

    /// A higher scale, if the largest gradient leaves room to lift the faintest clear of zero.
    fn for_underflow(
        &self,
        all: &[Observed],
        over: &[(&Observed, f64)],
        scaling: Scaling,
    ) -> Remedy {
        let in_fp16 = all.iter().filter(|one| one.is_fp16());
        let largest = in_fp16.map(|one| f64::from(one.range.largest));
        let room = AIM / largest.fold(AIM / MOST_RAISE, f64::max);
        // Nothing says how far below the range a gradient of zeros lies, so that is a guess.
        let faintest = over.iter().map(|(one, _)| one.rms).fold(f64::INFINITY, f64::min);
        let needed = (8.0 * FP16_SMALLEST / faintest.max(FP16_SMALLEST / 512.0)).max(16.0);
        // A scale that has overflowed has found its limit, which may be an activation's.
        if self.has_overflowed || room < needed {
            return Remedy::Bf16;
        }
        Remedy::DynamicLossScale(scaling.power(room))
    }

    /// Takes note of a step that `parameter` made skip. `scaling` is there if the loss scale may be
    /// the cause: the parameter is FP16, and the loss was not infinite or NaN.
    pub(crate) fn note_skip(
        &mut self,
        config: &MonitorConfig,
        parameter: &str,
        scaling: Option<Scaling>,
        updates: u64,
    ) -> Option<Warning> {
        // A dynamic scale rightly skips on its way down, unless it keeps climbing back.
        let climbs_back = |config: LossScalerConfig| config.window < u64::BITS && updates > 0;
        let blamed =
            scaling.filter(|Scaling { config, .. }| !config.dynamic || climbs_back(*config));
        self.has_overflowed |= scaling.is_some();
        self.skipped_since_reading = self.skipped_since_reading.saturating_add(1);
        self.recent_skips = self.recent_skips << 1 | u64::from(blamed.is_some());

        let value = f64::from(self.recent_skips.count_ones()) / f64::from(u64::BITS);
        let symptom = Symptom::Skipped;
        let scaling = blamed.filter(|_| value > config.max_skipped && self.announce(symptom))?;
        let remedy = match scaling.config.dynamic {
            true => Remedy::LossScaleWindow(LossScalerConfig::new().window),
            false => scaling.lowered(),
        };
        Some(Warning { symptom, parameter: parameter.to_owned(), value, others: 0, remedy })
    }
}

impl Observed {
    fn is_stuck_in_fp32(&self, config: &MonitorConfig) -> bool {
        self.rounding.lost_in_fp32 as f64 > config.max_lost_updates * self.rounding.updates as f64
    }
}

/// Whether it is a bias whose gradient is only the rounding error of terms that cancel.
fn cancels(one: &Observed, all: &[Observed]) -> bool {
    one.weight_beside(all).is_some_and(|weight| one.rms < weight.rms / 32.0)
}
