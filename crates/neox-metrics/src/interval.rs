//! The steps between two lines of a log.

use std::time::Duration;

use neox_config::Steps;

use crate::{Rewards, StepRow};

/// Totals since the last line.
#[derive(Clone, Debug, Default)]
pub(crate) struct Interval {
    pub steps: u32,
    pub skipped: u32,
    pub nan: u32,
    pub elapsed: Duration,
    /// Of the steps that counted, and of the skipped ones whose loss is finite.
    losses: [f64; 2],
    /// As [`Rewards::sums`], with a step for a pair.
    rewards: [f64; 3],
    tokens: f64,
}

/// A line is due every `log_interval` steps, and at the last.
#[derive(Clone, Debug)]
pub(crate) struct Intervals {
    pub log_interval: u64,
    pub train_steps: u64,
    pub open: Interval,
}

impl Intervals {
    pub fn new(steps: &Steps) -> Self {
        Self {
            log_interval: steps.log_interval,
            train_steps: steps.train,
            open: Interval::default(),
        }
    }

    /// Takes in a step, and returns the interval that it ends, if it ends one.
    pub fn add(&mut self, row: &StepRow) -> Option<Interval> {
        let open = &mut self.open;
        open.steps += 1;
        open.elapsed += row.elapsed;
        open.tokens += row.tokens_per_s * row.elapsed.as_secs_f64();
        open.skipped += u32::from(row.skipped);
        if row.skipped && !row.loss.is_finite() {
            open.nan += 1;
        } else {
            open.losses[usize::from(row.skipped)] += row.loss;
        }
        if let Some(Rewards { accuracy, margin }) = row.rewards.filter(|it| it.margin.is_finite()) {
            let [steps, accuracies, margins] = open.rewards;
            open.rewards = [steps + 1.0, accuracies + accuracy, margins + margin];
        }
        let is_due = row.step.is_multiple_of(self.log_interval) || row.step == self.train_steps;
        is_due.then(|| std::mem::take(open))
    }
}

impl Interval {
    /// A step whose gradient overflows still has a loss, which serves if no other step does.
    pub fn mean_loss(&self) -> f64 {
        match self.steps - self.skipped {
            0 => self.losses[1] / f64::from(self.skipped - self.nan),
            counted => self.losses[0] / f64::from(counted),
        }
    }

    pub fn mean_rewards(&self) -> Option<Rewards> {
        Rewards::from_sums(self.rewards)
    }

    pub fn tokens_per_s(&self) -> f64 {
        self.tokens / self.elapsed.as_secs_f64()
    }
}
