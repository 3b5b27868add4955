//! Finds a table's header, and with it the separator: the first row that names the wanted fields.

use std::cmp::Reverse;
use std::io::Read;
use std::path::Path;

use super::rows::{Cell, FORMAT, NO_SEPARATOR, Row, Rows};
use crate::text::decoding::{checked_as, open_decoded};
use crate::text::opened::is_pipe;
use crate::text::selection::{Selection, is_alike};
use crate::text::{Fields, Names};
use crate::{Error, Result};

pub(super) const SEPARATORS: [u8; 3] = [b',', b';', b'\t'];
/// The header lies within so many lines,
const SEARCHED_LINES: u64 = 100;
/// and bytes.
const SEARCHED_LEN: usize = 256 << 10;
/// Longer than the name of a column, and shorter than most lines of prose.
const MAX_NAME_LEN: usize = 32;

pub(super) struct Header {
    pub row: Row,
    pub separator: u8,
    /// Of each column, in the wanted spelling. It may be empty.
    pub names: Vec<String>,
    pub selection: Selection,
    /// Whether it has only empty rows above it.
    pub is_first: bool,
}

/// The start of a file, as rows under each separator that it may have.
pub(super) struct Start<'a> {
    path: &'a Path,
    fields: &'a Fields,
    bytes: Vec<u8>,
    readings: Vec<(u8, Vec<Row>)>,
}

impl<'a> Start<'a> {
    pub(super) fn read(path: &'a Path, fields: &'a Fields) -> Result<Self> {
        let mut bytes = Vec::new();
        let mut text = open_decoded(path)?.take(SEARCHED_LEN as u64);
        text.read_to_end(&mut bytes).map_err(Error::reading(path))?;
        if bytes.len() == SEARCHED_LEN {
            bytes.truncate(bytes.iter().rposition(|&byte| byte == b'\n').unwrap_or(0));
        }
        let first_line = bytes.split(|&byte| byte == b'\n').next().unwrap_or_default();
        let (separators, line) = match first_line.strip_prefix(b"\"").unwrap_or(first_line) {
            // Excel's own way to name the separator.
            [b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', separator, ..] => (vec![*separator], 2),
            _ => (SEPARATORS.to_vec(), 1),
        };
        let reading = |separator| Ok((separator, readable_rows(&bytes, path, separator, line)?));
        let readings = separators.into_iter().map(reading).collect::<Result<_>>()?;
        Ok(Self { path, fields, bytes, readings })
    }

    /// Whether it starts with a header, or has rows of one width under what could be one.
    pub(super) fn is_tabular(&self) -> bool {
        let is_name = |cell: &Cell| cell.text.len() <= MAX_NAME_LEN;
        let has_rows = self.likeliest().is_some_and(|Guess { row, alike, rows, .. }| {
            alike >= 2 && 2 * alike > rows && row.cells.iter().all(is_name)
        });
        // A list of prompts, a line each, often has a comma in each.
        let may_be_prompts = self.fields.answers_are_optional && self.fields.names == Names::Usual;
        match self.named() {
            Some((_, index, _)) => index == 0 || has_rows,
            None => has_rows && !may_be_prompts,
        }
    }

    pub(super) fn header(mut self) -> Result<Header> {
        let Some((reading, index, selection)) = self.named() else { return Err(self.lack()) };
        let (separator, mut rows) = self.readings.swap_remove(reading);
        let row = rows.remove(index);
        let names = names(&row, self.fields);
        let refuse = |cause: String| Err(Error::line(self.path, row.line, cause));

        // One name alone may be a text in a table with other names.
        let wanted = self.fields.wanted();
        let known: Vec<_> = names.iter().filter(|name| wanted.contains(name)).collect();
        let is_as_full = |above: &&Row| above.filled() >= row.filled().max(2);
        if let [name] = known[..]
            && let Some(above) = rows[..index].iter().find(is_as_full)
        {
            return refuse(format!(
                "this row has {name:?}, but the header may be line {}, {:?}; if so, choose among \
                 those with --fields, and if not, delete the lines above this one",
                above.line,
                self::names(above, self.fields)
            ));
        }
        for name in used(&selection, &names) {
            let mut columns = (1..).zip(&names).filter(|(_, own)| **own == name);
            if let (Some((first, _)), Some((second, _))) = (columns.next(), columns.next()) {
                return refuse(format!(
                    "columns {first} and {second} are both named {name:?}; rename one"
                ));
            }
        }
        // Nothing says which separator one column has, and so none of them divides its text.
        let separator = if names.len() == 1 { NO_SEPARATOR } else { separator };
        Ok(Header { row, separator, names, selection, is_first: index == 0 })
    }

    /// The reading and the row in it that first have the fields.
    fn named(&self) -> Option<(usize, usize, Selection)> {
        let mut found = Vec::new();
        for (reading, (_, rows)) in self.readings.iter().enumerate() {
            let select = |(index, row)| {
                Some((reading, index, Selection::new(self.fields, &names(row, self.fields)).ok()?))
            };
            found.extend(rows.iter().enumerate().filter_map(select).take(2));
        }
        let row = |&(reading, index, _): &(usize, usize, _)| &self.readings[reading].1[index];
        found.sort_by_key(|it| (row(it).line, Reverse(row(it).cells.len())));
        // A title may be a column's name, as `Text` above `id,text` is.
        let is_title = |first: &_, next: &(_, usize, _)| {
            row(first).filled() == 1 && row(next).filled() > 1 && next.1 <= 1
        };
        let after_title = found.iter().position(|next| is_title(&found[0], next));
        found.into_iter().nth(after_title.unwrap_or(0))
    }

    /// The first row of the width that most rows share, under the separator that most agree on.
    fn likeliest(&self) -> Option<Guess<'_>> {
        let guesses = self.readings.iter().flat_map(|(_, rows)| {
            let is_wide = |row: &&Row| row.cells.len() > 1 && 2 * row.filled() > row.cells.len();
            rows.iter().filter(is_wide).map(|row| {
                let alike = rows.iter().filter(|it| it.cells.len() == row.cells.len()).count();
                Guess { row, alike, rows: rows.len() }
            })
        });
        guesses.min_by_key(|guess| (Reverse(guess.alike), guess.row.line))
    }

