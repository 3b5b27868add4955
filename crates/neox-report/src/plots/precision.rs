//! The precision monitor's readings: each by layer, and over the steps.

use std::collections::BTreeSet;

use plotly::common::Mode;
use plotly::layout::{Axis, RangeMode};

use super::Figure;
use super::curves::Curves;
use super::style::{self, axis, literal};
use crate::run::{Layer, READINGS, Reading, Run};

/// The most layers that are named on an axis.
const LABELS: usize = 14;

pub(super) fn figures(runs: &[Run]) -> Vec<Figure> {
    let mut figures = Vec::new();
    for (index, reading) in READINGS.iter().enumerate() {
        let applies = reading.applies;
        let advice = format!("It takes {applies}, and a step that the precision monitor has read.");
        let pair = [by_layer(runs, index, reading), by_step(runs, index, reading)];
        figures.extend(pair.map(|figure| figure.advice(&advice)));
    }
    figures
}

fn percent(reading: &Reading) -> Axis {
    axis(reading.axis).range_mode(RangeMode::ToZero)
}

fn by_layer(runs: &[Run], index: usize, reading: &Reading) -> Figure {
    let worst: Vec<_> = runs.iter().map(|run| run.precision.histories[index].by_layer()).collect();
    let layers: BTreeSet<_> = worst.iter().flat_map(|layers| layers.keys().copied()).collect();
    Curves::of(runs, |curves, number, _| {
        let (points, tensors): (Vec<_>, Vec<_>) = (0..)
            .zip(&layers)
            .filter_map(|(place, layer)| {
                let (tensor, mean) = worst[number].get(layer)?;
                Some(((place, 100.0 * mean), literal(tensor)))
            })
            .unzip();
        curves.add(number, &points, |curve| {
            let curve = curve.mode(Mode::LinesMarkers).hover_text_array(tensors);
            curve.hover_template("%{hovertext}: %{y:.3~g}%")
        });
    })
    .figure(format!("{}, by layer", reading.title), style::layout(names(&layers), percent(reading)))
    .caption("Each layer's worst tensor, as a mean over the run.")
}

fn names(layers: &BTreeSet<Layer>) -> Axis {
    let every = layers.len().div_ceil(LABELS);
    let label = |(place, layer): (usize, &Layer)| match *layer {
        Layer::Embedding => Some((place as f64, "in".to_owned())),
        Layer::Head => Some((place as f64, "out".to_owned())),
        // Not so near to either end as to run into its name.
        Layer::Block(number) => {
            let is_clear = place > every / 2 && place + every / 2 + 1 < layers.len();
            (every == 1 || is_clear && (number as usize).is_multiple_of(every))
                .then(|| (place as f64, number.to_string()))
        }
    };
    let (places, labels): (_, Vec<_>) = layers.iter().enumerate().filter_map(label).unzip();
    axis("layer (in: embedding, out: head)").tick_values(places).tick_text(labels).zero_line(false)
}

fn by_step(runs: &[Run], index: usize, reading: &Reading) -> Figure {
    Curves::of(runs, |curves, number, run| {
        let worst = &run.precision.histories[index].worst;
        let percentages: Vec<_> = worst.iter().map(|&(step, it)| (step, 100.0 * it)).collect();
        curves.noisy(number, &percentages);
    })
    .over_steps(format!("{}, by step", reading.title), percent(reading))
    .caption("The worst tensor at each monitored step.")
}
