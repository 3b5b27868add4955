//! The limits that the manual states.

use std::fs::File;
use std::sync::Arc;

use neox_data::{Corpus, Fields, Tokenizer};
use parquet::data_type::ByteArrayType;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use crate::support::{Scratch, U16, assert_refused, fixture, index, load, texts};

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
    assert_refused(scratch.load(&["a.jsonl.zst"], &Fields::default()), &["line 2", "over 64 MiB"]);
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
    assert_refused(scratch.load(&["a.parquet"], &Fields::default()), &["row 2", "over 64 MiB"]);
}

#[test]
fn a_zstandard_window_is_refused_past_what_a_file_of_its_size_can_use() {
    // A frame of one raw block, whose header asks for a window of 2^log bytes.
    let frame = |log: u8| [0x28, 0xb5, 0x2f, 0xfd, 0, (log - 10) << 3, 9, 0, 0, b'a'];
    assert_eq!(texts(&load("a.txt.zst", frame(29), "").unwrap()), ["a\0"]);
    for log in [30, 31] {
        assert_refused(load("a.txt.zst", frame(log), ""), &["a.txt.zst", "limit of 512 MiB"]);
    }
    let skipped = [[0x50, 0x2a, 0x4d, 0x18], (16_u32 << 20).to_le_bytes()].concat();
    let large = [&frame(31)[..], &skipped, &vec![0; 16 * MIB]].concat();
    assert_eq!(texts(&load("a.txt.zst", large, "").unwrap()), ["a\0"]);
}

#[test]
fn a_parquet_page_is_refused_by_what_its_header_claims() {
    let most = [0xfe, 0xff, 0xff, 0xff, 0x0f];
    // The first page is a dictionary. These are its two sizes, and the number of its strings.
    for (at, cause) in [(7, "claims 2047 MiB"), (9, "limit of 1024 MiB"), (12, "dictionary claims")]
    {
        let mut file = fixture("zstd.parquet");
        file.splice(at..=at, most);
        assert_refused(load("a.parquet", file, ""), &["a.parquet", cause]);
    }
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
