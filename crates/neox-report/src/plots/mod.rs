//! The page's figures.

mod bars;
mod costs;
mod curves;
mod precision;
mod style;
mod training;

use plotly::{Layout, Trace};
use serde::Serialize;

use crate::Report;

type Traces = Vec<Box<dyn Trace>>;

pub(crate) struct Section {
    pub title: &'static str,
    pub figures: Vec<Figure>,
}

pub(crate) struct Figure {
    pub title: String,
    pub caption: &'static str,
    /// `None` if no run has recorded anything for it.
    pub plot: Option<Plot>,
    /// How to get it recorded.
    pub advice: String,
}

/// In place of `plotly::Plot`, whose constructor would link MathJax into the binary.
#[derive(Serialize)]
pub(crate) struct Plot {
    data: Traces,
    layout: Layout,
}

impl Figure {
    fn new(title: impl Into<String>, data: Traces, layout: Layout) -> Self {
        let plot = (!data.is_empty()).then_some(Plot { data, layout });
        Self { title: title.into(), caption: "", plot, advice: String::new() }
    }

    fn caption(self, caption: &'static str) -> Self {
        Self { caption, ..self }
    }

    fn advice(self, advice: impl Into<String>) -> Self {
        Self { advice: advice.into(), ..self }
    }
}

pub(crate) fn sections(Report { runs, has_baseline, .. }: &Report) -> Vec<Section> {
    let gap = has_baseline.then(|| training::gap(runs));
    let (beside_loss, perplexity) = match gap {
        Some(gap) => (gap, Some(training::perplexity(runs))),
        None => (training::perplexity(runs), None),
    };
    let overview = vec![training::loss(runs), beside_loss, costs::memory(runs), costs::time(runs)];
    let training = [training::loss_scale, training::gradient_norm, training::learning_rate];
    let costs = [costs::memory_over_time, costs::memory_by_phase, costs::speed];
    vec![
        Section { title: "Overview", figures: overview },
        Section {
            title: "Training",
            figures: training.iter().map(|draw| draw(runs)).chain(perplexity).collect(),
        },
        Section { title: "Precision", figures: precision::figures(runs) },
        Section { title: "Memory and speed", figures: costs.map(|draw| draw(runs)).into() },
    ]
}
