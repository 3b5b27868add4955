//! A log for people to read, in aligned columns and at most 100 of them.

use std::time::Instant;

use neox_config::Run;

use crate::interval::{Interval, Intervals};
use crate::{EvaluationRow, HeldOut, Rewards, StepRow};

/// Turns steps into a line every `log_interval`, and one at the last step.
#[derive(Clone, Debug)]
pub struct TerminalLog {
    intervals: Intervals,
    epochs: Option<u64>,
    /// The steps and the losses of the validations that were the best so far.
    records: Vec<(u64, f64)>,
    /// When the first step of this process ended, and how many have since. That one also warms
    /// caches and compiles kernels, so it says little of the rest.
    since_first: Option<(Instant, u64)>,
}

impl TerminalLog {
    /// The log of a run whose lowest validation loss before this process is `best`.
    pub fn new(run: &Run, best: Option<f64>) -> Self {
        Self {
            intervals: Intervals::new(&run.steps),
            epochs: run.steps.epochs,
            records: best.map(|loss| (0, loss)).into_iter().collect(),
            since_first: None,
        }
    }

    /// Takes in a step that has ended just `now`, and returns a line if one is due. Skipped steps
    /// get a second line.
    pub fn step(&mut self, row: &StepRow, now: Instant) -> Option<String> {
        // A rollback takes steps again, and their validations are void.
        self.records.retain(|&(step, _)| step < row.step);
        // By the clock, so that evaluating and saving count.
        let seconds_a_step = match &mut self.since_first {
            Some((first, steps)) => {
                *steps += 1;
                (now - *first).as_secs_f64() / *steps as f64
            }
            none => {
                *none = Some((now, 0));
                row.elapsed.as_secs_f64()
            }
        };
        let interval @ Interval { steps, skipped, .. } = self.intervals.add(row)?;
        let (place, loss, rate) = (self.place(row.step), interval.mean_loss(), row.lr);
        let (loss, rate) = (figure(loss), format!("{rate:.1e}"));
        // There is no room for both, and the progress bar has the speed and the memory.
        let mut line = match interval.mean_rewards() {
            Some(rewards) => format!("{place}  loss {loss:>7}  {}  lr {rate:<7}", columns(rewards)),
            None => format!(
                "{place}  loss {loss:>7}  lr {rate:<7}  {:>5} tok/s  {:>8}",
                prefixed(interval.tokens_per_s(), 1000.0, ["", "k", "M", "G"]),
                prefixed(row.peak_bytes as f64, 1024.0, [" B", " KiB", " MiB", " GiB", " TiB"]),
            ),
        };
        if let left @ 1.. = self.intervals.train_steps.saturating_sub(row.step) {
            line += &format!("  {:>6} left", duration(left as f64 * seconds_a_step));
        }
        if skipped > 0 {
            let (indent, scale) = (place.len(), row.next_loss_scale);
            line += &format!(
                "\n{:indent$}  {skipped} of {steps} skipped on overflow; the loss scale is {scale}",
                ""
            );
        }
        Some(line)
    }

    /// An evaluation's line.
    pub fn evaluation(&mut self, row: &EvaluationRow) -> String {
        let (part, loss) = row.result();
        let lowest = self.records.last().map_or(f64::INFINITY, |&(_, lowest)| lowest);
        let remark = if part == HeldOut::Validation && loss < lowest {
            self.records.push((row.step, loss));
            "  * new best"
        } else {
            ""
        };
        let (place, perplexity) = (self.place(row.step), figure(loss.exp()));
        let figures = match row.rewards {
            Some(rewards) => format!("{}  on {part} data", columns(rewards)),
            None => format!("on {part} data, perplexity {perplexity}"),
        };
        format!("{place}  loss {:>7}  {figures}{remark}", figure(loss))
    }

    fn place(&self, step: u64) -> String {
        let all = self.intervals.train_steps;
        let mut place = format!("step {step:>0$}/{all}", all.to_string().len());
        if let Some(epochs) = self.epochs {
            let done = epochs as f64 * step as f64 / all as f64;
            place += &format!("  epoch {done:>0$.2}", epochs.to_string().len() + 3);
        }
        place
    }
}

fn columns(Rewards { accuracy, margin }: Rewards) -> String {
    format!("acc {:>3.0}%  margin {margin:>6.2}", 100.0 * accuracy)
}

