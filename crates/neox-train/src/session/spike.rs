//! Telling a loss that has blown up from a spike that passes, and from noise.
//!
//! The measure is the loss of an untrained model, which no run in good health stays above. How a
//! loss compares with those just before it says little: that of a fine-tune swings a hundredfold
//! from one batch to the next.

use super::Session;
use crate::Error;
use crate::checkpoint::{Position, Spike};

/// A loss is healthy up to this many times the untrained one, about which a new run hovers.
const HEALTHY: f64 = 1.1;
/// The excess that noise does not explain: one loss of five times the untrained, or four of twice.
const BLOWN_UP: f64 = 4.0;

impl Session {
    /// Takes in the loss of the step just taken. `was_first` says that no update came before it.
    pub(super) fn watch_loss(&mut self, loss: f64, was_first: bool) {
        if was_first && loss.is_finite() {
            self.at.first_loss.get_or_insert(loss);
        }
        self.at.spike = follow(self.at.spike, self.at.step, loss, self.untrained_loss());
    }

    /// Fails a run whose spike has lasted too long.
    pub(super) fn check_spike(&self) -> Result<(), Error> {
        let Position { step, spike, .. } = self.at;
        let is_long = |spike: &Spike| {
            step.saturating_sub(spike.first_step) + 1 >= self.run.divergence.max_spike_steps
        };
        self.refuse_blown_up(spike.filter(is_long))
    }

    /// Fails a run that ends in a blow-up. Only the `held_out` loss has seen the last update.
    pub(super) fn check_result(&self, held_out: Option<f64>) -> Result<(), Error> {
        let Position { step, spike, .. } = self.at;
        let with = |loss| follow(spike, step + 1, loss, self.untrained_loss());
        self.refuse_blown_up(held_out.map_or(spike, with))
    }

    fn refuse_blown_up(&self, spike: Option<Spike>) -> Result<(), Error> {
        let Some(Spike { first_step, excess }) = spike.filter(|it| it.excess >= BLOWN_UP) else {
            return Ok(());
        };
        let (step, untrained) = (self.at.step, self.untrained_loss());
        let steps = step.saturating_sub(first_step) + 1;
        let loss = untrained * (1.0 + excess / steps as f64);
        Err(Error::BlewUp { step, first_step, loss, untrained })
    }

    /// That of guessing among all tokens, unless the first weights did worse still.
    fn untrained_loss(&self) -> f64 {
        (self.vocab as f64).ln().max(self.at.first_loss.unwrap_or(0.0))
    }
}

/// The spike that a run is in after the `loss` of `step`.
fn follow(spike: Option<Spike>, step: u64, loss: f64, untrained: f64) -> Option<Spike> {
    if loss <= HEALTHY * untrained {
        return None;
    }
    let Spike { first_step, excess } = spike.unwrap_or(Spike { first_step: step, excess: 0.0 });
    let more = if loss.is_finite() { loss / untrained - 1.0 } else { 0.0 };
    Some(Spike { first_step, excess: excess + more })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(losses: &[f64]) -> Option<Spike> {
        losses.iter().zip(1..).fold(None, |spike, (&loss, step)| follow(spike, step, loss, 10.0))
    }

    #[test]
    fn a_spike_of_any_height_ends_with_the_first_healthy_loss() {
        assert_eq!(after(&[10.0, 3.0, 1e6, f64::NAN, 40.0, 10.5]), None);
    }

    #[test]
    fn a_noisy_end_is_no_blow_up_and_a_long_or_high_one_is() {
        let is_blown_up = |losses: &[f64]| after(losses).unwrap().excess >= BLOWN_UP;
        assert!(!is_blown_up(&[0.01, 25.0, 0.1, 20.0, 30.0]));
        assert!(is_blown_up(&[3.0, 1e3]) && is_blown_up(&[13.0; 20]));
    }

    #[test]
    fn a_loss_that_is_not_finite_is_part_of_a_spike() {
        let spike = after(&[9.0, 8.0, 7.0, f64::NAN, 30.0, f64::INFINITY]).unwrap();
        assert_eq!((spike, spike.last_healthy()), (Spike { first_step: 4, excess: 2.0 }, 2));
    }
}
