//! Ends a run that has diverged, and tells that from the odd skipped step, a spike that passes, and noise.
//!
//! The measure is the loss of an untrained model, which no run in good health stays above. How a
//! loss compares with those just before it says little: that of a fine-tune swings a hundredfold
//! from one batch to the next.

use std::f64::consts::LN_2;
use std::ops::Range;
use std::sync::Arc;

use burn_lowbit::StepOutcome;
use burn_lowbit::optim::GradientSums;
use neox_data::{MicroBatches, counted};
use neox_metrics::HeldOut;
use neox_store::{Position, Spike};

use super::{Observer, Outcome, Pause, Taken};
use crate::Error;
use crate::learner::Model;
use crate::loader::Step;
use crate::session::Session;

/// A loss is healthy up to this many times the untrained one, about which a new run hovers.
const HEALTHY: f64 = 1.1;
/// The excess that noise does not explain: one loss of five times the untrained, or four of twice.
const BLOWN_UP: f64 = 4.0;
/// DPO's loss has so many times the room. One pair that a model has wrong costs its whole margin, so a
/// healthy run's small batches do pass the ln 2 that it starts from.
const DPO_SLACK: f64 = 3.0;

pub(crate) struct Watchdog {
    /// The training samples, to name those of a bad batch.
    samples: Arc<MicroBatches>,
    before: Option<Before>,
}

/// What a step changes.
struct Before {
    has_updates: bool,
    /// Whether an overflow would call for a loss scale below the minimum.
    is_at_floor: bool,
    /// Empty sums with the step's loss scale.
    sums: GradientSums,
}

impl Observer for Watchdog {
    fn before_step(&mut self, _: &mut Session, model: &Model, step: &Step) -> Outcome {
        let trainer = model.trainer();
        self.before = Some(Before {
            has_updates: trainer.optimizer.updates() > 0,
            is_at_floor: trainer.optimizer.scaler().is_at_floor(),
            sums: trainer.empty_sums(&step.micro_batches),
        });
        Ok(())
    }

    fn after_step(&mut self, session: &mut Session, model: &Model, taken: &Taken) -> Outcome {
        let Before { has_updates, is_at_floor, sums } = self.before.take().expect("it began");
        let (loss, loss_scale) = (taken.report.loss, taken.report.loss_scale);
        if !has_updates && loss.is_finite() {
            session.at.first_loss.get_or_insert(loss);
        }
        let Position { step, skips_in_a_row: skipped, spike, .. } = session.at;
        session.at.spike = follow(spike, step, loss, measure(session));

        let StepOutcome::Skipped { parameter } = &taken.report.outcome else { return Ok(()) };
        let overflow = format!("the gradient of `{parameter}` is not finite");
        let ends_here = step >= session.run.steps.train || session.exits_at(step);
        let is_hopeless = is_at_floor || skipped >= session.run.divergence.max_skips;
        if !(is_hopeless || ends_here && !loss.is_finite()) {
            let skipped = match taken.report.updated_before_skip {
                0 => "skipped".to_owned(),
                updated => {
                    format!("skipped in part, after updating {}", counted(updated as u64, "tensor"))
                }
            };
            session.note(format!("step {step} {skipped}: {overflow} at loss scale {loss_scale}"));
            return Ok(());
        }
        // With no fault found, its squares overflow only with the loss scale, or the device gave other bits.
        let cause = self.find_fault(session, model, &taken.step, sums)?.unwrap_or(overflow);
        Err(Error::Diverged { step, skipped, loss_scale, cause })
    }

    fn at_pause(&mut self, session: &mut Session, model: &Model, pause: Pause) -> Outcome {
        let Position { step, spike, skips_in_a_row, .. } = session.at;
        let is_long = |spike: &Spike| {
            step.saturating_sub(spike.first_step) + 1 >= session.run.divergence.max_spike_steps
        };
        refuse_blown_up(session, spike.filter(is_long))?;
        let (optimizer, has_tried) =
            (&model.trainer().optimizer, pause.has_stepped || u64::from(skips_in_a_row) >= step);
        if pause.is_last && has_tried && optimizer.updates() == 0 {
            return Err(Error::NothingTrained { loss_scale: optimizer.scaler().scale() });
        }
        Ok(())
    }

    /// Fails a run that ends in a blow-up. Only the held-out loss has seen the last update.
    fn after_pause(&mut self, session: &mut Session, _: &Model, pause: Pause) -> Outcome {
        if !pause.is_last || pause.stops {
            return Ok(());
        }
        let Position { step, spike, .. } = session.at;
        let held_out =
            session.held_out_loss(HeldOut::Validation).or(session.held_out_loss(HeldOut::Test));
        let with = |loss| follow(spike, step + 1, loss, measure(session));
        refuse_blown_up(session, held_out.map_or(spike, with))
    }
}

impl Watchdog {
    pub fn new(samples: Arc<MicroBatches>) -> Self {
        Self { samples, before: None }
    }

    fn find_fault(
        &self,
        session: &Session,
        model: &Model,
        step: &Step,
        sums: GradientSums,
    ) -> Result<Option<String>, Error> {
        let count = session.run.batch.accumulation as u64;
        let own = model.trainer().diagnose(step.number, &step.micro_batches, sums)?;
        let faults = session.groups.gather(&own);
        Ok(faults.into_iter().flatten().min_by_key(|(index, _)| *index).map(|(index, fault)| {
            let Range { start, end } = self.samples.indices((step.number - 1) * count + index);
            format!(
                "the first values that are not finite are {fault}, in micro batch {} of {count} \
                 (samples {start} to {})",
                index + 1,
                end - 1,
            )
        }))
    }
}

fn refuse_blown_up(session: &Session, spike: Option<Spike>) -> Outcome {
    let Some(Spike { first_step, excess }) = spike.filter(|it| it.excess >= BLOWN_UP) else {
        return Ok(());
    };
    let (step, untrained) = (session.at.step, untrained_loss(session));
    let steps = step.saturating_sub(first_step) + 1;
    let loss = measure(session) * (1.0 + excess / steps as f64);
    Err(Error::BlewUp { step, first_step, loss, untrained })
}

/// That of guessing among all tokens, or between two answers, unless the first weights did worse still.
/// With no reference, a pair's first loss grows with the length of its answers, and ln 2 says nothing.
fn untrained_loss(session: &Session) -> f64 {
    let has_reference = session.run.dpo.is_some_and(|dpo| !dpo.reference_free);
    let guessing = if has_reference { LN_2 } else { (session.vocab as f64).ln() };
    guessing.max(session.at.first_loss.unwrap_or(0.0))
}

/// What a loss is held against.
fn measure(session: &Session) -> f64 {
    untrained_loss(session) * if session.run.dpo.is_some() { DPO_SLACK } else { 1.0 }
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
