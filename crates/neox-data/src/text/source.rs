//! Input files, and what each holds.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::json_lines::Object;
use super::{Fields, fields, folder, json_array, json_lines, open_decoded, parquet};
use crate::progress::note;
use crate::{Error, Result, files};

/// How a file divides into documents.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    JsonArray,
    JsonLines,
    Parquet,
    Plain,
}

/// An input file.
pub(crate) struct Source {
    pub path: PathBuf,
    pub format: Format,
    /// Size on disk.
    pub bytes: u64,
    /// The name of the text, or those of the prompt and the completion. Plain text has none.
    pub fields: Vec<String>,
    /// Every name in the first record of JSON.
    pub(super) first_names: Vec<String>,
}

impl Source {
    /// The files that `inputs` name, with each folder's in its place.
    pub(crate) fn list(inputs: &[PathBuf], fields: &Fields) -> Result<Vec<Self>> {
        if inputs.is_empty() {
            return Err(Error::Invalid("there is no input file".to_owned()));
        }
        let mut sources = Vec::new();
        for input in inputs {
            let paths =
                if input.is_dir() { folder::data_files(input)? } else { vec![input.clone()] };
            for path in paths {
                sources.push(Self::inspect(path, fields)?);
            }
        }
        if *fields != Fields::Usual && sources.iter().all(|source| source.format == Format::Plain) {
            note(format_args!("{}: read as plain text, which has no fields", inputs[0].display()));
        }
        Ok(sources)
    }

    /// Whether its records are prompts and completions.
    pub(crate) fn is_prompted(&self) -> bool {
        self.fields.len() == 2
    }

    /// Checks the start of the file, so that the last of many does not fail after hours.
    fn inspect(path: PathBuf, fields: &Fields) -> Result<Self> {
        let (_, bytes) = files::open(&path)?;
        let format = format_of(&path)?;
        let mut source = Self { path, format, bytes, fields: Vec::new(), first_names: Vec::new() };
        match format {
            Format::JsonArray => source.select(json_array::first(&source)?, fields, Error::row)?,
            Format::JsonLines => source.select(json_lines::first(&source)?, fields, Error::line)?,
            Format::Parquet => source.fields = parquet::select(&source.path, fields)?,
            Format::Plain => {}
        }
        Ok(source)
    }

    /// Sets the names that `fields` means in JSON whose `first` record lies at a line or row. That
    /// record must have them, so that a misspelt name is not a file of empty documents.
    fn select(
        &mut self,
        first: Option<(u64, Object)>,
        fields: &Fields,
        error_at: fn(&Path, u64, String) -> Error,
    ) -> Result<()> {
        self.first_names = first.iter().flat_map(|(_, object)| object.keys().cloned()).collect();
        self.fields = fields.select(&self.first_names);
        let Some((at, object)) = first else { return Ok(()) };
        let checked = match self.fields.iter().find(|name| !object.contains_key(*name)) {
            Some(name) => Err(fields::lacking(name, object.keys())),
            None => json_lines::texts(object, self).map(drop),
        };
        checked.map_err(|cause| error_at(&self.path, at, cause))
    }
}

/// The extension that tells a file's format, in lower case: `jsonl` for `a.jsonl.00.gz`.
pub(super) fn extension(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_wrapping = |part: &&str| {
        matches!(*part, "gz" | "zst" | "zstd") || part.bytes().all(|byte| byte.is_ascii_digit())
    };
    name.split('.').skip(1).filter(|part| !is_wrapping(part)).last().unwrap_or("").to_owned()
}

fn format_of(path: &Path) -> Result<Format> {
    let refuse = |cause: String| Err(Error::file(path, cause));
    match extension(path).as_str() {
        "jsonl" | "ndjson" | "json" => Ok(match first_marks(path)?[..] {
            [b'[', ..] => Format::JsonArray,
            _ => Format::JsonLines,
        }),
        "parquet" => Ok(Format::Parquet),
        "txt" | "md" => Ok(Format::Plain),
        packed @ ("xz" | "bz2" | "zip" | "tar" | "tgz" | "7z") => {
            refuse(format!(".{packed} files are not read; unpack it, or use gzip or Zstandard"))
        }
        "partial" => refuse("this is the unfinished output of a run that was stopped".to_owned()),
        // As plain text, a table would train on its commas and quotes.
        table @ ("csv" | "tsv" | "arrow" | "xlsx") => {
            refuse(format!(".{table} files are not read; convert it to JSON Lines or Parquet"))
        }
        _ => Ok(match first_marks(path)?[..] {
            [b'[', b'{', b'"', ..] => Format::JsonArray,
            [b'{', b'"', ..] => Format::JsonLines,
            [b'P', b'A', b'R', b'1', 0x15, ..] => Format::Parquet,
            _ => Format::Plain,
        }),
    }
}

/// The start of a file, without its whitespace.
fn first_marks(path: &Path) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    open_decoded(path)?.take(256).read_to_end(&mut start).map_err(Error::reading(path))?;
    start.retain(|byte| !byte.is_ascii_whitespace());
    Ok(start)
}
