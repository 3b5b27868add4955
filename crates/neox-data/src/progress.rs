//! What long jobs show on stderr.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::{Mutex, PoisonError};

use indicatif::{ProgressBar, ProgressStyle};

use crate::printable;

/// A bar over `total` bytes. It draws on stderr if that is a terminal, and clears when dropped.
pub(crate) fn byte_bar(label: String, total: Option<u64>) -> ProgressBar {
    let template = "{prefix} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is well formed");
    total
        .map_or_else(ProgressBar::no_length, ProgressBar::new)
        .with_style(style)
        .with_prefix(printable(label))
}

/// Writes a line. Unlike `eprintln!`, it does not panic when a reader such as `head` has gone.
pub(crate) fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(text));
}

/// The same, unless this process has said it before, as of a file that it reads several times.
pub(crate) fn note_once(text: impl Display) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().unwrap_or_else(PoisonError::into_inner).insert(text.to_string()) {
        note(text);
    }
}
