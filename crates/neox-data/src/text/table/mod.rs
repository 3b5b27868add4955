//! CSV and TSV: a document a row, whose fields the header names.

mod header;
pub(super) mod layout;
mod rows;

use std::io::BufRead;
use std::path::Path;

use serde_json::Value;

use super::decoding::{MAX_RECORD_LEN, open_decoded};
use super::json::Object;
use super::record::{Content, Record};
use super::{Fields, Source};
use crate::Result;
use crate::progress::note_once;
use header::Start;
use layout::{Column, Layout, SWALLOWED};
use rows::{Row, Rows};

/// So many rows show what spaces and separators at the ends mean.
const TELLING_ROWS: usize = 100;
/// How a list of turns starts in a cell that pandas wrote.
const PYTHON_TURNS: [&str; 3] = ["[{'role': ", "[{'content': ", "[{'from': "];

/// Whether text without a name to tell by is a table.
pub(super) fn is_table(path: &Path, fields: &Fields) -> Result<bool> {
    Ok(Start::read(path, fields)?.is_tabular())
}

/// Whether some row near its start names the `fields`.
pub(super) fn has_header(path: &Path, fields: &Fields) -> Result<bool> {
    Ok(Start::read(path, fields)?.header().is_ok())
}

/// Sets what `fields` means in this file, by its header, and checks its first rows.
pub(super) fn select(source: &mut Source, fields: &Fields) -> Result<()> {
    let path = &source.path;
    let header = Start::read(path, fields)?.header()?;
    if !header.is_first {
        let (path, line) = (path.display(), header.row.line);
        note_once(format_args!(
            "{path}: the header is line {line}, and what is above it is not read"
        ));
    }
    let rows = Rows::new(open_decoded(path)?, path, header.separator, header.row.line)?;
    let mut first = Vec::new();
    let mut room = MAX_RECORD_LEN;
    for row in rows.skip(1).take(TELLING_ROWS) {
        let row = row?;
        let len = row.cells.iter().map(|cell| size_of_val(cell) + cell.text.len()).sum();
        first.push(row);
        let Some(left) = room.checked_sub(len) else { break };
        room = left;
    }
    let layout = Layout::new(path, &header, &first);
    first.iter().try_for_each(|row| layout.is_data(row, path).map(drop))?;
    source.first_names = header.names.into_iter().filter(|name| !name.is_empty()).collect();
    (source.selection, source.layout) = (header.selection, layout);
    Ok(())
}

/// The rows below the header. A line on stderr names the first that is short, the first that may
/// be several, and the first that loses stray spaces.
pub(super) fn records<'a>(
    source: &'a Source,
    text: impl BufRead,
) -> Result<impl Iterator<Item = Result<Record<'a>>>> {
    let Source { path, layout, .. } = source;
    let [mut any_was_short, mut any_was_several, mut any_was_trimmed] = [false; 3];
    let mut record = move |row: Row| {
        if !layout.is_data(&row, path)? {
            return Ok(None);
        }
        let (path, line) = (path.display(), row.line);
        if !any_was_short && let Some(name) = layout.missing_from(&row) {
            note_once(format_args!(
                "{path}, line {line}: this row ends before {name:?}, which is empty then"
            ));
            any_was_short = true;
        }
        if !any_was_several && layout.may_swallow_rows(&row) {
            note_once(format_args!("{path}, line {line}: {SWALLOWED}, which are read as one text"));
            any_was_several = true;
        }
        let mut cells = Vec::with_capacity(layout.columns.len());
        for column in &layout.columns {
            let cell = row.cells.get(column.position);
            let (text, is_trimmed) = cell.map(|cell| column.text(cell)).unwrap_or_default();
            if is_trimmed && !std::mem::replace(&mut any_was_trimmed, true) {
                note_once(format_args!(
                    "{path}, line {line}: spaces around a cell are dropped, here and below; quote \
                     a cell to keep them"
                ));
            }
            cells.push(text.to_owned());
        }
        Ok(Some(Record { source, line, content: Content::Cells(cells) }))
    };
    let rows = Rows::new(text, path, layout.separator, layout.header_line)?;
    Ok(rows.filter_map(move |row| row.and_then(&mut record).transpose()))
}

/// The `cells` of a row under the names of their columns.
pub(super) fn object(source: &Source, cells: &[String]) -> Result<Object, String> {
    let field = |(Column { name, .. }, cell): (&Column, &String)| {
        if PYTHON_TURNS.iter().any(|start| cell.starts_with(start)) {
            return Err(format!(
                "the turns in {name:?} are written as Python prints them, which is not JSON; put \
                 the column through json.dumps, or save the table as JSON Lines"
            ));
        }
        Ok((name.clone(), Value::from(cell.as_str())))
    };
    source.layout.columns.iter().zip(cells).map(field).collect()
}
