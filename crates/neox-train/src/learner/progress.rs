//! The progress bar, as a renderer of Burn's training events.

use std::fmt;
use std::time::Duration;

use burn::train::logger::{EvaluationProgressLogger, MetricLogger, TrainingProgressLogger};
use burn::train::metric::store::{EpochSummary, MetricsUpdate, Split};
use burn::train::metric::{MetricDefinition, NumericEntry};
use burn::train::renderer::{
    EvaluationName, MetricState, MetricsRenderer, MetricsRendererEvaluation,
    MetricsRendererTraining,
};
use indicatif::{HumanBytes, HumanDuration, ProgressBar, ProgressState, ProgressStyle};
use neox_metrics::StepRow;

/// A bar on standard error, which draws nothing unless that is a terminal.
pub(crate) fn bar(done: u64, steps: u64) -> ProgressBar {
    // The bar itself gives way on a narrow terminal, and the figures stay.
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} {prefix}{msg} {left}")
        .expect("the template is valid")
        .with_key("left", move |state: &ProgressState, out: &mut dyn fmt::Write| {
            let _ = match state.pos() > done {
                true => write!(out, "{:#} left", HumanDuration(state.eta())),
                false => write!(out, "first step, {:#} so far", HumanDuration(state.elapsed())),
            };
        });
    let bar = ProgressBar::new(steps).with_style(style).with_position(done);
    bar.reset_eta();
    // One step of a large model can take minutes.
    bar.enable_steady_tick(Duration::from_millis(250));
    bar
}

/// The figures that stand beside the bar.
pub(crate) fn status(row: &StepRow) -> String {
    let StepRow { loss, loss_scale, tokens_per_s, peak_bytes, .. } = *row;
    let peak = HumanBytes(peak_bytes);
    format!("loss {loss:.3}, scale {loss_scale}, {tokens_per_s:.0} tok/s, {peak},")
}

pub(crate) struct BarRenderer(pub ProgressBar);

impl MetricsRendererTraining for BarRenderer {
    fn update_train(&mut self, _: MetricState) {}
    fn update_valid(&mut self, _: MetricState) {}
}

impl TrainingProgressLogger for BarRenderer {
    fn update_split(&mut self, steps: usize) {
        self.0.set_position(steps as u64);
    }

    fn end(&mut self) {
        self.0.finish_and_clear();
    }

    // A run is one split of one epoch.
    fn start(&mut self, _: usize, _: usize, _: Option<usize>, _: Option<&str>) {}
    fn update_epoch(&mut self, _: usize) {}
    fn start_split(&mut self, _: &str, _: usize) {}
    fn end_split(&mut self) {}
    fn log_event_training(&mut self, _: String) {}
}

impl MetricsRenderer for BarRenderer {
    fn manual_close(&mut self) {
        self.0.finish_and_clear();
    }

    fn register_metric(&mut self, _: MetricDefinition) {}
}

// Burn asks every renderer to serve its separate evaluator too, which we never start.
impl MetricsRendererEvaluation for BarRenderer {
    fn update_test(&mut self, _: EvaluationName, _: MetricState) {}
}

impl EvaluationProgressLogger for BarRenderer {
    fn start_global_progress(&mut self, _: usize) {}
    fn start_test(&mut self, _: &str, _: usize) {}
    fn update_test_progress(&mut self, _: usize) {}
    fn end_test(&mut self) {}
    fn end_global_progress(&mut self) {}
    fn log_event_evaluation(&mut self, _: String) {}
}

/// Keeps Burn from writing its per-epoch log files. `metrics.jsonl` is written in step with the
/// loop instead, where a failure can stop the run.
pub(crate) struct NoEpochLogs;

impl MetricLogger for NoEpochLogs {
    fn log(&mut self, _: MetricsUpdate, _: usize, _: &Split) {}
    fn log_metric_definition(&mut self, _: MetricDefinition) {}
    fn log_epoch_summary(&mut self, _: EpochSummary) {}

    fn read_numeric(
        &mut self,
        name: &str,
        _: usize,
        _: &Split,
    ) -> Result<Vec<NumericEntry>, String> {
        Err(format!("{name} is not kept by epoch"))
    }
}
