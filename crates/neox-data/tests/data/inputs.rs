//! Inputs as people keep them: compressed, in Parquet, in folders, as prompts and completions.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use neox_data::{Corpus, Fields, Preprocess, Tokenizer};

use crate::support::{
    I32, Scratch, assert_refused, documents, fixture, index, load, texts, trained_on,
};
use crate::tokenizer::tiny_gpt2;

const PROMPTED: &str = r#"{"prompt": "Q:", "completion": "yes", "text": "unused"}
{"prompt": "left out", "completion": ""}
{"prompt": null, "completion": "no"}
"#;

fn line(text: &str) -> String {
    format!("{{\"text\": \"{text}\"}}\n")
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

fn zstd(text: &str) -> Vec<u8> {
    zstd::encode_all(text.as_bytes(), 0).unwrap()
}

fn parquet(codec: &str) -> Vec<u8> {
    fixture(&format!("{codec}.parquet"))
}

#[test]
fn every_member_and_frame_of_a_compressed_file_is_read() {
    let members = [gzip(&line("a")), gzip(&line("b"))].concat();
    let skippable = vec![0x50, 0x2a, 0x4d, 0x18, 1, 0, 0, 0, 7];
    let frames = [skippable, zstd(&line("a")), zstd(&line("b"))].concat();
    for name in ["a.jsonl.gz", "a.json.zst", "a.jsonl.00.gz", "a.jsonl", "shard"] {
        for content in [&members, &frames] {
            assert_eq!(texts(&load(name, content, "").unwrap()), ["a\0", "b\0"], "{name}");
        }
    }
    assert_eq!(texts(&load("a.txt.gz", gzip("one\r\ntwo"), "").unwrap()), ["one\ntwo\0"]);
}

#[test]
fn a_compressed_file_cut_anywhere_is_refused() {
    let text = line("a") + &line("b");
    for (format, whole) in [("gzip", gzip(&text)), ("Zstandard", zstd(&text))] {
        for length in 4..whole.len() {
            assert_refused(load("a.jsonl.gz", &whole[..length], ""), &["a.jsonl.gz", format]);
        }
    }
}

#[test]
fn a_json_array_reads_as_its_lines_would() {
    let array = format!(" [\n  {}\n]\n", PROMPTED.trim().replace('\n', " ,\r\n  "));
    for name in ["a.json", "a"] {
        assert_eq!(trained_on(&load(name, &array, "").unwrap()), "_yes\0no\0");
    }
    for length in 2..array.len() - 1 {
        assert_refused(load("a.json", &array[..length], ""), &["a.json: row ", "the file ends"]);
    }
    for (content, cause) in [
        ("[ ]", "there is no text"),
        (r#"[{"text": "a"} {"text": "b"}]"#, "row 2: bad JSON"),
        (r#"[{"text": "a"},]"#, "row 2: bad JSON"),
        (r#"[{"text": "a"}, "b"]"#, "row 2: this element of the array is not an object"),
        (r#"[{"text": "a"}, {"body": "b"}]"#, "row 2: there is no field"),
        (r#"[{"text": "a"}] [{"text": "b"}]"#, "more follows"),
    ] {
        assert_refused(load("a.json", content, ""), &[cause]);
    }
}

#[test]
fn parquet_is_read_in_every_codec_and_over_row_groups() {
    for codec in ["snappy", "zstd", "gzip", "brotli", "lz4"] {
        for name in ["a.parquet", "0000"] {
            let corpus = load(name, parquet(codec), "").unwrap();
            assert_eq!(texts(&corpus), ["one\0", "café\0", "one\0", "five\0"], "{codec}");
        }
    }
    let prompted = load("a.parquet", parquet("snappy"), "text,question").unwrap();
    assert_eq!(trained_on(&prompted), "__1?\u{0}2?\0_____3?\0___4?\0____5?\0");
}

#[test]
fn parquet_without_the_text_is_refused_with_its_cause() {
    let whole = parquet("snappy");
    let columns = r#"["id", "meta", "text", "question"]"#;
    assert_refused(load("a.parquet", &whole, "body"), &["a.parquet", columns, "--fields"]);
    assert_refused(
        load("a.parquet", &whole, "id"),
        &["row 1: the field \"id\" is a number, not a string"],
    );
    assert_refused(load("a.parquet", &whole, "meta"), &["\"meta\" is an object"]);
    assert_refused(load("a.parquet", &whole[..whole.len() - 1], ""), &["a.parquet", "cut"]);
}

#[test]
fn no_damaged_byte_of_parquet_panics() {
    let (scratch, whole) = (Scratch::new(), parquet("zstd"));
    let job = Preprocess {
        inputs: vec![scratch.path("a.parquet")],
        output_prefix: scratch.path("out"),
        workers: Some(1),
        overwrite: true,
        ..Preprocess::default()
    };
    let mut refused = 0;
    for (at, flip) in (0..whole.len()).flat_map(|at| [(at, 1), (at, 0x7e)]) {
        let mut damaged = whole.clone();
        damaged[at] ^= flip;
        scratch.write("a.parquet", damaged);
        if let Err(error) = job.run(&Tokenizer::bytes()) {
            assert!(error.to_string().contains("a.parquet"), "{error}");
            refused += 1;
        }
    }
    assert!(refused > whole.len() / 2);
}

#[test]
fn a_folder_gives_its_records_by_name_and_not_what_describes_them() {
    let scratch = Scratch::new();
    scratch.write("set/b/1.jsonl.gz", gzip(&line("b1")));
    scratch.write("set/a.jsonl", line("a"));
    scratch.write("set/c.jsonl", line("c"));
    scratch.write("set/README.md", "About");
    scratch.write("set/dataset_info.json", "{\n}");
    scratch.write("set/.cache/old.jsonl", line("hidden"));
    scratch.write("notes/2.txt", "two");
    scratch.write("notes/1.md", "one");
    let corpus = scratch.load(&["set", "notes"], &Fields::default()).unwrap();
    assert_eq!(texts(&corpus), ["a\0", "b1\0", "c\0", "one\0", "two\0"]);

    scratch.write("set/d.jsonl", line("new"));
    assert_eq!(scratch.load(&["set"], &Fields::default()).unwrap().documents(), 4);
}

#[test]
fn pairs_are_not_mistaken_for_text() {
    let scratch = Scratch::new();
    scratch.pair("set/pile", I32, &[vec![1]]);
    scratch.write("a.txt", "a");
    assert_refused(
        scratch.load(&["set"], &Fields::default()),
        &["no .jsonl", "did you mean", "pile?"],
    );
    assert_refused(scratch.load(&["a.txt", "set/pile"], &Fields::default()), &["train_data_paths"]);
}

#[test]
fn other_fields_of_the_same_file_get_their_own_cache_entry() {
    let scratch = Scratch::new();
    scratch.write("a.jsonl", r#"{"q": "12", "a": "34"}"#);
    for (fields, expected) in [("q", "2\0"), ("a", "4\0"), ("q,a", "_34\0"), ("a,q", "_12\0")] {
        assert_eq!(
            trained_on(&scratch.load(&["a.jsonl"], &fields.parse().unwrap()).unwrap()),
            expected
        );
    }
    for bad in ["", "a,", "a,a", "a,b,c"] {
        assert_refused(bad.parse::<Fields>(), &["neither one field"]);
    }
}

#[test]
fn completions_and_their_ends_are_counted_and_so_is_plain_text_beside_them() {
    let scratch = Scratch::new();
    scratch.write("a.jsonl", PROMPTED);
    scratch.write("b.jsonl", line("all"));
    // The second time, from the cache.
    for _ in 0..2 {
        let corpus = scratch.load(&["a.jsonl", "b.jsonl"], &Fields::default()).unwrap();
        assert_eq!(trained_on(&corpus), "_yes\0no\0all\0");
    }
}

#[test]
fn preprocess_writes_gpt_neoxs_labels_for_completions() {
    let scratch = Scratch::new();
    let job = Preprocess {
        inputs: vec![scratch.write("a.jsonl", PROMPTED)],
        output_prefix: scratch.path("c"),
        append_eod: true,
        ..Preprocess::default()
    };
    let written = job.run(&Tokenizer::bytes()).unwrap();
    assert_eq!((written.labels, written.skipped), (Some(scratch.path("c_label_document")), 1));
    assert_eq!(texts(&Corpus::open(&written.prefix).unwrap()), ["Q:yes\0", "no\0"]);
    let read = |name| std::fs::read(scratch.path(name)).unwrap();
    let labels = [-100, -100, 121, 101, 115, 0, 110, 111, 0].map(i32::to_le_bytes);
    assert_eq!(read("c_label_document.bin"), labels.concat());
    assert_eq!(read("c_label_document.idx"), index(I32, &[6, 3]));
}

#[test]
fn no_token_joins_a_prompt_to_its_completion() {
    let scratch = Scratch::new();
    // Together, "a" and "b" would be token 4.
    let path = scratch.write("a.jsonl", r#"{"prompt": "ab a", "completion": "b ab"}"#);
    let corpus =
        Corpus::load(&[path], &Fields::default(), &tiny_gpt2(), Some(&scratch.path("cache")));
    assert_eq!(documents(&corpus.unwrap()), [[4, 2, 0, 1, 5, 6]]);
}
