//! One self-contained HTML page of plots from run folders.
//!
//! A [`Report`] reads runs that are live or finished, and the folders of `neox8 compare`, whose
//! results are a [`Comparison`].
//!
//! ```no_run
//! let report = neox_report::Report::read(&["runs/fp32", "runs/8bit"])?;
//! report.write("report.html".as_ref())?;
//! # Ok::<(), neox_report::Error>(())
//! ```

mod comparison;
mod error;
mod files;
mod noise;
mod page;
mod plots;
mod report;
mod run;
mod series;
mod table;

pub use comparison::{Comparison, Noise, Outcome, Status};
pub use error::Error;
pub use files::{read_json, read_rows, replace_file};
pub use noise::GapTest;
pub use report::Report;
pub use run::Metrics;
pub use series::median;
