//! What a table's header and first rows say of all its rows.

use std::path::Path;

use super::header::{Header, SEPARATORS, used};
use super::rows::{Cell, Row, quoting_advice};
use crate::progress::note_once;
use crate::text::selection::is_alike;
use crate::{Error, Result};

pub(super) const SWALLOWED: &str = "the quotes that start here hold what looks like several rows";
const SPACES: [char; 2] = [' ', '\t'];

#[derive(Default)]
pub(crate) struct Layout {
    pub(super) separator: u8,
    pub(super) header_line: u64,
    names: Vec<String>,
    /// The names that a file must have.
    needed: Vec<String>,
    /// The most cells in a row. It is over the header's if all rows end in a separator.
    width: usize,
    /// Whether the first rows show that quotes were put by a writer of CSV.
    has_true_quotes: bool,
    pub(super) columns: Vec<Column>,
}

/// A column that may be used.
pub(super) struct Column {
    pub name: String,
    pub position: usize,
    /// At the start of its cells, and at their end.
    spaces: [Spaces; 2],
}

/// What spaces at one end of an unquoted cell mean. pandas does not quote a cell for having them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Spaces {
    /// The header has them too, as in a file that is typed as `a, b`.
    Padding,
    /// All of the first rows have them, and the header has none, as in completions like ` yes`.
    Text,
    Stray,
}

impl Layout {
    /// A line on stderr names the columns whose spaces are kept, and needed ones that seem empty.
    pub(super) fn new(path: &Path, header: &Header, first: &[Row]) -> Self {
        let Header { row, separator, names, selection, .. } = header;
        let mut layout = Self {
            separator: *separator,
            header_line: row.line,
            names: names.clone(),
            needed: selection.needed().into_iter().map(Into::into).collect(),
            ..Self::default()
        };
        let is_data = |row: &&Row| layout.is_header(row) == Ok(false);
        let first: Vec<_> = first.iter().filter(is_data).collect();
        layout.width = first.iter().map(|row| row.cells.len()).min().unwrap_or(0).max(names.len());

        layout.has_true_quotes = row.cells.iter().any(|cell| cell.is_quoted)
            || first.iter().any(|row| layout.shows_true_quotes(row));

        let used = used(selection, names);
        for (position, name) in names.iter().enumerate() {
            if !used.contains(&name.as_str()) {
                continue;
            }
            let cells = first.iter().filter_map(|row| row.cells.get(position));
            let cells: Vec<_> = cells.filter(|cell| cell.is_filled()).collect();
            if cells.is_empty() && !first.is_empty() && layout.needed.contains(name) {
                let (path, rows) = (path.display(), first.len());
                note_once(format_args!("{path}: {name:?} is empty down to row {rows} at least"));
            }
            let spaces = [0, 1].map(|end| {
                let has_space = |cell: &Cell| spaces_at_ends(cell)[end];
                if has_space(&row.cells[position]) {
                    Spaces::Padding
                } else if cells.iter().any(|it| !it.is_quoted)
                    && cells.iter().all(|it| has_space(it))
                {
                    let (path, verb) = (path.display(), ["start", "end"][end]);
                    note_once(format_args!(
                        "{path}: the cells of {name:?} {verb} with a space, which is kept"
                    ));
                    Spaces::Text
                } else {
                    Spaces::Stray
                }
            });
            layout.columns.push(Column { name: name.clone(), position, spaces });
        }
        layout
    }

