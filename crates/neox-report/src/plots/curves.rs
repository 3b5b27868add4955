//! A plot with lines and marks for each run, which one click in the legend hides together.

use plotly::common::{HoverInfo, Line, LineShape, Marker, MarkerSymbol, Mode};
use plotly::layout::Axis;
use plotly::{Layout, Scatter};

use super::figure::{Figure, Traces};
use super::style::{self, literal, run_colour, run_line};
use crate::run::Run;
use crate::series::{Point, extremes, means};

/// About one for each pixel of a plot's width.
pub(super) const STRETCHES: usize = 600;
/// A noisy line of more points than this is drawn as its mean.
pub(super) const SMOOTH_POINTS: usize = 120;
/// A line of fewer points than this has a dot at each, or a single one would not show.
const DOTTED_POINTS: usize = 3;

pub(super) type Curve = Box<Scatter<u64, f32>>;

pub(super) struct Curves<'a> {
    runs: &'a [Run],
    in_legend: Vec<bool>,
    traces: Traces,
}

impl<'a> Curves<'a> {
    /// Calls `draw` with each run and its number.
    pub fn of(runs: &'a [Run], draw: impl Fn(&mut Self, usize, &Run)) -> Self {
        let mut curves = Self { runs, in_legend: vec![false; runs.len()], traces: Vec::new() };
        runs.iter().enumerate().for_each(|(number, run)| draw(&mut curves, number, run));
        curves
    }

    /// Adds `points`, if there are any, as a line that `restyle` may change.
    pub fn add(&mut self, run: usize, points: &[Point], restyle: impl FnOnce(Curve) -> Curve) {
        if !points.is_empty() {
            let is_first = !std::mem::replace(&mut self.in_legend[run], true);
            self.traces.push(restyle(self.curve(run, points).show_legend(is_first)));
        }
    }

    pub fn line(&mut self, run: usize, points: &[Point]) {
        self.add(run, &extremes(points, STRETCHES), |curve| curve);
    }

    /// A figure that holds until it next changes.
    pub fn stairs(&mut self, run: usize, points: &[Point], hover: &str) {
        let mut changes = points.to_vec();
        changes.dedup_by_key(|&mut (_, value)| value);
        changes.extend(points.last());
        let stairs = run_line(run, self.runs.len()).shape(LineShape::Hv);
        self.add(run, &extremes(&changes, STRETCHES), |curve| {
            curve.mode(Mode::Lines).line(stairs).hover_template(hover)
        });
    }

    pub fn mean(&mut self, run: usize, points: &[Point]) {
        self.add(run, &means(points, SMOOTH_POINTS), |curve| curve);
    }

    /// The mean, and faintly behind all means, the extremes.
    pub fn noisy(&mut self, run: usize, points: &[Point]) {
        if points.len() > SMOOTH_POINTS {
            let faint = self.curve(run, &extremes(points, STRETCHES)).show_legend(false);
            let line = Line::new().color(run_colour(run)).width(1.0);
            self.traces.insert(0, faint.line(line).opacity(0.25).hover_info(HoverInfo::Skip));
        }
        self.mean(run, points);
    }

    pub fn validations(&mut self, run: usize, points: &[Point]) {
        let size = if points.len() > 40 { 4 } else { 7 };
        let diamond = Marker::new().symbol(MarkerSymbol::Diamond).size(size);
        self.marks(run, points, diamond, "validation at step %{x:,}: %{y:.5~g}");
    }

    pub fn best(&mut self, run: usize, point: Option<Point>) {
        let outline = Line::new().color("#1f2328").width(1.0);
        let star = Marker::new().symbol(MarkerSymbol::Star).size(16).line(outline);
        self.marks(run, point.as_slice(), star, "best validation, at step %{x:,}: %{y:.5~g}");
    }

    /// Steps at which `what` went wrong.
    pub fn crosses(&mut self, run: usize, points: &[Point], what: &str) {
        let outline = Line::new().color("#1f2328").width(0.7);
        let cross = Marker::new().symbol(MarkerSymbol::X).size(8).line(outline);
        self.marks(run, points, cross, &format!("step %{{x:,}}: {what}"));
    }

    fn marks(&mut self, run: usize, points: &[Point], marker: Marker, hover: &str) {
        let marker = marker.color(run_colour(run));
        self.add(run, &extremes(points, STRETCHES / 4), |curve| {
            curve.mode(Mode::Markers).marker(marker).hover_template(hover)
        });
    }

    fn curve(&self, run: usize, points: &[Point]) -> Curve {
        let (x, y) = points.iter().map(|&(step, value)| (step, value as f32)).unzip();
        Scatter::new(x, y)
            .name(literal(&self.runs[run].name))
            .legend_group(format!("run {run}"))
            .mode(if points.len() < DOTTED_POINTS { Mode::LinesMarkers } else { Mode::Lines })
            .line(run_line(run, self.runs.len()))
            .hover_template("step %{x:,}: %{y:.5~g}")
    }

    pub fn figure(self, title: impl Into<String>, layout: Layout) -> Figure {
        Figure::new(title, self.traces, layout)
    }

    pub fn over_steps(self, title: impl Into<String>, y: Axis) -> Figure {
        self.figure(title, over_steps(y))
    }
}

pub(super) fn over_steps(y: Axis) -> Layout {
    style::layout(style::axis("step").tick_format(",~f").zero_line(false), y)
}
