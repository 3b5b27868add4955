//! The learning rate at each update.

use std::f64::consts::PI;

use crate::{Decay, Schedule};

/// Upstream's rounding of ln 2, kept so that rates agree with its logs.
const HALVING: f64 = 0.693;

impl Schedule {
    /// The rate of the update that follows `updates` applied ones; skipped steps do not count.
    ///
    /// The first two updates of a warm-up share a rate, so that none has a rate of zero.
    pub fn rate(&self, updates: u64) -> f64 {
        let done = updates as f64;
        if self.warmup_steps > 0.0 && done <= self.warmup_steps {
            // Without the cap, a warm-up of a fraction of a step would start far above `lr`.
            return (self.lr * done.max(1.0) / self.warmup_steps).min(self.lr);
        }
        let span = self.decay_steps as f64 - self.warmup_steps;
        let progress = if span > 0.0 { (done - self.warmup_steps) / span } else { f64::INFINITY };
        let rate = match self.decay {
            Decay::Constant => self.lr,
            Decay::Linear => self.lr * (1.0 - progress.min(1.0)),
            Decay::Cosine => {
                let wave = (1.0 + (PI * progress.min(1.0)).cos()) / 2.0;
                self.min_lr + (self.lr - self.min_lr) * wave
            }
            Decay::Exponential => self.lr * (-HALVING * progress).exp(),
        };
        rate.max(self.min_lr)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schedule(decay: Decay, warmup_steps: f64) -> Schedule {
        Schedule { lr: 1.0, min_lr: 0.2, warmup_steps, decay_steps: 110, decay }
    }

    #[track_caller]
    fn assert_rates(schedule: Schedule, expected: &[(u64, f64)]) {
        for &(updates, rate) in expected {
            let actual = schedule.rate(updates);
            assert!((actual - rate).abs() <= 1e-9 * rate, "{actual} after {updates}, not {rate}");
        }
    }

    #[test]
    fn the_125m_schedule_has_upstreams_rates() {
        let schedule = Schedule {
            lr: 6e-4,
            min_lr: 0.0,
            warmup_steps: 3200.0,
            decay_steps: 320_000,
            decay: Decay::Cosine,
        };
        assert_rates(
            schedule,
            &[(0, 1.875e-7), (1, 1.875e-7), (2, 3.75e-7), (3200, 6e-4), (161_600, 3e-4)],
        );
    }

    #[test]
    fn the_warm_up_is_not_rounded_and_ignores_the_floor() {
        assert_rates(schedule(Decay::Constant, 12.5), &[(1, 0.08), (12, 0.96), (13, 1.0)]);
    }

    #[test]
    fn a_warm_up_shorter_than_a_step_does_not_overshoot() {
        assert_rates(schedule(Decay::Constant, 0.03), &[(0, 1.0), (1, 1.0)]);
    }

    #[test]
    fn linear_decay_aims_at_zero_and_stops_at_the_floor() {
        assert_rates(schedule(Decay::Linear, 10.0), &[(60, 0.5), (100, 0.2), (500, 0.2)]);
    }

    #[test]
    fn cosine_decay_stays_at_its_floor() {
        assert_rates(schedule(Decay::Cosine, 10.0), &[(60, 0.6), (110, 0.2), (210, 0.2)]);
    }

    #[test]
    fn exponential_decay_halves_and_goes_on() {
        let expected = [(110, 0.500_073_595_7), (210, 0.250_073_601_1), (500, 0.2)];
        assert_rates(schedule(Decay::Exponential, 10.0), &expected);
    }

    #[test]
    fn a_warm_up_that_fills_the_schedule_ends_on_the_floor() {
        for decay in [Decay::Linear, Decay::Cosine, Decay::Exponential] {
            assert_rates(schedule(decay, 110.0), &[(110, 1.0), (111, 0.2), (u64::MAX, 0.2)]);
        }
    }
}
