//! Parquet: a document a row. Only the wanted columns are read, a page at a time.

mod leaf;
mod nesting;
mod pages;

use std::path::Path;

use indicatif::ProgressBar;
use parquet::basic::ConvertedType;
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::SchemaDescriptor;
use serde_json::Value;

use super::decoding::MAX_RECORD_LEN;
use super::json::Object;
use super::opened::Opened;
use super::record::{Content, Record};
use super::selection::Selection;
use super::{Fields, Source, panics};
use crate::{Error, Result};
use leaf::Leaf;
use nesting::Node;
use pages::OverLimit;

type Reader = SerializedFileReader<Opened>;

/// Twice what JSON may have, since a list takes two.
const MAX_DEPTH: usize = 256;

/// Sets what `fields` means in this file, and the columns to read: first those that it needs.
pub(super) fn select(source: &mut Source, fields: &Fields) -> Result<()> {
    let reader = open(&source.path)?;
    let schema = reader.metadata().file_metadata().schema_descr();
    let names = schema.root_schema().get_fields().iter().map(|field| field.name().to_owned());
    let names: Vec<_> = names.collect();
    let selection =
        Selection::new(fields, &names).map_err(|cause| Error::file(&source.path, cause))?;

    let (needed, unnamed) = (selection.needed(), selection.unnamed_parts(&names));
    for name in needed.iter().chain(&unnamed).copied().chain(selection.fallbacks()) {
        let leaves: Vec<_> =
            leaves_of(schema, name).into_iter().map(|at| schema.column(at)).collect();
        let Some(first) = leaves.first() else { continue };
        if leaves.iter().any(|leaf| leaf.path().parts().len() > MAX_DEPTH) {
            let cause = format!("the field {name:?} is nested over {MAX_DEPTH} deep");
            return Err(Error::file(&source.path, cause));
        }
        let may_be_text =
            first.converted_type() == ConvertedType::UTF8 || first.max_rep_level() > 0;
        if (may_be_text || !selection.only_looks_at(name))
            && !source.columns.iter().any(|it| it == name)
        {
            source.columns.push(name.to_owned());
        }
    }
    (source.selection, source.first_names) = (selection, names);
    Ok(())
}

/// The rows of a file. `progress` advances by its size, in step with them.
pub(super) struct Rows<'a> {
    source: &'a Source,
    progress: &'a ProgressBar,
    reader: Reader,
    file: Opened,
    columns: Vec<Column<'a>>,
    next_group: usize,
    left_in_group: i64,
    row: u64,
}

struct Column<'a> {
    name: &'a str,
    node: Node,
    /// Of its leaves, among all.
    positions: Vec<usize>,
    /// In the current row group.
    leaves: Vec<Leaf>,
    /// Whether only a record of another shape than the file's would use it.
    is_fallback: bool,
    is_only_looked_at: bool,
}

