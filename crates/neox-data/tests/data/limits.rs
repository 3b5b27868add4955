//! The limits that the manual states.

use std::fs::File;
use std::sync::Arc;

use neox_data::{Corpus, Fields, Tokenizer};
use parquet::data_type::ByteArrayType;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use crate::support::{Scratch, U16, assert_refused, index};

const MIB: usize = 1 << 20;

/// Zstandard for `start`, and then so many MiB of letters.
fn endless(start: &str, mib: usize) -> Vec<u8> {
    let frame = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    [frame(start.as_bytes()), frame(&vec![b'a'; MIB]).repeat(mib)].concat()
}

#[test]
fn a_line_of_100_gib_is_refused_after_its_first_64_mib() {
    let scratch = Scratch::new();
    scratch.write("a.jsonl.zst", endless("{\"text\": \"a\"}\n{\"text\": \"", 100 << 10));
    assert_refused(scratch.load(&["a.jsonl.zst"], &Fields::Usual), &["line 2", "over 64 MiB"]);
}

#[test]
fn a_parquet_row_has_the_same_limit() {
    let scratch = Scratch::new();
    let schema = parse_message_type("message m { required binary text (UTF8); }").unwrap();
    let file = File::create(scratch.path("a.parquet")).unwrap();
    let properties = WriterProperties::builder().set_dictionary_enabled(false).build();
    let mut writer = SerializedFileWriter::new(file, Arc::new(schema), properties.into()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    let rows = ["a".into(), vec![b'a'; 64 * MIB + 1].into()];
    column.typed::<ByteArrayType>().write_batch(&rows, None, None).unwrap();
    column.close().unwrap();
    group.close().unwrap();
    writer.close().unwrap();
    assert_refused(scratch.load(&["a.parquet"], &Fields::Usual), &["row 2", "over 64 MiB"]);
}

#[test]
fn a_corpus_in_place_of_a_tokenizer_is_not_read_whole() {
    let scratch = Scratch::new();
    let path = scratch.write("corpus.json", endless("{", 100 << 10));
    assert_refused(Tokenizer::from_json_file(&path), &["corpus.json", "over 256 MiB"]);
}

// Elsewhere the file would not be sparse.
#[cfg(unix)]
#[test]
fn an_index_of_too_many_documents_is_refused_by_its_header() {
    let scratch = Scratch::new();
    let documents = (1_u64 << 30) + 1;
    let header = [&index(U16, &[])[..18], &documents.to_le_bytes(), &[0; 8]].concat();
    let file = File::options().write(true).open(scratch.write("c.idx", header)).unwrap();
    file.set_len(34 + 12 * documents).unwrap();
    assert_refused(Corpus::open(&scratch.path("c")), &["c.idx", "1073741825 documents", "limit"]);
}
