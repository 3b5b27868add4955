use std::fs;
use std::path::PathBuf;

use neox_data::{Corpus, Preprocess, Result, Tokenizer, Written};
use serde_json::json;

use crate::support::{Scratch, U16, assert_refused, index, texts};

const CLEAN: &str = "{\"text\": \"café\\n\"}\n{\"id\": 2, \"text\": \"two\"}\n";
const OUTPUTS: [&str; 3] =
    ["c_text_document.bin", "c_text_document.idx", "c_text_document.neox8.json"];

fn job(scratch: &Scratch, inputs: &[PathBuf]) -> Preprocess {
    Preprocess {
        inputs: inputs.to_vec(),
        output_prefix: scratch.path("out/c"),
        ..Preprocess::default()
    }
}

fn first_output(job: &Preprocess) -> Result<Vec<String>> {
    Ok(texts(&Corpus::open(&job.run(&Tokenizer::bytes())?.prefix)?))
}

fn documents_of(name: &str, content: impl AsRef<[u8]>) -> Result<Vec<String>> {
    let scratch = Scratch::new();
    first_output(&job(&scratch, &[scratch.write(name, content)]))
}

/// The same text as editors on other systems save it.
fn saved_elsewhere(text: &str) -> [Vec<u8>; 5] {
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    [
        text.replace('\n', "\r\n").into(),
        text.replace('\n', "\r").into(),
        marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        marked.into(),
    ]
}

#[test]
fn the_pair_has_upstreams_bytes_and_empty_texts_are_counted() {
    let scratch = Scratch::new();
    let lines = "{\"text\": \"ab\"}\n{\"text\": \"\"}\n{\"text\": null}\n{\"text\": \"c\"}\n";
    let job = Preprocess { append_eod: true, ..job(&scratch, &[scratch.write("a.jsonl", lines)]) };
    let prefix = scratch.path("out/c_text_document");
    let expected = Written { prefix, documents: 2, tokens: 5, skipped: 2, ..Written::default() };
    assert_eq!(job.run(&Tokenizer::bytes()).unwrap(), expected);
    assert_eq!(scratch.list("out"), OUTPUTS);
    let read = |name| fs::read(scratch.path(name)).unwrap();
    assert_eq!(read("out/c_text_document.bin"), b"a\0b\0\0\0c\0\0\0");
    assert_eq!(read("out/c_text_document.idx"), index(U16, &[3, 2]));
}

