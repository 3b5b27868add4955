//! GPT-NeoX's log lines, field for field, so that scripts which read them keep working.

use neox_config::{Precision, Run};

use crate::interval::{Interval, Intervals};
use crate::{EvaluationRow, HeldOut, Rewards, StepRow};

/// Turns steps into a line every `log_interval`, and one at the last step.
#[derive(Clone, Debug)]
pub struct UpstreamLog {
    intervals: Intervals,
    samples_per_step: usize,
    flops_per_step: f64,
    shows_loss_scale: bool,
}

impl UpstreamLog {
    /// The log of a run whose token table has `vocab` rows.
    pub fn new(run: &Run, vocab: usize) -> Self {
        Self {
            intervals: Intervals::new(&run.steps),
            samples_per_step: run.batch.global(),
            flops_per_step: flops_per_step(run, vocab),
            shows_loss_scale: matches!(run.precision, Precision::Fp16(_)),
        }
    }

    /// Takes in a step, and returns a line if one is due.
    pub fn step(&mut self, record: &StepRow) -> Option<String> {
        let interval @ Interval { steps, skipped, nan, elapsed, .. } =
            self.intervals.add(record)?;
        let seconds = elapsed.as_secs_f64() / f64::from(steps);
        let mut fields = vec![
            format!("samples/sec: {:.3}", self.samples_per_step as f64 / seconds),
            format!("iteration {:8}/{:8}", record.step, self.intervals.train_steps),
            format!("elapsed time per iteration (ms): {:.1}", seconds * 1e3),
            format!("learning rate: {}", scientific(record.next_lr, 3)),
            format!("approx flops per GPU: {}", flops(self.flops_per_step / seconds)),
            format!("lm_loss: {}", scientific(interval.mean_loss(), 6)),
        ];
        let rewards = interval.mean_rewards().into_iter().flat_map(Rewards::named);
        fields.extend(rewards.map(|(name, value)| format!("{name}: {}", scientific(value, 6))));
        if self.shows_loss_scale {
            fields.push(format!("loss scale: {:.1}", record.next_loss_scale));
        }
        fields.push(format!("number of skipped iterations: {skipped:3}"));
        fields.push(format!("number of nan iterations: {nan:3}"));
        Some(format!(" {} |", fields.join(" | ")))
    }

    /// An evaluation's line, between two rules.
    pub fn evaluation(evaluation: &EvaluationRow) -> String {
        let (part, _) = evaluation.result();
        let occasion = match (part, evaluation.at_end) {
            (HeldOut::Validation, false) => {
                format!("validation results at iteration {}", evaluation.step)
            }
            (HeldOut::Validation, true) => {
                "validation results at the end of training for val data".to_owned()
            }
            (HeldOut::Test, _) => "test results at the end of training for test data".to_owned(),
        };
        let field = |(name, value)| format!("{name} value: {} | ", scientific(value, 6));
        let line = format!(
            " {occasion} | {}",
            String::from_iter(evaluation.named().into_iter().map(field))
        );
        let rule = "-".repeat(line.len() + 1);
        format!("{rule}\n{line}\n{rule}")
    }
}

/// Upstream's estimate for one rank, which assumes the usual widths. It counts masked attention
/// scores, which we never compute.
pub(crate) fn flops_per_step(run: &Run, vocab: usize) -> f64 {
    let sequences = run.batch.global() * run.sequences_per_sample();
    let [batch, length, layers, hidden, vocab] =
        [sequences, run.batch.seq_length, run.model.layers, run.model.hidden, vocab]
            .map(|n| n as f64);
    let extras = length / (6.0 * hidden) + vocab / (16.0 * layers * hidden);
    24.0 * run.passes() * batch * length * layers * hidden * hidden * (1.0 + extras)
        / run.parallel.ranks() as f64
}

/// C's `%.*E`: a signed exponent of at least two digits.
fn scientific(value: f64, decimals: usize) -> String {
    let plain = format!("{value:.decimals$E}");
    // Only a number that is not finite has no exponent.
    let Some((digits, power)) = plain.split_once('E') else { return plain.to_uppercase() };
    format!("{digits}E{:+03}", power.parse::<i32>().expect("it is an exponent"))
}

fn flops(rate: f64) -> String {
    let prefixes = ["", "K", "M", "G", "T", "P", "E"];
    let thousands = ((rate.log10() / 3.0) as usize).min(prefixes.len() - 1);
    format!("{:.1}{}FLOPS", rate / 1000f64.powi(thousands as i32), prefixes[thousands])
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn log() -> UpstreamLog {
        UpstreamLog {
            intervals: Intervals { log_interval: 3, train_steps: 4, open: Interval::default() },
            samples_per_step: 4,
            flops_per_step: 6.2e12,
            shows_loss_scale: true,
        }
    }

    #[test]
    fn a_line_of_only_skipped_steps_has_the_mean_of_their_finite_losses() {
        let mut log = log();
        let mut lines = [(1, 8.0), (2, f64::NAN), (3, 14.0), (4, f64::NAN)].into_iter().filter_map(
            |(step, loss)| log.step(&StepRow { step, loss, skipped: true, ..StepRow::default() }),
        );
        assert!(lines.next().unwrap().contains("lm_loss: 1.100000E+01"));
        assert!(lines.next().unwrap().contains("lm_loss: NAN"), "a loss that is NaN says so");
    }

    #[test]
    fn a_line_averages_the_unskipped_steps_and_then_resets() {
        let mut log = log();
        let mut step = |step, loss, skipped| {
            let (elapsed, next_lr, next_loss_scale) = (Duration::from_millis(500), 6e-4, 32768.0);
            log.step(&StepRow {
                step,
                loss,
                skipped,
                elapsed,
                next_lr,
                next_loss_scale,
                ..StepRow::default()
            })
        };
        assert_eq!([step(1, 11.0, false), step(2, f64::NAN, true)], [None, None]);
        assert_eq!(
            step(3, 10.0, false).unwrap(),
            " samples/sec: 8.000 | iteration        3/       4 | elapsed time per iteration (ms): 500.0 | \
             learning rate: 6.000E-04 | approx flops per GPU: 12.4TFLOPS | lm_loss: 1.050000E+01 | \
             loss scale: 32768.0 | number of skipped iterations:   1 | number of nan iterations:   1 |"
        );
        let last = step(4, 9.0, false).unwrap();
        assert!(
            last.contains("9.000000E+00") && last.contains("skipped iterations:   0"),
            "{last}"
        );
    }

    #[test]
    fn an_evaluation_has_loss_and_perplexity() {
        let text = UpstreamLog::evaluation(&EvaluationRow::new(7, HeldOut::Validation, 1.0));
        let expected = " validation results at iteration 7 | lm_loss value: 1.000000E+00 | lm_loss_ppl value: 2.718282E+00 | ";
        assert_eq!(text.lines().nth(1), Some(expected));
    }
}
