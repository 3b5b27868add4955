//! Text, JSON, CSV and Parquet files, read as a stream of records.

mod compression;
mod conversation;
mod decoding;
mod fields;
pub(crate) mod folder;
mod json;
mod json_array;
mod json_lines;
mod listing;
mod newlines;
mod opened;
pub(crate) mod own_output;
mod panics;
mod parquet;
mod plain;
mod reader;
mod record;
mod selection;
mod shapes;
mod source;
mod split_names;
mod table;

pub(crate) use conversation::CONVERSATIONS;
pub(crate) use decoding::read_to_string;
pub use decoding::{decode_text, read_text};
pub use fields::{Fields, Names, Side};
pub(crate) use listing::Listing;
pub(crate) use opened::Opened;
pub use opened::is_pipe;
pub(crate) use reader::records;
pub(crate) use record::Record;
pub(crate) use source::{Source, extension};