impl<'a> Rows<'a> {
    pub(super) fn open(source: &'a Source, progress: &'a ProgressBar) -> Result<Self> {
        let Source { path, selection, first_names, .. } = source;
        let reader = open(path)?;
        let schema = reader.metadata().file_metadata().schema_descr();
        let wanted = [selection.needed(), selection.unnamed_parts(first_names)].concat();
        let column = |name: &'a String| {
            let positions = leaves_of(schema, name);
            Some(Column {
                name,
                node: Node::new(schema.get_column_root(*positions.first()?))?,
                positions,
                leaves: Vec::new(),
                is_fallback: !wanted.contains(&name.as_str()),
                is_only_looked_at: selection.only_looks_at(name),
            })
        };
        let columns = source.columns.iter().map(column).collect::<Option<_>>();
        let columns =
            columns.ok_or_else(|| Error::file(path, "the file changed while it was being read"))?;
        let file = Opened::open(path)?;
        Ok(Self {
            source,
            progress,
            reader,
            file,
            columns,
            next_group: 0,
            left_in_group: 0,
            row: 0,
        })
    }

    /// Has every leaf read the next row, if there is one.
    fn advance(&mut self) -> Result<Option<()>, ParquetError> {
        // With no column to run out, a damaged count of rows would go on for ever.
        if self.columns.is_empty() {
            return Ok(None);
        }
        while self.left_in_group <= 0 {
            if self.next_group == self.reader.num_row_groups() {
                return Ok(None);
            }
            let group = self.reader.metadata().row_group(self.next_group);
            let leaf = |&at: &usize| {
                Leaf::open(&self.file, group.column(at), group.num_rows().try_into()?)
            };
            for column in &mut self.columns {
                column.leaves = column.positions.iter().map(leaf).collect::<Result<_, _>>()?;
            }
            self.left_in_group = group.num_rows();
            self.next_group += 1;
        }
        self.left_in_group -= 1;
        self.columns.iter_mut().flat_map(|it| &mut it.leaves).try_for_each(Leaf::next_row).map(Some)
    }

    fn content(&mut self) -> Result<Content, String> {
        let (mut object, mut len, mut entries) = (Object::new(), 0, 0);
        let mut has_its_text = true;
        for Column { name, node, leaves, is_fallback, is_only_looked_at, .. } in &mut self.columns {
            let own_len: usize = leaves.iter().map(Leaf::len).sum();
            let value = if *is_only_looked_at {
                Ok(leaves.iter().any(Leaf::is_filled).then_some("filled").into())
            } else if len + own_len > MAX_RECORD_LEN {
                Err(format!("the text is over {} MiB", MAX_RECORD_LEN >> 20))
            } else {
                len += own_len;
                entries += leaves.iter().map(Leaf::entries).sum::<usize>();
                node.read(leaves)
            };
            // A row of strings has no use for the other columns, which may hold anything.
            if *is_fallback && has_its_text && value.is_err() {
                continue;
            }
            let value = value?;
            has_its_text &= *is_fallback || value.is_string();
            object.insert((*name).to_owned(), value);
        }
        Ok(Content::Row { object, size: len + entries * size_of::<(String, Value)>() })
    }

    fn bytes_before(&self, row: u64) -> u64 {
        let rows = self.reader.metadata().file_metadata().num_rows().max(1);
        (self.source.bytes as f64 * (row as f64 / rows as f64).min(1.0)) as u64
    }
}

impl<'a> Iterator for Rows<'a> {
    type Item = Result<Record<'a>>;

    fn next(&mut self) -> Option<Self::Item> {
        let source = self.source;
        let advanced = decode(&source.path, || self.advance()).transpose()?;
        self.row += 1;
        self.progress.inc(self.bytes_before(self.row) - self.bytes_before(self.row - 1));
        let line = self.row;
        Some(advanced.and_then(|()| {
            let content = self.content().map_err(|cause| Error::row(&source.path, line, cause))?;
            Ok(Record { source, line, content })
        }))
    }
}

fn open(path: &Path) -> Result<Reader> {
    let file = Opened::open(path)?;
    decode(path, || Reader::new(file))
}

/// Runs a step of the decoder, which answers some kinds of damage with a panic.
fn decode<T>(path: &Path, step: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    let cause = match panics::catch(step) {
        Some(Ok(value)) => return Ok(value),
        Some(Err(ParquetError::External(error))) if error.is::<OverLimit>() => {
            return Err(Error::file(path, error));
        }
        Some(Err(error)) => error.to_string(),
        None => "a page cannot be decoded".to_owned(),
    };
    Err(Error::file(path, format!("this is not Parquet, or is cut or damaged ({cause})")))
}

/// The places among all leaves of those under the first field that is called `name`.
fn leaves_of(schema: &SchemaDescriptor, name: &str) -> Vec<usize> {
    let field = schema.root_schema().get_fields().iter().position(|field| field.name() == name);
    (0..schema.num_columns()).filter(|&at| Some(schema.get_column_root_idx(at)) == field).collect()
}
