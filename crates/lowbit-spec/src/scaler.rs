//! Loss scaling, which keeps small FP16 gradients from rounding to zero.

use serde::{Deserialize, Serialize};

use crate::settings::{check_all, settings};
use crate::{Bounds, InvalidSetting};

settings! {
    /// The rule and defaults of DeepSpeed's dynamic loss scaler.
    LossScalerConfig {
        /// The first scale.
        initial: f64 = 65536.0, Positive;
        /// Whether the scale moves at all. A fixed scale still skips steps that overflow.
        dynamic: bool = true, Switch;
        /// The scale doubles after this many clean steps in a row.
        window: u32 = 1000, Count;
        /// The scale halves at this overflow since the last doubling, and at each one after it.
        hysteresis: u32 = 2, Count;
        /// Whether any clean step, and not only a doubling, restarts that count.
        consecutive_hysteresis: bool = false, Switch;
        /// Halving stops here.
        minimum: f64 = 1.0, Positive;
    }
}

impl LossScalerConfig {
    /// A scale that never moves.
    pub fn fixed(scale: f64) -> Self {
        Self::new().with_initial(scale).with_dynamic(false)
    }

    /// A scaler at its first scale.
    pub fn init(&self) -> Result<LossScaler, InvalidSetting> {
        Bounds::Positive.check("initial", self.initial)?;
        if self.dynamic {
            check_all(self.settings())?;
            let (value, expected) = (self.minimum, "at most `initial`");
            InvalidSetting { name: "minimum", value, expected }.unless(value <= self.initial)?;
        }
        let state = LossScalerState { scale: self.initial, clean_steps: 0, overflows: 0 };
        Ok(LossScaler { config: *self, state })
    }
}

/// All that a [`LossScaler`] remembers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LossScalerState {
    /// What the loss is multiplied by.
    pub scale: f64,
    /// Steps since the last overflow or doubling.
    pub clean_steps: u32,
    /// Overflows that count against the hysteresis.
    pub overflows: u32,
}

/// Moves the loss scale: down after overflows, and up after a run of clean steps.
#[derive(Clone, Debug)]
pub struct LossScaler {
    config: LossScalerConfig,
    state: LossScalerState,
}

impl LossScaler {
    /// What to multiply the next loss by.
    pub fn scale(&self) -> f64 {
        self.state.scale
    }

    /// Its settings.
    pub fn config(&self) -> LossScalerConfig {
        self.config
    }

    /// Whether another overflow would call for a scale below the minimum.
    pub fn is_at_floor(&self) -> bool {
        let Self { config, state } = self;
        config.dynamic && state.scale <= config.minimum && state.overflows >= config.hysteresis - 1
    }

    /// Takes note of a step's outcome.
    pub fn update(&mut self, overflowed: bool) {
        let Self { config, state } = self;
        if !config.dynamic {
            return;
        }
        if overflowed {
            state.clean_steps = 0;
            state.overflows = state.overflows.saturating_add(1);
            if state.overflows >= config.hysteresis {
                state.scale = (state.scale / 2.0).max(config.minimum);
            }
            return;
        }
        state.clean_steps = state.clean_steps.saturating_add(1);
        if config.consecutive_hysteresis {
            state.overflows = 0;
        }
        if state.clean_steps >= config.window {
            *state = LossScalerState { scale: state.scale * 2.0, clean_steps: 0, overflows: 0 };
        }
    }

    /// What to save.
    pub fn state(&self) -> LossScalerState {
        self.state
    }

    /// Carries on from a saved state. A fixed scaler keeps its configured scale, and a dynamic
    /// one stays at or above its minimum.
    pub fn restore(&mut self, state: LossScalerState) -> Result<(), InvalidSetting> {
        Bounds::Positive.check("scale", state.scale)?;
        if self.config.dynamic {
            self.state = LossScalerState { scale: state.scale.max(self.config.minimum), ..state };
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The scale after each step of a pattern in which `X` is an overflow.
    fn trace(config: LossScalerConfig, pattern: &str) -> Vec<f64> {
        let mut scaler = config.init().unwrap();
        let step = |outcome| {
            scaler.update(outcome == 'X');
            scaler.scale()
        };
        pattern.chars().map(step).collect()
    }

    #[test]
    fn hysteresis_spares_only_the_first_overflow() {
        assert_eq!(trace(LossScalerConfig::new(), "XXX"), [65536.0, 32768.0, 16384.0]);
    }

    #[test]
    fn scale_follows_deepspeeds_rule() {
        let config = LossScalerConfig::new().with_initial(16.0).with_window(3);
        let plain = [16, 16, 8, 4, 4, 4, 8, 8, 8, 8, 8, 16, 16];
        assert_eq!(trace(config, "X.XX....X...."), plain.map(f64::from));
        let consecutive = [16, 16, 16, 8, 8, 8, 16, 16, 16, 16, 16, 32, 32];
        let config = config.with_consecutive_hysteresis(true);
        assert_eq!(trace(config, "X.XX....X...."), consecutive.map(f64::from));
    }

    #[test]
    fn halving_stops_at_the_minimum() {
        let config = LossScalerConfig::new().with_initial(8.0).with_minimum(3.0);
        assert_eq!(trace(config, "XXXX"), [8.0, 4.0, 3.0, 3.0]);
        let mut scaler = config.init().unwrap();
        for at_floor in [false, false, false, true] {
            assert_eq!(scaler.is_at_floor(), at_floor);
            scaler.update(true);
        }
    }

    #[test]
    fn a_fixed_scale_never_moves() {
        assert_eq!(trace(LossScalerConfig::fixed(128.0).with_window(1), "XX.."), [128.0; 4]);
    }

    #[test]
    fn a_restored_scale_respects_the_minimum() {
        let mut scaler = LossScalerConfig::new().with_minimum(4.0).init().unwrap();
        scaler.restore(LossScalerConfig::fixed(1.0).init().unwrap().state()).unwrap();
        assert_eq!(scaler.scale(), 4.0);
    }

    #[test]
    fn bad_settings_are_named() {
        let error = LossScalerConfig::new().with_window(0).init().unwrap_err();
        assert_eq!(error.to_string(), "`window` is 0, and must be at least 1");
        assert!(LossScalerConfig::fixed(f64::NAN).init().is_err());
    }
}