/// In seven characters, unless it is beyond 1e99.
fn figure(value: f64) -> String {
    match value {
        ..99.9 => format!("{value:.4}"),
        ..99_999.0 => format!("{value:.1}"),
        _ => format!("{value:.1e}"),
    }
}

/// Three digits, in the first of the `units` that makes them enough.
fn prefixed<const N: usize>(value: f64, base: f64, units: [&str; N]) -> String {
    let scaled = |power: usize| value / base.powi(power as i32);
    let power = (0..N).find(|&power| scaled(power) < 999.5).unwrap_or(N - 1);
    let decimals = [99.95, 9.995].iter().filter(|&&limit| scaled(power) < limit).count();
    format!("{:.decimals$}{}", scaled(power), units[power])
}

fn duration(seconds: f64) -> String {
    match seconds.ceil() as u64 {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ ..360_000 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d", seconds / 86_400),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn log(train_steps: u64, epochs: Option<u64>) -> TerminalLog {
        let intervals = Intervals { log_interval: 2, train_steps, open: Interval::default() };
        TerminalLog { intervals, epochs, records: Vec::new(), since_first: None }
    }

    fn row(step: u64, loss: f64, tokens_per_s: f64) -> StepRow {
        let (elapsed, lr, peak_bytes) = (Duration::from_secs(1), 3e-5, 1000 << 20);
        StepRow { step, loss, tokens_per_s, elapsed, lr, peak_bytes, ..StepRow::default() }
    }

    #[test]
    fn a_line_has_the_means_of_its_steps_and_the_time_left_by_the_clock() {
        let (mut log, start) = (log(100, Some(3)), Instant::now());
        let mut step = |row, seconds| log.step(&row, start + Duration::from_secs(seconds));
        assert_eq!(step(row(1, 11.0, 500.0), 60), None);
        assert_eq!(
            step(row(2, 10.0, 1499.8), 62).unwrap(),
            "step   2/100  epoch 0.06  loss 10.5000  lr 3.0e-5   1.00k tok/s  0.98 GiB   3m16s left"
        );
        step(StepRow { skipped: true, ..row(99, 7.0, 20.0) }, 64);
        assert_eq!(
            step(StepRow { next_loss_scale: 512.0, ..row(100, 0.25, 20.0) }, 66).unwrap(),
            "step 100/100  epoch 3.00  loss  0.2500  lr 3.0e-5    20.0 tok/s  0.98 GiB\n\
             \x20                         1 of 2 skipped on overflow; the loss scale is 512"
        );
    }

    #[test]
    fn a_line_of_dpo_has_the_mean_rewards() {
        let (mut log, now) = (log(2, None), Instant::now());
        let rewards = |accuracy, margin| Some(Rewards { accuracy, margin });
        log.step(&StepRow { rewards: rewards(0.5, -1.0), ..row(1, 0.75, 1.0) }, now);
        let line = log.step(&StepRow { rewards: rewards(1.0, 4.0), ..row(2, 0.25, 1.0) }, now);
        assert_eq!(line.unwrap(), "step 2/2  loss  0.5000  acc  75%  margin   1.50  lr 3.0e-5 ");
    }

    #[test]
    fn the_longest_of_runs_fits_in_100_columns() {
        let mut log = log(9_999_999, Some(999));
        let line = log.step(&StepRow { lr: 1e-10, ..row(2, 1e30, 5e8) }, Instant::now()).unwrap();
        assert!(line.ends_with("115d left") && line.len() <= 100, "{line}");
    }

    #[test]
    fn only_a_validation_below_all_that_still_count_is_a_new_best() {
        let mut log = TerminalLog { records: vec![(0, 3.0)], ..log(100, None) };
        let mut is_best = |step, part, loss| {
            log.step(&row(step, 1.0, 1.0), Instant::now());
            log.evaluation(&EvaluationRow::new(step, part, loss)).ends_with("new best")
        };
        // The last is after a rollback.
        let validations = [(1, 3.0), (2, f64::NAN), (3, 2.0), (4, 2.5), (3, 2.5)];
        let marks = validations.map(|(step, loss)| is_best(step, HeldOut::Validation, loss));
        assert_eq!(marks, [false, false, true, false, true]);
        assert!(!is_best(5, HeldOut::Test, 1.0));
    }
}
