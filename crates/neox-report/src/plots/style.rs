//! What all plots share: colours, axes, and the treatment of names.

use plotly::Layout;
use plotly::common::{DashType, ExponentFormat, Font, Label, Line};
use plotly::layout::{Axis, HoverMode, Margin};

/// Okabe and Ito's colours, which the colour-blind can tell apart, less the yellow; then three more.
const RUN_COLOURS: [&str; 10] = [
    "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#222222", "#7b3294",
    "#8c6d31", "#999999",
];
/// The parts of a stack are paler, so as not to be taken for runs.
const PART_COLOURS: [&str; 7] =
    ["#77aadd", "#99ddff", "#44bb99", "#ee8866", "#eedd88", "#cccccc", "#ffaabb"];
const LONGEST_NAME: usize = 44;

/// The height of a plot in pixels, without its legend.
const HEIGHT: usize = 290;

pub(super) fn run_colour(run: usize) -> &'static str {
    RUN_COLOURS[run % RUN_COLOURS.len()]
}

/// Precisions often give the same curve, so a line is thinner than those of the runs before it.
pub(super) fn run_line(run: usize, runs: usize) -> Line {
    let dashes = [DashType::Solid, DashType::Dash, DashType::Dot, DashType::DashDot];
    let dash = dashes[run / RUN_COLOURS.len() % dashes.len()].clone();
    let later = (runs - 1 - run) as f64;
    let width = if runs <= 4 { 1.4 + 1.1 * later } else { 1.4 };
    Line::new().color(run_colour(run)).dash(dash).width(width)
}

pub(super) fn part_colour(part: usize) -> &'static str {
    PART_COLOURS[part % PART_COLOURS.len()]
}

/// A user's text as plotly will show it letter for letter. Left as it is, plotly would take tags in
/// it for links and styles, and `%{..}` for a template. A long one loses its middle.
pub(super) fn literal(text: &str) -> String {
    let mut letters: Vec<char> = text.chars().collect();
    if letters.len() > LONGEST_NAME {
        letters.splice(LONGEST_NAME / 2..=letters.len() - LONGEST_NAME / 2, ['…']);
    }
    let escape = |letter: char| match letter {
        '<' | '>' | '&' | '%' | '$' => format!("&#{};", u32::from(letter)),
        _ => letter.to_string(),
    };
    letters.into_iter().map(escape).collect()
}

pub(super) fn axis(title: impl AsRef<str>) -> Axis {
    Axis::new()
        .title(title.as_ref())
        .auto_margin(true)
        .grid_color("#e6eaef")
        .zero_line_color("#b7bfc7")
        .exponent_format(ExponentFormat::SmallE)
}

pub(super) fn layout(x: Axis, y: Axis) -> Layout {
    Layout::new()
        .x_axis(x)
        .y_axis(y)
        .height(HEIGHT)
        .show_legend(true)
        .hover_mode(HoverMode::Closest)
        .hover_label(Label::new().name_length(-1))
        .margin(Margin::new().top(24).right(16).bottom(44).left(64))
        .font(Font::new().family("system-ui, sans-serif").size(12).color("#1f2328"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_holds_no_tag_entity_or_template_and_keeps_both_ends() {
        assert_eq!(literal("<b>&lt;%{y}$"), "&#60;b&#62;&#38;lt;&#37;{y}&#36;");
        let long = literal(&format!("start{}end", "é".repeat(100)));
        assert!(long.starts_with("start") && long.contains('…') && long.ends_with("end"));
        assert_eq!(long.chars().count(), LONGEST_NAME);
    }
}
