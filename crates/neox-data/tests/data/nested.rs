//! Parquet's lists, structs, maps and numbers, which are what they are in JSON.

use std::fs::File;
use std::sync::Arc;

use neox_data::{Corpus, Fields, Result};
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use crate::support::{Scratch, assert_refused, fixture, load, texts, trained_on};

/// Each record as the JSON of its field `name`, and then its field `answer`.
fn printed(file: &str, content: Vec<u8>, name: &str, answer: &str) -> Result<Corpus> {
    let mut fields: Fields = answer.parse()?;
    fields.form.prompt_template = Some(format!("{{{{ {name} | tojson }}}}"));
    let scratch = Scratch::new();
    scratch.write(file, content);
    scratch.load(&[file], &fields)
}

/// A file with `a`, which is "A", and one row of the list `x`, which has `count` times `element`.
fn one_list(schema: &str, element: &str, count: usize) -> Vec<u8> {
    let scratch = Scratch::new();
    let schema = format!("message m {{ required binary a (UTF8); {schema} }}");
    let (schema, path) = (parse_message_type(&schema).unwrap(), scratch.path("a"));
    let file = File::create(&path).unwrap();
    let mut writer = SerializedFileWriter::new(file, schema.into(), Arc::default()).unwrap();
    let mut group = writer.next_row_group().unwrap();
    for (value, count) in [("A", 1), (element, count)] {
        let mut column = group.next_column().unwrap().unwrap();
        let typed = column.typed::<ByteArrayType>();
        let definitions = vec![typed.get_descriptor().max_def_level(); count];
        let repetitions: Vec<i16> = (0..count).map(|at| (at > 0).into()).collect();
        let values = vec![ByteArray::from(value); count];
        typed.write_batch(&values, Some(&definitions), Some(&repetitions)).unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    writer.close().unwrap();
    std::fs::read(path).unwrap()
}

#[test]
fn conversations_give_the_tokens_of_their_json() {
    for (fields, answers) in
        [("", "It rains."), ("messages", "weather"), ("prompt,reply", "Right.")]
    {
        let [json, parquet] = ["nested.jsonl", "nested.parquet"].map(|name| {
            let corpus = load(name, fixture(name), fields).unwrap();
            (texts(&corpus), trained_on(&corpus))
        });
        assert_eq!(parquet, json);
        assert!(parquet.1.contains(answers), "{parquet:?}");
    }
}

#[test]
fn each_type_gives_the_value_of_its_json() {
    for name in ["tools", "prompt", "grid", "label", "flag", "score", "counts", "free"] {
        let [json, parquet] = ["nested.jsonl", "nested.parquet"]
            .map(|file| texts(&printed(file, fixture(file), name, "label").unwrap()));
        assert_eq!((parquet.len(), &parquet), (3, &json));
    }
    let days = printed("a.parquet", fixture("nested.parquet"), "day", "label");
    assert_refused(days, &["row 2", "\"day\" is a date", "cast it to a string"]);
}

#[test]
fn the_lists_of_older_writers_are_read() {
    for (schema, expected) in [
        ("repeated binary x (UTF8);", r#"["e", "e"]"#),
        ("optional group x (LIST) { repeated binary array (UTF8); }", r#"["e", "e"]"#),
        (
            "required group x (LIST) { repeated group array { required binary k (UTF8); } }",
            r#"[{"k": "e"}, {"k": "e"}]"#,
        ),
    ] {
        let corpus = printed("a.parquet", one_list(schema, "e", 2), "x", "a").unwrap();
        assert_eq!(texts(&corpus), [format!("{expected}A\0")]);
    }
}

#[test]
fn a_list_that_repeats_one_string_is_refused_by_its_whole_size_but_only_if_it_is_used() {
    let file = one_list("repeated binary history (UTF8);", &"e".repeat(1 << 16), 1025);
    assert_refused(printed("a.parquet", file.clone(), "history", "a"), &["row 1", "over 64 MiB"]);
    assert_eq!(texts(&load("a.parquet", file, "a").unwrap()), ["A\0"]);
}