    /// Why no row is the header.
    fn lack(&self) -> Error {
        if let Err(error) = checked_as(&self.bytes, self.path, 1, FORMAT) {
            return error;
        }
        let likeliest = self.likeliest().filter(|guess| 2 * guess.alike > guess.rows);
        let first = self.readings.iter().filter_map(|(_, rows)| rows.first());
        let first = first.min_by_key(|row| (row.line, Reverse(row.cells.len())));
        let named = self.fields.names.to_string();
        let is_named = |cell: &Cell| {
            cell.is_filled() && named.split([',', '+']).any(|it| is_alike(&cell.text, it))
        };
        let rows = self.readings.iter().flat_map(|(_, rows)| rows);
        let partial = rows.filter(|row| row.cells.iter().any(is_named)).min_by_key(|row| row.line);
        let Some(row) = partial.or(likeliest.map(|guess| guess.row)).or(first) else {
            return Error::file(self.path, "this table has no header and no rows");
        };
        let mut names = names(row, self.fields);
        names.retain(|name| !name.is_empty());
        names.iter_mut().for_each(|name| name.truncate(name.floor_char_boundary(2 * MAX_NAME_LEN)));
        let cause = Selection::new(self.fields, &names).err().unwrap_or_default();
        let advice = "if this line is no header, add one that names the columns";
        let or_text = if is_pipe(self.path) { ", or save plain text as a .txt file" } else { "" };
        Error::line(self.path, row.line, format!("{cause}; {advice}{or_text}"))
    }
}

/// The names of the columns that `selection` may read, in a table that has those `present`.
pub(super) fn used<'a>(selection: &'a Selection, present: &[String]) -> Vec<&'a str> {
    let others = selection.fallbacks().filter(|name| !selection.only_looks_at(name));
    selection.needed().into_iter().chain(selection.unnamed_parts(present)).chain(others).collect()
}

/// A row that may be the header, which so many of all rows are as wide as.
struct Guess<'a> {
    row: &'a Row,
    alike: usize,
    rows: usize,
}

/// A title may be any text, so a line that starts no row is passed over.
fn readable_rows(bytes: &[u8], path: &Path, separator: u8, mut line: u64) -> Result<Vec<Row>> {
    let mut found = Vec::new();
    while line <= SEARCHED_LINES {
        let mut rows = Rows::new(bytes, path, separator, line)?;
        while rows.line() <= SEARCHED_LINES {
            match rows.next() {
                Some(Ok(row)) => found.push(row),
                Some(Err(_)) => break,
                None => return Ok(found),
            }
        }
        line = rows.line() + 1;
    }
    Ok(found)
}

/// The cells of `row` as names. One that is wanted in another case takes that spelling, unless
/// another column has it.
fn names(row: &Row, fields: &Fields) -> Vec<String> {
    let (wanted, cells) = (fields.wanted(), || row.cells.iter().map(|cell| cell.text.trim()));
    let spelt = |own: &str| {
        let is_free = |name: &str| !cells().any(|other| other == name);
        let is_exact = wanted.iter().any(|name| *name == own);
        let other = wanted.iter().find(|name| !is_exact && is_alike(own, name) && is_free(name));
        other.map_or_else(|| own.to_owned(), ToString::to_string)
    };
    cells().map(spelt).collect()
}
