//! Input files, and what each holds.

use std::io::Read;
use std::path::{Path, PathBuf};

use super::decoding::open_decoded;
use super::opened::Opened;
use super::selection::Selection;
use super::table::layout::Layout;
use crate::{Error, Result};

pub(super) const JSON: [&str; 3] = ["jsonl", "ndjson", "json"];
pub(super) const ARCHIVES: [&str; 6] = ["xz", "bz2", "zip", "tar", "tgz", "7z"];
pub(super) const TABLES: [&str; 2] = ["csv", "tsv"];
/// Tables that are not read.
pub(super) const OTHER_TABLES: [&str; 2] = ["arrow", "xlsx"];

/// How a file divides into documents.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Format {
    JsonArray,
    JsonLines,
    Parquet,
    #[default]
    Plain,
    Table,
}

/// An input file.
#[derive(Default)]
pub(crate) struct Source {
    pub path: PathBuf,
    pub format: Format,
    /// Size on disk.
    pub bytes: u64,
    pub selection: Selection,
    /// Every name in the first record. Plain text has none.
    pub first_names: Vec<String>,
    /// How a table's rows are read.
    pub(super) layout: Layout,
    /// Those that are read, of Parquet's.
    pub(super) columns: Vec<String>,
}

impl Source {
    /// A file that is read as plain text, whatever it holds.
    pub(crate) fn plain(path: &Path) -> Result<Self> {
        Ok(Self { path: path.to_owned(), bytes: Opened::open(path)?.len, ..Self::default() })
    }
}

/// The extension that tells a file's format, in lower case: `jsonl` for `a.jsonl.00.gz`.
pub(crate) fn extension(path: &Path) -> String {
    extensions(path).pop().unwrap_or_default()
}

/// All of a file's extensions but its compression and its shard's number.
pub(super) fn extensions(path: &Path) -> Vec<String> {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_wrapping = |part: &&str| {
        matches!(*part, "gz" | "zst" | "zstd") || part.bytes().all(|byte| byte.is_ascii_digit())
    };
    name.split('.').skip(1).filter(|part| !is_wrapping(part)).map(str::to_owned).collect()
}

pub(super) fn format_of(path: &Path) -> Result<Format> {
    let refuse = |cause: String| Err(Error::file(path, cause));
    let extensions = extensions(path);
    match extensions.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [.., last] if JSON.contains(&last) => Ok(match first_marks(path)?[..] {
            [b'[', ..] => Format::JsonArray,
            _ => Format::JsonLines,
        }),
        [.., "parquet"] => Ok(Format::Parquet),
        [.., packed] if ARCHIVES.contains(&packed) => {
            refuse(format!(".{packed} files are not read; unpack it, or use gzip or Zstandard"))
        }
        [.., "partial"] => {
            refuse("this is the unfinished output of a run that was stopped".to_owned())
        }
        [.., "arrow"] | [.., "arrow", "txt" | "bak"] => {
            refuse(".arrow files are not read; convert it to JSON Lines or Parquet".to_owned())
        }
        _ if is_workbook(path)? => refuse(
            "workbooks and ZIP files are not read; unpack it, or save the sheet as \"CSV UTF-8\""
                .to_owned(),
        ),
        [.., table] | [.., table, "txt" | "bak"] if TABLES.contains(&table) => Ok(Format::Table),
        [.., "txt" | "md"] => Ok(Format::Plain),
        _ => Ok(match first_marks(path)?[..] {
            [b'[', b'{', b'"', ..] => Format::JsonArray,
            [b'{', b'"', ..] => Format::JsonLines,
            [b'P', b'A', b'R', b'1', 0x15, ..] => Format::Parquet,
            _ => Format::Plain,
        }),
    }
}

/// Whether it starts as `.xlsx`, `.ods` and `.numbers` do, which are ZIP files, or as `.xls` does.
fn is_workbook(path: &Path) -> Result<bool> {
    let start = first_marks(path)?;
    Ok(extension(path) == "xlsx"
        || start.starts_with(b"PK\x03\x04")
        || start.starts_with(b"\xd0\xcf\x11\xe0"))
}

/// The start of a file, without its whitespace.
pub(super) fn first_marks(path: &Path) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    open_decoded(path)?.take(256).read_to_end(&mut start).map_err(Error::reading(path))?;
    start.retain(|byte| !byte.is_ascii_whitespace());
    Ok(start)
}
