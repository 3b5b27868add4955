//! Parquet: a document a row. Only the wanted columns are read, a page at a time.

mod pages;

use std::path::Path;

use indicatif::ProgressBar;
use parquet::basic::{ConvertedType, LogicalType, Type};
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::ColumnDescriptor;
use serde_json::Value;

use super::decoding::MAX_RECORD_LEN;
use super::json::Object;
use super::opened::Opened;
use super::record::{Content, Record};
use super::selection::Selection;
use super::{Fields, Source, panics};
use crate::{Error, Result};
use pages::{OverLimit, Pages};

type Reader = SerializedFileReader<Opened>;
type Column = ColumnReaderImpl<ByteArrayType>;

/// Sets what `fields` means in this file, and the columns to read, which are checked to hold
/// strings.
pub(super) fn select(source: &mut Source, fields: &Fields) -> Result<()> {
    let reader = open(&source.path)?;
    let refuse = |cause| Error::file(&source.path, cause);
    let schema = reader.metadata().file_metadata().schema();
    let names: Vec<_> = schema.get_fields().iter().map(|field| field.name().to_owned()).collect();
    let selection = Selection::new(fields, &names).map_err(refuse)?;

    let (needed, unnamed) = (selection.needed(), selection.unnamed_parts(&names));
    let (mut columns, mut unread) = (Vec::new(), Vec::new());
    for name in needed.iter().chain(&unnamed).copied().chain(selection.fallbacks()) {
        let Some((position, leaf)) = find_column(&reader, name) else { continue };
        let is_wanted = needed.contains(&name) || unnamed.contains(&name);
        match other_kind(leaf) {
            // Arrow gives this type to a column of nothing but nulls.
            _ if leaf.logical_type_ref() == Some(&LogicalType::Unknown) => {}
            _ if columns.iter().any(|column| column == name) => {}
            None if is_wanted || leaf.converted_type() == ConvertedType::UTF8 => {
                columns.push(name.to_owned());
            }
            Some(kind) if needed.contains(&name) => {
                return Err(refuse(format!("the field {name:?} is {kind}, not a string")));
            }
            Some(_) if is_always_null(&reader, position) => {}
            Some(kind) if is_wanted => return Err(refuse(selection.unusable_part(name, &kind))),
            Some(_) if leaf.max_rep_level() > 0 => unread.push(name.to_owned()),
            _ => {}
        }
    }
    source.lists = unread;
    (source.selection, source.first_names, source.columns) = (selection, names, columns);
    Ok(())
}

/// Whether the statistics say that a leaf has no value. An empty list has none either.
fn is_always_null(reader: &Reader, position: usize) -> bool {
    reader.metadata().row_groups().iter().map(|group| group.column(position)).all(|chunk| {
        let nulls = chunk.statistics().and_then(|statistics| statistics.null_count_opt());
        nulls.is_some_and(|nulls| i64::try_from(nulls) == Ok(chunk.num_values()))
    })
}

/// The `cells` of a row under the names of their columns. A list is not read, and counts as filled.
pub(super) fn object(source: &Source, cells: &[Option<Vec<u8>>]) -> Result<Object, String> {
    let field = |(name, cell): (&String, &Option<Vec<u8>>)| {
        let text = cell.clone().map(String::from_utf8).transpose();
        let text = text.map_err(|_| format!("the field {name:?} is not UTF-8"))?;
        Ok((name.clone(), text.map_or(Value::Null, Value::String)))
    };
    let lists = source.lists.iter().map(|name| Ok((name.clone(), Value::Bool(true))));
    source.columns.iter().zip(cells).map(field).chain(lists).collect()
}

/// The rows of a file. `progress` advances by its size, in step with them.
pub(super) struct Rows<'a> {
    source: &'a Source,
    progress: &'a ProgressBar,
    reader: Reader,
    file: Opened,
    positions: Vec<usize>,
    next_group: usize,
    columns: Vec<Column>,
    left_in_group: i64,
    row: u64,
}

