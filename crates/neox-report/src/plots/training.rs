//! The loss, and what steers it.

use plotly::layout::{Axis, AxisType, RangeMode};

use super::Figure;
use super::curves::{Curves, SMOOTH_POINTS};
use super::style::axis;
use crate::run::Run;
use crate::series::{Point, difference, means};

const NO_STEPS: &str = "No step has ended yet.";

fn losses(run: &Run) -> Vec<Point> {
    run.metrics.series(|row| Some(row.loss))
}

fn validations(run: &Run) -> Vec<Point> {
    run.metrics.validations.iter().copied().filter(|(_, loss)| loss.is_finite()).collect()
}

fn has_pairs(runs: &[Run]) -> bool {
    runs.iter().any(|run| run.metrics.steps.first().is_some_and(|row| row.rewards.is_some()))
}

fn unit(runs: &[Run]) -> &'static str {
    if has_pairs(runs) { "nats per pair" } else { "nats per token" }
}

fn log_axis(title: &str) -> Axis {
    axis(title).type_(AxisType::Log).tick_format(",.4~g").n_ticks(4)
}

pub(super) fn loss(runs: &[Run]) -> Figure {
    let top = runs.iter().flat_map(losses).map(|(_, loss)| loss).fold(0.0, f64::max);
    Curves::of(runs, |curves, number, run| {
        curves.noisy(number, &losses(run));
        curves.validations(number, &validations(run));
        curves.best(number, run.metrics.best());
        let lost = run.metrics.series(|row| row.loss.is_nan().then_some(top));
        curves.crosses(number, &lost, "no finite loss");
    })
    .over_steps("Loss", axis(format!("loss ({})", unit(runs))))
    .caption("Training, with its extremes faint. ◆ validation. ★ the best step. ✕ not finite.")
    .advice(NO_STEPS)
}

/// What the loss comes to. That of DPO has no perplexity.
pub(super) fn quality(runs: &[Run]) -> Figure {
    if !has_pairs(runs) {
        return perplexity(runs);
    }
    Curves::of(runs, |curves, number, run| {
        curves.noisy(number, &run.metrics.series(|row| Some(row.rewards?.accuracy)));
    })
    .over_steps("Reward accuracy", axis("share of pairs"))
    .caption("The training pairs whose chosen answer has gained more than the rejected one.")
    .advice(NO_STEPS)
}

fn perplexity(runs: &[Run]) -> Figure {
    let exp = |points: Vec<Point>| -> Vec<Point> {
        points.into_iter().map(|(step, loss)| (step, loss.exp())).collect()
    };
    Curves::of(runs, |curves, number, run| {
        curves.line(number, &exp(means(&losses(run), SMOOTH_POINTS)));
        curves.validations(number, &exp(validations(run)));
    })
    .over_steps("Perplexity", log_axis("perplexity (log scale)"))
    .caption("Of the mean training loss. ◆ validation.")
    .advice(NO_STEPS)
}

/// The variants see the same batches as their `baselines`, so their noise cancels.
pub(super) fn gap(runs: &[Run], baselines: &[usize]) -> Figure {
    Curves::of(runs, |curves, number, run| {
        if let Some(baseline) = runs.get(baselines[number]).filter(|_| baselines[number] != number)
        {
            curves.mean(number, &difference(&losses(run), &losses(baseline)));
            curves.validations(number, &difference(&validations(run), &validations(baseline)));
        }
    })
    .over_steps("Gap to the baseline", axis(format!("gap ({})", unit(runs))))
    .caption("Each variant's loss less the baseline's, step by step. ◆ validation.")
    .advice("Only the baseline has started.")
}

pub(super) fn loss_scale(runs: &[Run]) -> Figure {
    let scales = |run: &Run| run.metrics.series(|row| Some(row.loss_scale.log2()));
    let (low, high) = runs
        .iter()
        .flat_map(scales)
        .fold((0, 0), |(low, high), (_, power)| (low.min(power as i32), high.max(power as i32)));
    let spacing = f64::from((high - low) / 9 + 1);
    let powers = axis("loss scale").tick_prefix("2<sup>").tick_suffix("</sup>").dtick(spacing);
    Curves::of(runs, |curves, number, run| {
        curves.stairs(number, &scales(run), "step %{x:,}: 2<sup>%{y:.4~g}</sup>");
        let skips = run.metrics.series(|row| row.skipped.then(|| row.loss_scale.log2()));
        curves.crosses(number, &skips, "skipped");
    })
    .over_steps("Loss scale", powers.zero_line(false))
    .caption("✕ a step that overflowed and was skipped. FP32 and BF16 stay at 1.")
    .advice(NO_STEPS)
}

pub(super) fn gradient_norm(runs: &[Run]) -> Figure {
    Curves::of(runs, |curves, number, run| {
        curves.noisy(number, &run.metrics.series(|row| row.grad_norm));
    })
    .over_steps("Gradient norm", log_axis("L2 norm (log scale)"))
    .caption("Before clipping, with its extremes faint.")
    .advice("No step has been applied yet.")
}

pub(super) fn learning_rate(runs: &[Run]) -> Figure {
    Curves::of(runs, |curves, number, run| {
        curves.line(number, &run.metrics.series(|row| Some(row.lr)))
    })
    .over_steps("Learning rate", axis("learning rate").range_mode(RangeMode::ToZero))
    .caption("The schedule waits on a skipped step.")
    .advice(NO_STEPS)
}
