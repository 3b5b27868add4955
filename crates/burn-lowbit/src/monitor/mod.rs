//! Precision monitoring: readings at an interval, and one warning for each thing that goes wrong.

mod advice;
mod reading;
mod warning;

use burn::config::Config;
use serde::{Deserialize, Serialize};

use crate::error::{Error, require};
pub(crate) use advice::Scaling;
pub(crate) use reading::Observed;
pub use reading::{Reading, TensorReading};
pub use warning::{Remedy, Symptom, Warning};

/// When to measure what low precision costs, and when to warn; see
/// [`LowbitConfig::monitor`](crate::LowbitConfig::monitor). It changes no bit of training.
///
/// ```
/// use burn::nn::LinearConfig;
/// use burn::tensor::{DType, Device, Tensor};
/// use burn_lowbit::*;
///
/// let device = Device::flex().autodiff();
/// let (model, mut optimizer) = LowbitConfig::new(AdamWConfig::new())
///     .with_precision(Precision::Fp16)
///     .with_loss_scale(Some(LossScalerConfig::fixed(1.0)))
///     .with_monitor(Some(MonitorConfig::new()))
///     .init(LinearConfig::new(64, 64).init(&device))?;
///
/// let output = model.forward(Tensor::<2>::ones([8, 64], (&device, DType::F16)));
/// let mut gradients = optimizer.begin_step(1);
/// gradients.backward(&model, output.cast(DType::F32).mean() * 1e-6);
/// let (_, report) = optimizer.step(1e-3, model, gradients)?;
///
/// assert_eq!(report.reading.unwrap().tensors[0].underflow, Some(1.0));
/// assert_eq!(report.warnings[0].symptom, Symptom::Underflow);
/// println!("{}", report.warnings[0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Config, Debug, Copy, PartialEq)]
#[non_exhaustive]
pub struct MonitorConfig {
    /// Updates between readings. Updates 1, 10, 100 and so on below it are read too.
    #[config(default = 200)]
    pub interval: u64,
    /// Elements read of each parameter, or all of a smaller one. A parameter over 1024 times as
    /// large gives a 1024th of itself, up to 16 times this.
    #[config(default = 4096)]
    pub sample_len: usize,
    /// The bound on [`TensorReading::update_error`].
    #[config(default = 0.5)]
    pub max_update_error: f64,
    /// The bound on [`TensorReading::underflow`].
    #[config(default = 0.25)]
    pub max_underflow: f64,
    /// The bound on [`TensorReading::near_overflow`], where the loss scale cannot fall.
    #[config(default = 0.001)]
    pub max_near_overflow: f64,
    /// The bound on [`TensorReading::lost_updates`], while the learning rate is not rising and is at
    /// least half of its peak.
    #[config(default = 0.5)]
    pub max_lost_updates: f64,
    /// The bound on the share of the last 64 steps that the loss scale's settings made skip.
    #[config(default = 0.1)]
    pub max_skipped: f64,
    /// The bound on [`TensorReading::int8_output_error`], and on those of the two gradients.
    #[config(default = 0.2)]
    pub max_int8_error: f64,
}

impl MonitorConfig {
    pub(crate) fn validate(&self) -> Result<(), Error> {
        require("interval", self.interval as f64, self.interval > 0, "at least 1")?;
        require("sample_len", self.sample_len as f64, self.sample_len > 0, "at least 1")?;
        for (name, error) in
            [("max_update_error", self.max_update_error), ("max_int8_error", self.max_int8_error)]
        {
            require(name, error, error >= 0.0, "at least 0")?;
        }
        for (name, share) in [
            ("max_underflow", self.max_underflow),
            ("max_near_overflow", self.max_near_overflow),
            ("max_lost_updates", self.max_lost_updates),
            ("max_skipped", self.max_skipped),
        ] {
            require(name, share, (0.0..=1.0).contains(&share), "from 0 to 1")?;
        }
        Ok(())
    }

    /// Whether this update, counted from 1, is read.
    pub fn is_due(&self, update: u64) -> bool {
        let is_early = update < self.interval && 10u64.pow(update.max(1).ilog10()) == update;
        is_early || update.is_multiple_of(self.interval)
    }

    /// The rows of a large table differ most, so it takes more of them to speak for it.
    pub(crate) fn sample_len_of(&self, len: usize) -> usize {
        (len / 1024).clamp(self.sample_len, self.sample_len.saturating_mul(16))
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
}
