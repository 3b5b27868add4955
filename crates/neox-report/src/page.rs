//! The page: tables, warnings and figures. askama escapes all that is not marked as safe.

use std::path::Path;

use askama::Template;
use indicatif::{HumanBytes, HumanCount};

use crate::comparison::speed;
use crate::plots::{self, Section};
use crate::run::Run;
use crate::table::{Table, cell};
use crate::{Comparison, Error, Report, median, replace_file};

const PLOTLY: &str = include_str!(concat!(env!("OUT_DIR"), "/plotly.min.js"));

#[derive(Template)]
#[template(path = "report.html")]
struct Page<'a> {
    title: &'a str,
    comparisons: Vec<Table>,
    verdicts: Vec<String>,
    runs: Table,
    problems: Vec<String>,
    warnings: Vec<String>,
    sections: Vec<Section>,
    plotly: &'static str,
}

impl Report {
    /// Writes the page, in one piece even to a browser that is reloading it.
    pub fn write(&self, path: &Path) -> Result<(), Error> {
        let Report { title, runs, comparisons, .. } = self;
        let remarks = comparisons.iter().flat_map(Comparison::remarks);
        let warnings = runs.iter().flat_map(|Run { name, precision, .. }| {
            precision
                .warnings
                .iter()
                .map(move |(step, text)| format!("{name}, step {step}: {text}"))
        });
        let page = Page {
            title,
            comparisons: comparisons.iter().map(Comparison::table).collect(),
            verdicts: comparisons.iter().flat_map(Comparison::verdicts).collect(),
            runs: overview(runs),
            problems: remarks.chain(self.notices().map(str::to_owned)).collect(),
            warnings: warnings.collect(),
            sections: plots::sections(self),
            plotly: PLOTLY,
        };
        replace_file(path, &page.render().expect("nothing on the page can fail to display"))
    }
}

fn overview(runs: &[Run]) -> Table {
    let row = |Run { name, description, metrics, .. }: &Run| {
        let done = HumanCount(metrics.steps_done());
        let steps = match description.train_iters {
            Some(all) if all != done.0 => format!("{done} of {}", HumanCount(all)),
            _ => done.to_string(),
        };
        let loss = |loss: f64| format!("{loss:.4}");
        let speeds = metrics.steps.iter().map(|row| row.tokens_per_s).filter(|it| it.is_finite());
        vec![
            name.clone(),
            cell(description.label.as_ref(), String::clone),
            cell(description.device.as_ref(), String::clone),
            cell(description.parameters, HumanCount),
            steps,
            HumanCount(metrics.skipped()).to_string(),
            cell(metrics.steps.last().map(|row| row.loss), loss),
            cell(metrics.valid_loss(), loss),
            cell(metrics.best(), |(step, best)| format!("{best:.4} at step {}", HumanCount(step))),
            cell(metrics.peak_bytes(), HumanBytes),
            cell(median(speeds), speed),
        ]
    };
    let header = vec![
        "run",
        "precision",
        "device",
        "parameters",
        "steps",
        "skipped",
        "last loss",
        "validation loss",
        "best",
        "peak memory",
        "tokens/s",
    ];
    Table { header, rows: runs.iter().map(row).collect() }
}