impl<'a> Rows<'a> {
    pub(super) fn open(source: &'a Source, progress: &'a ProgressBar) -> Result<Self> {
        let reader = open(&source.path)?;
        let position = |name: &String| Some(find_column(&reader, name)?.0);
        let positions = source.columns.iter().map(position).collect::<Option<_>>();
        let positions = positions
            .ok_or_else(|| Error::file(&source.path, "the file changed while it was being read"))?;
        Ok(Self {
            source,
            progress,
            reader,
            file: Opened::open(&source.path)?,
            positions,
            next_group: 0,
            columns: Vec::new(),
            left_in_group: 0,
            row: 0,
        })
    }

    fn next_cells(&mut self) -> Result<Option<Vec<Option<ByteArray>>>, ParquetError> {
        // With no column to run out, a damaged count of rows would go on for ever.
        if self.positions.is_empty() {
            return Ok(None);
        }
        while self.left_in_group <= 0 {
            if self.next_group == self.reader.num_row_groups() {
                return Ok(None);
            }
            let group = self.reader.metadata().row_group(self.next_group);
            let column = |&position: &usize| {
                let chunk = group.column(position);
                let pages = Pages::new(self.file.clone(), chunk, group.num_rows().try_into()?)?;
                Ok(Column::new(chunk.column_descr_ptr(), Box::new(pages)))
            };
            self.columns =
                self.positions.iter().map(column).collect::<Result<_, ParquetError>>()?;
            self.left_in_group = group.num_rows();
            self.next_group += 1;
        }
        self.left_in_group -= 1;
        self.columns.iter_mut().map(next_cell).collect::<Result<_, _>>().map(Some)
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
        let cells = decode(&source.path, || self.next_cells()).transpose()?;
        self.row += 1;
        self.progress.inc(self.bytes_before(self.row) - self.bytes_before(self.row - 1));
        let line = self.row;
        Some(cells.and_then(|mut cells| {
            for (name, cell) in source.columns.iter().zip(&mut cells) {
                if source.selection.only_looks_at(name) {
                    *cell = cell.take().filter(|cell| !cell.is_empty()).map(|_| "filled".into());
                }
            }
            if cells.iter().flatten().map(ByteArray::len).sum::<usize>() > MAX_RECORD_LEN {
                let cause = format!("the text is over {} MiB", MAX_RECORD_LEN >> 20);
                return Err(Error::row(&source.path, line, cause));
            }
            let bytes = |cell: Option<ByteArray>| cell.map(|cell| cell.data().into());
            let content = Content::Row(cells.into_iter().map(bytes).collect());
            Ok(Record { source, line, content })
        }))
    }
}

fn next_cell(column: &mut Column) -> Result<Option<ByteArray>, ParquetError> {
    let mut values = Vec::new();
    match column.read_records(1, Some(&mut Vec::new()), None, &mut values)? {
        (0, ..) => Err(ParquetError::EOF("a column ends before its row group".to_owned())),
        _ => Ok(values.pop()),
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

/// The first leaf under the field `name`, and its place among all leaves.
fn find_column<'a>(reader: &'a Reader, name: &str) -> Option<(usize, &'a ColumnDescriptor)> {
    let leaves = reader.metadata().file_metadata().schema_descr().columns();
    let mut leaves = leaves.iter().map(AsRef::<ColumnDescriptor>::as_ref).enumerate();
    leaves.find(|(_, leaf)| leaf.path().parts().first().is_some_and(|field| field == name))
}

/// What `leaf` holds, unless that is a string a row.
fn other_kind(leaf: &ColumnDescriptor) -> Option<String> {
    match leaf.physical_type() {
        _ if leaf.path().parts().len() > 1 || leaf.max_rep_level() > 0 => Some("nested".to_owned()),
        Type::BYTE_ARRAY => None,
        other => Some(other.to_string()),
    }
}
