//! Memory and time.

use std::collections::BTreeSet;

use neox_metrics::{MemoryUse, Phase};
use plotly::Scatter;
use plotly::common::{Line, Mode};
use plotly::layout::RangeMode;

use super::bars::{Shares, Stack, Unit, part_label, stacked, total};
use super::curves::{Curves, STRETCHES, over_steps};
use super::figure::{Figure, Traces};
use super::style::{self, axis, part_colour};
use crate::median;
use crate::run::Run;
use crate::series::split;

/// The phases of a step. Saving and evaluation come between steps.
const PHASES: [Phase; 5] =
    [Phase::Data, Phase::Forward, Phase::LossHead, Phase::Backward, Phase::Optimizer];

fn shares(memory: &MemoryUse) -> Shares {
    memory.categories().map(|(name, bytes)| (name.to_owned(), bytes as f64)).into()
}

fn categories() -> [&'static str; 6] {
    MemoryUse::default().categories().map(|(name, _)| name)
}

fn largest(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(0.0, f64::max)
}

pub(super) fn memory(runs: &[Run]) -> Figure {
    const PLANNED: &str = " (planned)";
    let own = |run: &'_ Run| match (&run.description.measured, &run.description.planned) {
        (Some(measured), _) => Some(("", shares(measured))),
        (None, Some(planned)) => Some((PLANNED, shares(planned))),
        (None, None) => Some(("", [("total".to_owned(), run.metrics.peak_bytes()? as f64)].into())),
    };
    let mut stacks: Vec<_> = runs
        .iter()
        .filter_map(|run| own(run).map(|(remark, parts)| Stack { name: &run.name, remark, parts }))
        .collect();
    // A run on its own is shown beside what it would take at the other precisions.
    if let ([Run { description, .. }], [own]) = (runs, &mut stacks[..]) {
        own.name = description.label.as_deref().unwrap_or(own.name);
        let others = description.alternatives.iter().map(|other| Stack {
            name: &other.label,
            remark: PLANNED,
            parts: shares(&other.planned),
        });
        stacks.splice(0..0, others);
    }
    let unit = Unit::of_bytes(largest(stacks.iter().map(|stack| total(&stack.parts))));
    stacked("Memory by category", &stacks, &categories(), "peak memory", unit)
        .caption("At the peak of a step; measured, unless it says planned.")
}

pub(super) fn time(runs: &[Run]) -> Figure {
    let medians = |run: &Run| -> Shares {
        let typical = |phase| {
            median(run.metrics.steps.iter().filter_map(|row| row.phase_ms.0.get(phase).copied()))
        };
        PHASES.iter().filter_map(|phase| Some((phase.to_string(), typical(phase)?))).collect()
    };
    let stacks: Vec<_> = runs
        .iter()
        .map(|run| Stack { name: &run.name, remark: "", parts: medians(run) })
        .filter(|stack| !stack.parts.is_empty())
        .collect();
    let names = PHASES.map(|phase| phase.to_string());
    let known = names.each_ref().map(String::as_str);
    stacked("Time by phase", &stacks, &known, "time of a step", Unit(1.0, "ms"))
        .caption("The median of the timed steps, which wait for the device after each phase.")
        .advice("Train with wall_clock_breakdown or profile.")
}

pub(super) fn memory_over_time(runs: &[Run]) -> Figure {
    const TITLE: &str = "Memory over time";
    let peaks = runs.iter().filter_map(|run| run.metrics.peak_bytes());
    let Unit(size, unit) = Unit::of_bytes(largest(peaks.map(|bytes| bytes as f64)));
    let bytes = axis(format!("memory ({unit})")).range_mode(RangeMode::ToZero);
    if let [run] = runs
        && let areas = category_areas(run, Unit(size, unit))
        && !areas.is_empty()
    {
        return Figure::new(TITLE, areas, over_steps(bytes)).caption("At the peak of each step.");
    }
    Curves::of(runs, |curves, number, run| {
        let held =
            run.metrics.series(|row| (row.peak_bytes > 0).then_some(row.peak_bytes as f64 / size));
        curves.line(number, &held);
    })
    .over_steps(TITLE, bytes)
    .caption("The peak so far.")
}

fn category_areas(run: &Run, Unit(size, unit): Unit) -> Traces {
    let steps: Vec<_> =
        run.metrics.steps.iter().filter_map(|row| Some((row.step, row.memory.as_ref()?))).collect();
    let (steps, memory): (Vec<_>, Vec<&MemoryUse>) = split(&steps, STRETCHES)
        .filter_map(|stretch| stretch.iter().max_by(|a, b| a.1.total().cmp(&b.1.total())))
        .copied()
        .unzip();
    let mut areas = Traces::new();
    for (number, category) in categories().into_iter().enumerate().filter(|_| !memory.is_empty()) {
        let held = memory.iter().map(|parts| (parts.categories()[number].1 as f64 / size) as f32);
        areas.push(
            Scatter::new(steps.clone(), held.collect())
                .name(part_label(category))
                .stack_group("memory")
                .mode(Mode::Lines)
                .line(Line::new().color(part_colour(number)).width(0.5))
                .fill_color(part_colour(number))
                .hover_template(format!("step %{{x:,}}: %{{y:,.4~r}} {unit}")),
        );
    }
    areas
}

pub(super) fn memory_by_phase(runs: &[Run]) -> Figure {
    let peaks = || runs.iter().filter_map(|run| run.description.phase_peak_bytes.as_ref());
    let Unit(size, unit) = Unit::of_bytes(largest(peaks().map(|peaks| peaks.highest() as f64)));
    let phases: BTreeSet<Phase> = peaks().flat_map(|peaks| peaks.0.keys().copied()).collect();
    let labels: Vec<_> = phases.iter().map(|phase| part_label(&phase.to_string())).collect();
    let places = (0..phases.len()).map(|place| place as f64).collect();
    let layout = style::layout(
        axis("phase").tick_values(places).tick_text(labels).zero_line(false),
        axis(format!("memory in use ({unit})")).range_mode(RangeMode::ToZero),
    );
    Curves::of(runs, |curves, number, run| {
        let peak = |(place, phase): (u64, &Phase)| {
            Some((place, *run.description.phase_peak_bytes.as_ref()?.0.get(phase)? as f64 / size))
        };
        let points: Vec<_> = (0..).zip(&phases).filter_map(peak).collect();
        curves.add(number, &points, |curve| {
            curve.mode(Mode::LinesMarkers).hover_template(format!("%{{y:,.4~r}} {unit}"))
        });
    })
    .figure("Memory by phase", layout)
    .caption(
        "The most that was in use in each phase, without the program and the allocator's reserve.",
    )
    .advice("It is in run.json once the run has measured a step.")
}

pub(super) fn speed(runs: &[Run]) -> Figure {
    Curves::of(runs, |curves, number, run| {
        curves.noisy(number, &run.metrics.series(|row| Some(row.tokens_per_s)));
    })
    .over_steps("Speed", axis("tokens/s").range_mode(RangeMode::ToZero).tick_format(",~f"))
    .caption("Of the steps alone, with the extremes faint.")
}
