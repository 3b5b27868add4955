//! Parquet: a document a row. Only the wanted columns are read, a page at a time.

use std::fs::File;
use std::path::Path;

use indicatif::ProgressBar;
use parquet::basic::Type;
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};

use super::{Content, Fields, MAX_RECORD_LEN, Record, Source, fields, panics};
use crate::{Error, Result, files};

type Reader = SerializedFileReader<File>;
type Column = ColumnReaderImpl<ByteArrayType>;

/// The columns that `fields` means in this file, which are checked to hold strings.
pub(super) fn select(path: &Path, fields: &Fields) -> Result<Vec<String>> {
    let reader = open(path)?;
    let names = fields.select(&column_names(&reader));
    find_columns(&reader, &names, path)?;
    Ok(names)
}

/// The rows of a file. `progress` advances by its size, in step with them.
pub(super) struct Rows<'a> {
    source: &'a Source,
    progress: &'a ProgressBar,
    reader: Reader,
    positions: Vec<usize>,
    next_group: usize,
    columns: Vec<Column>,
    left_in_group: i64,
    row: u64,
}

impl<'a> Rows<'a> {
    pub(super) fn open(source: &'a Source, progress: &'a ProgressBar) -> Result<Self> {
        let reader = open(&source.path)?;
        let positions = find_columns(&reader, &source.fields, &source.path)?;
        let columns = Vec::new();
        Ok(Self {
            source,
            progress,
            reader,
            positions,
            next_group: 0,
            columns,
            left_in_group: 0,
            row: 0,
        })
    }

    fn next_cells(&mut self) -> Result<Option<Vec<Option<ByteArray>>>, ParquetError> {
        while self.left_in_group <= 0 {
            if self.next_group == self.reader.num_row_groups() {
                return Ok(None);
            }
            let group = self.reader.get_row_group(self.next_group)?;
            let column = |&position: &usize| {
                let description = group.metadata().column(position).column_descr_ptr();
                Ok(Column::new(description, group.get_column_page_reader(position)?))
            };
            self.columns =
                self.positions.iter().map(column).collect::<Result<_, ParquetError>>()?;
            self.left_in_group = group.metadata().num_rows();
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
        Some(cells.and_then(|cells| {
            if cells.iter().flatten().map(ByteArray::len).sum::<usize>() > MAX_RECORD_LEN {
                let cause = format!("the text is over {} MiB", MAX_RECORD_LEN >> 20);
                return Err(Error::row(&source.path, line, cause));
            }
            // A null is empty text.
            let bytes =
                |cell: Option<ByteArray>| cell.map_or(Vec::new(), |cell| cell.data().into());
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
    let (file, _) = files::open(path)?;
    decode(path, || Reader::new(file))
}

/// Runs a step of the decoder, which answers some kinds of damage with a panic.
fn decode<T>(path: &Path, step: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    let cause = match panics::catch(step) {
        Some(Ok(value)) => return Ok(value),
        Some(Err(error)) => error.to_string(),
        None => "a page cannot be decoded".to_owned(),
    };
    Err(Error::file(path, format!("this is not Parquet, or is cut or damaged ({cause})")))
}

fn column_names(reader: &Reader) -> Vec<String> {
    let schema = reader.metadata().file_metadata().schema();
    schema.get_fields().iter().map(|field| field.name().to_owned()).collect()
}

fn find_columns(reader: &Reader, names: &[String], path: &Path) -> Result<Vec<usize>> {
    let leaves = reader.metadata().file_metadata().schema_descr().columns();
    let find = |name: &String| {
        let Some(position) =
            leaves.iter().position(|leaf| leaf.path().parts().first() == Some(name))
        else {
            return Err(Error::file(path, fields::lacking(name, column_names(reader).iter())));
        };
        let leaf = &leaves[position];
        let found = match leaf.physical_type() {
            _ if leaf.path().parts().len() > 1 || leaf.max_rep_level() > 0 => "nested".to_owned(),
            Type::BYTE_ARRAY => return Ok(position),
            other => other.to_string(),
        };
        Err(Error::file(path, format!("the field {name:?} is {found}, not a string")))
    };
    names.iter().map(find).collect()
}