    /// Whether `row` is data, and not a header again or the end of a Markdown fence.
    pub(super) fn is_data(&self, row: &Row, path: &Path) -> Result<bool> {
        let refuse = |cause: String| Error::line(path, row.line, cause);
        let is_fence = matches!(&row.cells[..], [only] if !only.is_quoted && only.text == "```");
        if is_fence || self.is_header(row).map_err(refuse)? {
            return Ok(false);
        }
        let (cells, named) = (row.cells.len(), self.names.len());
        if cells > self.width || row.cells.iter().skip(named).any(Cell::is_filled) {
            return Err(refuse(format!(
                "this row has {cells} cells, but the header has {named}; put quotes around a text \
                 that has {:?} in it",
                char::from(self.separator)
            )));
        }
        // Text has too many commas for this to be sure, but few tabs.
        if self.separator == b'\t' && self.may_swallow_rows(row) {
            return Err(refuse(format!("{SWALLOWED}; {}", quoting_advice(self.separator))));
        }
        Ok(true)
    }

    /// The first of the needed columns that `row` ends before.
    pub(super) fn missing_from(&self, row: &Row) -> Option<&str> {
        let mut missing = self.names.iter().skip(row.cells.len());
        missing.find(|name| self.needed.contains(name)).map(String::as_str)
    }

    /// Files that were joined repeat their header, and must agree on it.
    fn is_header(&self, row: &Row) -> Result<bool, String> {
        // One name alone may well be a text.
        let telling = if self.needed.len() > 1 { &self.needed } else { &self.names };
        let cells = || row.cells.iter().map(|cell| cell.text.as_str());
        let has = |name: &String| cells().any(|cell| is_alike(cell, name));
        let has_within = |name: &String| {
            let mut parts = cells().flat_map(|cell| cell.split(SEPARATORS.map(char::from)));
            row.cells.len() == 1 && parts.any(|part| is_alike(part, name))
        };
        if !telling.iter().all(has) && (telling.len() == 1 || !telling.iter().all(has_within)) {
            return Ok(false);
        }
        let mut all = self.names.iter().zip(cells().chain(std::iter::repeat("")));
        if all.all(|(name, cell)| is_alike(cell, name)) {
            return Ok(true);
        }
        Err(format!(
            "another table starts here, with other columns or separators than line {}; give each \
             its own file",
            self.header_line
        ))
    }

    /// Whether `row` may be several, between two quotes that are part of their texts.
    pub(super) fn may_swallow_rows(&self, row: &Row) -> bool {
        !self.has_true_quotes && self.is_like_rows(row) && !self.shows_true_quotes(row)
    }

    /// Whether `row` has several lines, each of which would be a whole row but for the quotes.
    fn is_like_rows(&self, row: &Row) -> bool {
        let cells = || row.cells.iter().map(|cell| cell.text.as_str());
        let separator = char::from(self.separator);
        let is_row = |line: &str| line.split(separator).count() == self.names.len();
        self.names.len() > 1
            && cells().any(|cell| cell.contains('\n'))
            && Vec::from_iter(cells()).join(&separator.to_string()).lines().all(is_row)
    }

    /// Whether `row` has what only a writer that quotes makes: a doubled quote, or a text of lines.
    fn shows_true_quotes(&self, row: &Row) -> bool {
        let quotes = |mark| row.cells.iter().any(|cell| cell.is_quoted && cell.text.contains(mark));
        quotes('"') || (quotes('\n') && !self.is_like_rows(row))
    }
}

impl Column {
    /// The text of `cell`, and whether it has lost spaces that nothing explains.
    pub(super) fn text<'a>(&self, cell: &'a Cell) -> (&'a str, bool) {
        let mut text = cell.text.as_str();
        if cell.is_quoted {
            return (text, false);
        }
        if self.spaces[0] != Spaces::Text {
            text = text.trim_start_matches(SPACES);
        }
        if self.spaces[1] != Spaces::Text {
            text = text.trim_end_matches(SPACES);
        }
        let mut ends = self.spaces.into_iter().zip(spaces_at_ends(cell));
        (text, ends.any(|end| end == (Spaces::Stray, true)) && !text.is_empty())
    }
}

fn spaces_at_ends(cell: &Cell) -> [bool; 2] {
    [cell.text.starts_with(SPACES), cell.text.ends_with(SPACES)]
}
