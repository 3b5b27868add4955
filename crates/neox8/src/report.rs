//! `neox8 report`.

use std::path::{Path, PathBuf};

use neox_report::Report;

use crate::config_args::typed_path;
use crate::output::{Failure, note, result};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  \
    neox8 report runs/first\n  \
    neox8 report runs/first runs/second runs/compare --out all.html")]
pub struct Args {
    /// Run folders, live or finished, or the folders of comparisons.
    #[arg(value_name = "RUN", required = true, value_parser = typed_path())]
    runs: Vec<PathBuf>,
    /// The file to write [default: report.html, in the folder if there is just one].
    #[arg(short, long, alias = "output", value_name = "FILE", value_parser = typed_path())]
    out: Option<PathBuf>,
}

pub fn run(Args { runs, out }: Args) -> Result<(), Failure> {
    let page = match (out, &runs[..]) {
        (Some(folder), _) if folder.is_dir() => Report::page_in(&folder),
        (Some(file), _) => file,
        (None, [run]) => Report::page_in(run),
        (None, _) => Report::page_in(Path::new("")),
    };
    let is_html = page.extension().is_some_and(|end| end == "html" || end == "htm");
    if page.is_file() && !is_html {
        let problem = format!("--out: {} exists, and is not an HTML file", page.display());
        return Err(Failure::BadInput(problem));
    }
    write(&Report::read(&runs)?, &page)
        .map_err(|error| Failure::BadInput(format!("{error}; name another file with --out")))?;
    result(page.display());
    Ok(())
}

pub fn write(report: &Report, page: &Path) -> Result<(), neox_report::Error> {
    report.notices().for_each(note);
    report.write(page)
}
