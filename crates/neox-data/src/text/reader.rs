//! Reads a file of any format: its start, to check it, and then its records.

use std::path::Path;

use indicatif::ProgressBar;
use serde::de::IgnoredAny;

use super::decoding::{checked, decoded, open_decoded};
use super::json::Object;
use super::opened::{Opened, is_pipe};
use super::record::{Content, Record};
use super::selection::Selection;
use super::source::{Format, JSON, Source, extension, extensions, first_marks, format_of};
use super::{Fields, Names, json_array, json_lines, parquet, plain, table};
use crate::prompts::Example;
use crate::{Error, Result};

/// So many lines of JSON at its start tell a file of records from prose that quotes one.
const TELLING_LINES: usize = 2;

impl Source {
    /// Checks the start of the file, so that the last of many does not fail after hours.
    pub(crate) fn inspect(path: &Path, fields: &Fields) -> Result<Self> {
        let source = Self::with_names(path, fields)?;
        if !source.first_names.is_empty() && source.format != Format::Table {
            let progress = ProgressBar::hidden();
            let first = records(std::slice::from_ref(&source), &progress)?.next().transpose()?;
            first.map(|record| record.example()).transpose()?;
        }
        Ok(source)
    }

    /// Finds its format and checks its names, but none of its values.
    pub(super) fn with_names(path: &Path, fields: &Fields) -> Result<Self> {
        let mut source = Self::plain(path)?;
        source.format = match format_of(path)? {
            // A file can be given a name that says so.
            Format::Plain if is_unnamed_pipe(path) && table::is_table(path, fields)? => {
                Format::Table
            }
            // Excel saves a table with tabs as `.txt`.
            Format::Plain
                if matches!(fields.names, Names::Prompted { .. })
                    && table::has_header(path, fields)? =>
            {
                Format::Table
            }
            format => format,
        };
        match source.format {
            Format::JsonArray | Format::JsonLines => source.select(fields)?,
            Format::Parquet => parquet::select(&mut source, fields)?,
            Format::Plain => source.check_plain()?,
            Format::Table => table::select(&mut source, fields)?,
        }
        Ok(source)
    }

    /// Its records, if it is JSON of this `format`.
    pub(super) fn json_records(&self, format: Format) -> Result<Records<'_>> {
        let text = open_decoded(&self.path)?;
        Ok(match format {
            Format::JsonArray => Box::new(json_array::elements(self, text)),
            _ => Box::new(json_lines::lines(self, text)),
        })
    }

    /// Sets what `fields` means in JSON, by its first record.
    fn select(&mut self, fields: &Fields) -> Result<()> {
        let Some(first) = self.json_records(self.format)?.next().transpose()? else {
            return Ok(());
        };
        let object = first.object()?;
        let names: Vec<_> = object.keys().cloned().collect();
        let selection = Selection::new(fields, &names).map_err(|cause| first.error(cause))?;
        (self.selection, self.first_names) = (selection, names);
        Ok(())
    }

    /// Refuses records that only their name makes plain text, as when an editor has added `.txt`.
    fn check_plain(&self) -> Result<()> {
        let (format, telling) = match first_marks(&self.path)?[..] {
            [b'[', b'{', b'"', ..] => (Format::JsonArray, 1),
            [b'{', b'"', ..] => (Format::JsonLines, TELLING_LINES),
            _ => return Ok(()),
        };
        let is_object = |record: Result<Record>| record.is_ok_and(|it| it.object().is_ok());
        let is_one_value = || {
            let text = open_decoded(&self.path);
            text.is_ok_and(|text| serde_json::from_reader::<_, IgnoredAny>(text).is_ok())
        };
        if extensions(&self.path).iter().any(|part| JSON.contains(&part.as_str()))
            || is_one_value()
            || self.json_records(format)?.take(telling).all(is_object)
        {
            let cause = format!(
                "this is JSON, but as .{} it would be trained on with its braces and quotes; \
                 rename it to end in .{}",
                extension(&self.path),
                if format == Format::JsonArray { "json" } else { "jsonl" }
            );
            return Err(Error::file(&self.path, cause));
        }
        Ok(())
    }
}

impl Record<'_> {
    pub(crate) fn example(&self) -> Result<Example> {
        let Source { path, selection, first_names, .. } = self.source;
        if let Content::Piece(bytes) = &self.content {
            return Ok(Example::Text(checked(bytes, path, self.line)?.to_owned()));
        }
        selection.example(self.object()?, first_names).map_err(|cause| self.error(cause))
    }

    /// Its fields by name. Plain text has none.
    pub(super) fn object(&self) -> Result<Object> {
        match &self.content {
            Content::Piece(_) => Ok(Object::new()),
            Content::Line(bytes) => {
                json_lines::parse(checked(bytes, &self.source.path, self.line)?)
            }
            Content::Element(bytes) => json_array::parse(bytes),
            Content::Cells(cells) => table::object(self.source, cells),
            Content::Row { object, .. } => Ok(object.clone()),
        }
        .map_err(|cause| self.error(cause))
    }
}

fn is_unnamed_pipe(path: &Path) -> bool {
    is_pipe(path) && !matches!(extension(path).as_str(), "txt" | "md")
}

type Records<'a> = Box<dyn Iterator<Item = Result<Record<'a>>> + Send + 'a>;

/// The records of all `sources` in order. `progress` advances by the bytes read from disk.
pub(crate) fn records<'a>(sources: &'a [Source], progress: &'a ProgressBar) -> Result<Records<'a>> {
    let piece_len = plain::piece_len(sources)?;
    let open = move |source: &'a Source| -> Result<Records<'a>> {
        let Source { path, bytes, .. } = source;
        let text = || decoded(progress.wrap_read(Opened::open(path)?), *bytes, path);
        Ok(match source.format {
            Format::JsonArray => Box::new(json_array::elements(source, text()?)),
            Format::JsonLines => Box::new(json_lines::lines(source, text()?)),
            Format::Parquet => Box::new(parquet::Rows::open(source, progress)?),
            Format::Plain => Box::new(plain::pieces(source, text()?, piece_len)),
            Format::Table => Box::new(table::records(source, text()?)?),
        })
    };
    Ok(Box::new(sources.iter().flat_map(move |source| {
        open(source).unwrap_or_else(|error| Box::new(std::iter::once(Err(error))))
    })))
}
