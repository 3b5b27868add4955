//! A leaf of the schema, which is what Parquet stores as a column: its values, a row at a time.

use parquet::basic::{ConvertedType, LogicalType, Type};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::{ByteArray, DataType};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::schema::types::{ColumnDescPtr, ColumnDescriptor};
use serde_json::Value;

use super::pages::{Claimed, Pages};
use crate::text::json;
use crate::text::opened::Opened;

pub(super) struct Leaf {
    descriptor: ColumnDescPtr,
    reader: ColumnReader,
    claimed: Claimed,
    /// For each entry of the row, how many of the optional and repeated fields above it are there,
    definitions: Vec<i16>,
    /// and which of the lists above it gains an element. Both are empty if they can only be 0.
    repetitions: Vec<i16>,
    /// The values of the entries that are not null, last first.
    values: Vec<Stored>,
    entries: usize,
    next: usize,
}

/// A value that still shares its page or dictionary.
enum Stored {
    Bytes(ByteArray),
    Integer(i64),
    Float(f64),
    Bool(bool),
    Other,
}

impl Leaf {
    pub(super) fn open(file: &Opened, chunk: &ColumnChunkMetaData, rows: usize) -> Result<Self> {
        let (descriptor, claimed) = (chunk.column_descr_ptr(), Claimed::default());
        let pages = Pages::new(file.clone(), chunk, rows, claimed.clone())?;
        let reader = get_column_reader(descriptor.clone(), Box::new(pages));
        let (definitions, repetitions, values) = Default::default();
        Ok(Self {
            descriptor,
            reader,
            claimed,
            definitions,
            repetitions,
            values,
            entries: 0,
            next: 0,
        })
    }

    pub(super) fn next_row(&mut self) -> Result<()> {
        fn read<T: DataType>(
            reader: &mut ColumnReaderImpl<T>,
            [definitions, repetitions]: [&mut Vec<i16>; 2],
            stored: impl Fn(T::T) -> Stored,
        ) -> Result<(usize, Vec<Stored>)> {
            let mut values = Vec::new();
            match reader.read_records(1, Some(definitions), Some(repetitions), &mut values)? {
                (.., 0) => Err(ParquetError::EOF("a column ends before its row group".to_owned())),
                (.., entries) => Ok((entries, values.into_iter().rev().map(stored).collect())),
            }
        }

        self.claimed.reset();
        self.definitions.clear();
        self.repetitions.clear();
        self.next = 0;
        let levels = [&mut self.definitions, &mut self.repetitions];
        // Widened, 0.1 would be spelt 0.10000000149011612.
        let shortest = |float: f32| Stored::Float(float.to_string().parse().unwrap_or(f64::NAN));
        (self.entries, self.values) = match &mut self.reader {
            ColumnReader::ByteArrayColumnReader(it) => read(it, levels, Stored::Bytes),
            ColumnReader::Int32ColumnReader(it) => read(it, levels, |n| Stored::Integer(n.into())),
            ColumnReader::Int64ColumnReader(it) => read(it, levels, Stored::Integer),
            ColumnReader::FloatColumnReader(it) => read(it, levels, shortest),
            ColumnReader::DoubleColumnReader(it) => read(it, levels, Stored::Float),
            ColumnReader::BoolColumnReader(it) => read(it, levels, Stored::Bool),
            ColumnReader::Int96ColumnReader(it) => read(it, levels, |_| Stored::Other),
            ColumnReader::FixedLenByteArrayColumnReader(it) => read(it, levels, |_| Stored::Other),
        }?;
        Ok(())
    }

    /// About what the row's values take as JSON, where each element has its field's name again.
    pub(super) fn len(&self) -> usize {
        let names = self.descriptor.path().parts().iter().skip(1).map(String::len).sum::<usize>();
        self.values.iter().map(Stored::len).sum::<usize>() + self.entries.saturating_mul(names)
    }

    pub(super) fn entries(&self) -> usize {
        self.entries
    }

    pub(super) fn is_filled(&self) -> bool {
        self.values.iter().any(|value| value.len() > 0)
    }

    /// The definition level of the next entry.
    pub(super) fn definition(&self) -> i16 {
        self.definitions.get(self.next).copied().unwrap_or(0)
    }

    /// The repetition level of the next entry, which is 0 past the row's end.
    pub(super) fn repetition(&self) -> i16 {
        self.repetitions.get(self.next).copied().unwrap_or(0)
    }

    /// Passes an entry that has no value.
    pub(super) fn skip(&mut self) {
        self.next += 1;
    }

    /// The next entry's value, or what is wrong with it.
    pub(super) fn take(&mut self) -> Result<Value, String> {
        self.next += 1;
        let leaf = &*self.descriptor;
        let refusal = |fault: &str| format!("the field {:?} {fault}", leaf.path().string());
        let is_unsigned =
            matches!(leaf.converted_type(), ConvertedType::UINT_32 | ConvertedType::UINT_64);
        // JSON that is a whole field may be meant as text.
        let is_json = leaf.converted_type() == ConvertedType::JSON && leaf.path().parts().len() > 1;
        match self.values.pop().ok_or_else(|| refusal("is damaged"))? {
            Stored::Bytes(bytes) if has_json_type(leaf) => match str::from_utf8(bytes.data()) {
                Ok(text) if is_json => json::parse(text).map_err(|_| refusal("is bad JSON")),
                Ok(text) => Ok(text.into()),
                Err(_) => Err(refusal("is not UTF-8")),
            },
            Stored::Integer(number) if has_json_type(leaf) => Ok(match leaf.physical_type() {
                Type::INT32 if is_unsigned => (number as u32).into(),
                _ if is_unsigned => (number as u64).into(),
                _ => number.into(),
            }),
            Stored::Float(number) => Ok(number.into()),
            Stored::Bool(flag) => Ok(flag.into()),
            _ => Err(refusal(
                "is a date, a decimal or another type that JSON lacks; cast it to a string",
            )),
        }
    }
}

impl Stored {
    fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            _ => 1,
        }
    }
}

/// Whether the bytes or integers of `leaf` stand for themselves.
fn has_json_type(leaf: &ColumnDescriptor) -> bool {
    use ConvertedType::*;
    match leaf.logical_type_ref() {
        Some(logical) => matches!(
            logical,
            LogicalType::String | LogicalType::Enum | LogicalType::Json | LogicalType::Integer(_)
        ),
        None => !matches!(
            leaf.converted_type(),
            DECIMAL | DATE | TIME_MILLIS | TIME_MICROS | TIMESTAMP_MILLIS | TIMESTAMP_MICROS | BSON
        ),
    }
}