#[test]
fn a_later_record_without_the_field_is_counted_unless_it_may_have_renamed_it() {
    let records = [r#"{"url": "u", "text": "a"}"#, r#"{"url": "v", "stars": 1}"#, "{}"];
    for content in [records.join("\n"), format!("[{}]", records.join(","))] {
        let scratch = Scratch::new();
        let written = job(&scratch, &[scratch.write("a.json", &content)]).run(&Tokenizer::bytes());
        assert!(matches!(written, Ok(Written { documents: 1, skipped: 2, .. })), "{written:?}");
        let renamed = content.replace(r#""stars": 1"#, r#""Text": "b""#);
        assert_refused(documents_of("a.json", renamed), &[" 2: there is no field", "\"Text\""]);
    }
    assert_refused(
        documents_of("a.jsonl", format!("\n{{}}\n{CLEAN}")),
        &["line 2: there is no field"],
    );
}

#[test]
fn ids_take_four_bytes_from_a_vocabulary_of_65500() {
    for (size, id_type) in [(65_499_u32, U16), (65_500, (4, 4))] {
        let scratch = Scratch::new();
        let vocab: serde_json::Map<_, _> = (1..size)
            .map(|id| (id.to_string(), json!(id)))
            .chain([("</s>".to_owned(), json!(0))])
            .collect();
        let model = json!({"model": {"type": "WordLevel", "vocab": vocab, "unk_token": "</s>"}});
        let tokenizer = Tokenizer::from_json_file(&scratch.write("t.json", model.to_string()));
        job(&scratch, &[scratch.write("a.txt", "65498")]).run(&tokenizer.unwrap()).unwrap();
        let read = |name| fs::read(scratch.path(name)).unwrap();
        assert_eq!(read("out/c_text_document.bin"), 65_498_u32.to_le_bytes()[..id_type.1]);
        assert_eq!(read("out/c_text_document.idx"), index(id_type, &[1]));
    }
}

#[test]
fn a_named_field_is_selected_and_names_the_output() {
    let scratch = Scratch::new();
    let input = scratch.write("a.jsonl", r#"{"text": "no", "title": "T", "body": "B"}"#);
    let job = Preprocess { fields: "body".parse().unwrap(), ..job(&scratch, &[input]) };
    job.run(&Tokenizer::bytes()).unwrap();
    assert_eq!(texts(&Corpus::open(&scratch.path("out/c_body_document")).unwrap()), ["B"]);
}

#[test]
fn documents_keep_their_order_over_files_batches_and_workers() {
    let scratch = Scratch::new();
    let expected: Vec<_> = (0..3000).map(|number| number.to_string()).collect();
    // The padding makes several batches out of few tokens.
    let padding = " ".repeat(3000);
    let file = |name, texts: &[String]| {
        let lines = texts.iter().map(|text| format!("{{\"text\": \"{text}\"{padding}}}\n"));
        scratch.write(name, lines.collect::<String>())
    };
    let inputs = [file("b.jsonl", &expected[..1000]), file("a.jsonl", &expected[1000..])];
    for workers in [Some(1), Some(usize::MAX), None] {
        let job = Preprocess { workers, ..job(&scratch, &inputs) };
        assert_eq!(first_output(&job).unwrap(), expected);
    }
}

#[test]
fn json_lines_as_people_save_them_read_as_the_clean_file() {
    let untidy = [
        CLEAN.trim_end().to_owned(),
        format!("\n{}", CLEAN.replace('\n', " \n\n \t\n")),
        CLEAN.replace("{\"", "\u{feff}{\""),
    ];
    for content in saved_elsewhere(CLEAN).into_iter().chain(untidy.map(Vec::from)) {
        for name in ["a.jsonl", "A.JSON", "a.jsonl.00"] {
            assert_eq!(documents_of(name, &content).unwrap(), ["café\n", "two"]);
        }
    }
}

#[test]
fn plain_text_as_people_save_it_is_cut_in_the_same_places() {
    // Long enough that the length of a piece follows the length of the text.
    let text = "Un café.\n".repeat(60_000);
    let clean = documents_of("a.txt", &text).unwrap();
    assert_eq!(clean.len(), 1000);
    for content in saved_elsewhere(&text) {
        assert!(documents_of("a.txt", content).unwrap() == clean);
    }
}

#[test]
fn a_bad_line_is_named_with_its_cause() {
    let cases: [(&[u8], &str); 8] = [
        (br#"{"text": "a" "b"}"#, "bad JSON at column 14"),
        (br#"{"text": "cut"#, "bad JSON"),
        (b"```json", "the line starts with \"```json\""),
        (br#"[{"text": "a"}]"#, "found an array"),
        (br#"{"body": "a"}"#, r#"no field "text", only ["body"]"#),
        (br#"{"text": 5}"#, "is a number"),
        (b"{\"text\": \"caf\xe9\"}", "byte 0xe9 is not UTF-8"),
        (b"{\0\"\0", "zero byte"),
    ];
    for (line, cause) in cases {
        let content = [CLEAN.as_bytes(), b"\n", line, b"\nalso bad\n"].concat();
        assert_refused(documents_of("a.jsonl", content), &["a.jsonl, line 4:", cause]);
    }
}

#[test]
fn plain_text_that_is_not_utf8_is_refused_at_its_line() {
    let content = ["A line.\n".repeat(500).as_bytes(), b"caf\xe9\n"].concat();
    assert_refused(documents_of("a.txt", content), &["a.txt, line 501:", "0xe9"]);
}

#[test]
fn input_without_documents_is_refused() {
    assert_refused(documents_of("a.txt", ""), &["a.txt: there is no text"]);
    assert_refused(documents_of("a.jsonl", r#"{"text": ""}"#), &["a.jsonl", "empty in all 1"]);
    assert_refused(documents_of("a.jsonl.xz", "("), &["a.jsonl.xz", "unpack"]);
    assert_refused(documents_of("c.bin.Xy12ab.partial", "a"), &["unfinished"]);
}

#[test]
fn a_bad_job_is_refused_before_anything_is_written() {
    let scratch = Scratch::new();
    let input = scratch.write("a.jsonl", CLEAN);
    let good = || job(&scratch, std::slice::from_ref(&input));
    for (job, cause) in [
        (job(&scratch, &[]), "no input"),
        (job(&scratch, &[input.clone(), scratch.path("gone.jsonl")]), "gone.jsonl"),
        (Preprocess { workers: Some(0), ..good() }, "workers"),
        (Preprocess { fields: "body".parse().unwrap(), ..good() }, "no field \"body\""),
        (Preprocess { fields: "a/b".parse().unwrap(), ..good() }, "file name"),
    ] {
        assert_refused(job.run(&Tokenizer::bytes()), &[cause]);
    }
    assert_eq!(scratch.list(""), ["a.jsonl"]);
}

#[test]
fn a_failed_run_leaves_only_the_earlier_output() {
    let scratch = Scratch::new();
    let job = job(&scratch, &[scratch.write("a.jsonl", CLEAN)]);
    let prefix = job.run(&Tokenizer::bytes()).unwrap().prefix;
    scratch.write("a.jsonl", "{\"text\": \"new\"}\nbad\n");
    assert_refused(job.run(&Tokenizer::bytes()), &["line 2"]);
    assert_eq!(scratch.list("out"), OUTPUTS);
    assert_eq!(texts(&Corpus::open(&prefix).unwrap()), ["café\n", "two"]);
}

#[test]
fn new_labels_never_lie_beside_old_tokens() {
    let scratch = Scratch::new();
    let job = job(&scratch, &[scratch.write("a.jsonl", r#"{"prompt": "a", "completion": "b"}"#)]);
    let job = Preprocess { overwrite: true, ..job };
    // A folder cannot be replaced, so the job stops between its two pairs.
    scratch.write("out/c_text_document.idx/in the way", "");
    assert_refused(job.run(&Tokenizer::bytes()), &["cannot replace", "c_text_document.idx"]);
    assert_eq!(scratch.list("out"), ["c_text_document.idx"]);
}

#[test]
fn outputs_are_as_readable_as_any_new_file() {
    let scratch = Scratch::new();
    job(&scratch, &[scratch.write("a.jsonl", CLEAN)]).run(&Tokenizer::bytes()).unwrap();
    let permissions = |name| fs::metadata(scratch.path(name)).unwrap().permissions();
    assert_eq!(permissions("out/c_text_document.bin"), permissions("a.jsonl"));
}
