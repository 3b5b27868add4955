//! A table of text, for the terminal and for the page.

use std::fmt;

/// Names in the first column, and figures in the others.
pub(crate) struct Table {
    pub header: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header: Vec<_> = self.header.iter().map(|&name| name.to_owned()).collect();
        let lines = || [&header].into_iter().chain(&self.rows);
        let widest = |column: usize| lines().map(|line| line[column].chars().count()).max();
        let widths: Vec<_> = (0..header.len()).filter_map(widest).collect();
        let pad = |(column, (cell, &width)): (usize, (&String, &usize))| match column {
            0 => format!("{cell:<width$}"),
            _ => format!("  {cell:>width$}"),
        };
        let line = |cells: &Vec<String>| cells.iter().zip(&widths).enumerate().map(pad).collect();
        f.write_str(&lines().map(line).collect::<Vec<String>>().join("\n"))
    }
}

/// The cell of a figure, or a dash where there is none.
pub(crate) fn cell<T, S: ToString>(figure: Option<T>, show: impl FnOnce(T) -> S) -> String {
    figure.map_or("-".to_owned(), |figure| show(figure).to_string())
}
