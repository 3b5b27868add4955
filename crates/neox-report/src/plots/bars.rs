//! Horizontal bars, stacked from named parts.

use std::collections::BTreeMap;

use plotly::Bar;
use plotly::common::{Anchor, Marker, Orientation, TextAnchor, TextPosition};
use plotly::layout::{Annotation, Axis, BarMode, UniformText, UniformTextMode};

use super::figure::{Figure, Traces};
use super::style::{self, literal, part_colour};

/// Bytes or milliseconds, by the name of a category or a phase.
pub(super) type Shares = BTreeMap<String, f64>;

/// In pixels: the least that a bar needs, and all but the bars.
const BAR_HEIGHT: usize = 22;
const MARGINS: usize = 70;

/// A name, a remark that follows it, and the bar's parts.
pub(super) struct Stack<'a> {
    pub name: &'a str,
    pub remark: &'static str,
    pub parts: Shares,
}

/// What the figures are divided by, and the name of that.
#[derive(Clone, Copy)]
pub(super) struct Unit(pub f64, pub &'static str);

impl Unit {
    pub fn of_bytes(largest: f64) -> Self {
        const MIB: f64 = 1024.0 * 1024.0;
        if largest < 2048.0 * MIB { Self(MIB, "MiB") } else { Self(1024.0 * MIB, "GiB") }
    }
}

/// The names in `all`: first those of `known`, in that order, with a number that fixes the colour.
fn part_names<'a>(
    known: &[&'a str],
    all: impl Iterator<Item = &'a Shares> + Clone,
) -> Vec<(usize, &'a str)> {
    let mut names = known.to_vec();
    for name in all.clone().flat_map(Shares::keys) {
        if !names.contains(&name.as_str()) {
            names.push(name);
        }
    }
    let is_used = |name: &str| all.clone().any(|parts| parts.contains_key(name));
    names.into_iter().enumerate().filter(|&(_, name)| is_used(name)).collect()
}

pub(super) fn part_label(name: &str) -> String {
    literal(&name.replace('_', " "))
}

pub(super) fn stacked(
    title: &str,
    stacks: &[Stack],
    known: &[&str],
    quantity: &str,
    Unit(size, unit): Unit,
) -> Figure {
    // By number, since plotly would merge two bars of one name.
    let places: Vec<f64> = (0..stacks.len()).map(|place| -(place as f64)).collect();
    let names: Vec<_> = stacks.iter().map(|stack| literal(stack.name) + stack.remark).collect();
    let mut traces = Traces::new();
    for (number, part) in part_names(known, stacks.iter().map(|stack| &stack.parts)) {
        let lengths = stacks.iter().map(|stack| stack.parts.get(part).unwrap_or(&0.0) / size);
        traces.push(
            Bar::new(lengths.map(|length| length as f32).collect(), places.clone())
                .orientation(Orientation::Horizontal)
                .name(part_label(part))
                .marker(Marker::new().color(part_colour(number)))
                .text_template("%{x:,.3~r}")
                .text_position(TextPosition::Inside)
                .inside_text_anchor(TextAnchor::Middle)
                .text_angle(0.0)
                .hover_template(format!("%{{x:,.4~r}} {unit}")),
        );
    }
    let totals: Vec<_> = stacks.iter().map(|stack| total(&stack.parts) / size).collect();
    let sum_at_end = |(&sum, &place): (&f64, &f64)| {
        let text = format!(" {sum:.*}", if sum < 100.0 { 1 } else { 0 });
        Annotation::new().text(text).x(sum).y(place).x_anchor(Anchor::Left).show_arrow(false)
    };
    let sums = totals.iter().zip(&places).map(sum_at_end).collect();
    let by_name = Axis::new().tick_values(places).tick_text(names).tick_length(6);
    let layout = style::layout(
        style::axis(format!("{quantity} ({unit})")),
        by_name.auto_margin(true).show_grid(false).zero_line(false).fixed_range(true),
    )
    .bar_mode(BarMode::Stack)
    .annotations(sums)
    .uniform_text(UniformText::new().mode(UniformTextMode::Hide).min_size(10))
    .height(MARGINS + stacks.len() * if stacks.len() <= 4 { 2 * BAR_HEIGHT } else { BAR_HEIGHT });
    Figure::new(title, traces, layout)
}

pub(super) fn total(parts: &Shares) -> f64 {
    parts.values().sum()
}
