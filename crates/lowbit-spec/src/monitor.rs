use crate::InvalidSetting;
use crate::settings::{check_all, settings};

settings! {
    /// When to measure what low precision costs, and when to warn. It changes no bit of training.
    MonitorConfig {
        /// Updates between readings. Updates 1, 10, 100 and so on below it are read too.
        interval: u64 = 200, Count;
        /// Elements read of each parameter, or all of a smaller one. A parameter over 1024 times as
        /// large gives a 1024th of itself, up to 16 times this.
        sample_len: usize = 4096, Count;
        /// The bound on the relative error that quantised state adds to an update.
        max_update_error: f64 = 0.5, NonNegative;
        /// The bound on the share of a tensor's FP16 gradients, or of an INT8 weight, that round to zero.
        max_underflow: f64 = 0.25, Fraction;
        /// The bound on the share that are near overflow, where the loss scale cannot fall.
        max_near_overflow: f64 = 0.001, Fraction;
        /// The bound on the share of a tensor's updates that are lost to rounding, while the learning
        /// rate is not rising and is at least half of its peak.
        max_lost_updates: f64 = 0.5, Fraction;
        /// The bound on the share of the last 64 steps that the loss scale's settings made skip.
        max_skipped: f64 = 0.1, Fraction;
        /// The bound on the relative error of an INT8 product.
        max_int8_error: f64 = 0.2, NonNegative;
    }
}

impl MonitorConfig {
    /// Refuses a setting that is out of range.
    pub fn check(&self) -> Result<(), InvalidSetting> {
        check_all(self.settings())
    }

    /// Whether this update, counted from 1, is read.
    pub fn is_due(&self, update: u64) -> bool {
        let is_early = update < self.interval && 10u64.pow(update.max(1).ilog10()) == update;
        is_early || update.is_multiple_of(self.interval)
    }
}
