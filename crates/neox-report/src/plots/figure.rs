//! A plot with its title and caption.

use plotly::{Layout, Trace};
use serde::Serialize;

pub(super) type Traces = Vec<Box<dyn Trace>>;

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
    pub(super) fn new(title: impl Into<String>, data: Traces, layout: Layout) -> Self {
        let plot = (!data.is_empty()).then_some(Plot { data, layout });
        Self { title: title.into(), caption: "", plot, advice: String::new() }
    }

    pub(super) fn caption(self, caption: &'static str) -> Self {
        Self { caption, ..self }
    }

    pub(super) fn advice(self, advice: impl Into<String>) -> Self {
        Self { advice: advice.into(), ..self }
    }

    /// The plot as JSON for a `<script>`, which no name in it can end or turn into a comment.
    pub fn script(&self) -> String {
        serde_json::to_string(&self.plot).expect("a plot is JSON").replace('<', "\\u003c")
    }
}
