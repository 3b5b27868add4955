//! What a record means: which of its fields make its example.

use neox_data::Fields;

use crate::support::{Scratch, assert_refused, fixture, load, texts, trained_on};

#[test]
fn each_record_of_joined_data_sets_is_a_text_or_a_prompt_and_its_completion() {
    let joined = String::from_utf8(fixture("joined.jsonl")).unwrap();
    let corpus = load("a.jsonl", &joined, "").unwrap();
    let notes: String = (0..3).map(|n| format!("Note {n}: the kettle is on.\0")).collect();
    assert_eq!(corpus.documents(), 5);
    assert_eq!(trained_on(&corpus), format!("{}___ tea\0___ tea\0", &notes[1..]));

    let [text, prompted] = [r#"{"text": "note"}"#, r#"{"prompt": "Q:", "completion": "A"}"#];
    let with_empties = r#"{"text": "note", "prompt": "", "completion": ""}"#;
    for (name, content, expected) in [
        ("a.jsonl", format!("{text}\n{prompted}\n{text}").into_bytes(), "ote\0__A\0note\0"),
        ("a.jsonl", format!("{prompted}\n{with_empties}").into_bytes(), "_A\0note\0"),
        ("a.json", format!("[{with_empties}, {prompted}]").into_bytes(), "ote\0__A\0"),
        ("a.parquet", fixture("joined.parquet"), "ote\0__A\0"),
    ] {
        assert_eq!(trained_on(&load(name, content, "").unwrap()), expected);
    }
}

#[test]
fn half_of_a_prompt_and_its_completion_names_the_other_half() {
    assert_refused(load("a.jsonl", r#"{"completion": "A"}"#, ""), &["no field \"prompt\""]);
    assert_refused(load("a.jsonl", r#"{"prompt": "Q"}"#, ""), &["no field \"completion\""]);
}

#[test]
fn a_corpus_has_labels_only_if_a_record_has_a_prompt() {
    for record in [
        r#"{"text": "a", "prompt": null, "completion": null}"#,
        r#"{"text": "a", "prompt": "what it was generated from"}"#,
    ] {
        let corpus = load("a.jsonl", record, "").unwrap();
        assert_eq!((texts(&corpus), corpus.has_labels()), (vec!["a\0".to_owned()], false));
    }
}

#[test]
fn text_in_another_column_of_a_joined_data_set_is_not_dropped_as_empty() {
    let records = "{\"text\": \"a\", \"content\": null}\n{\"text\": null, \"content\": \"b\"}";
    assert_refused(load("a.jsonl", records, ""), &["line 2", "\"content\"", "--fields"]);
    assert_eq!(texts(&load("a.jsonl", records, "text").unwrap()), ["a\0"]);
    assert_refused(load("a.parquet", fixture("lists.parquet"), ""), &["row 2", "\"content\""]);
}

#[test]
fn pythons_nan_and_infinity_are_null() {
    let corpus = load("a.jsonl", fixture("nan-field.jsonl"), "").unwrap();
    assert_eq!(texts(&corpus), ["One fine line.\0", "Another fine line.\0"]);
    let records = [
        r#"{"a": [Infinity, {"b": -Infinity}], "text": "NaN \"}NaN\\", "c": NaN}"#,
        r#"{"text": NaN, "prompt": "Q", "completion": "Infinity"}"#,
        r#"{"text": NaN}"#,
    ];
    for content in [records.join("\n"), format!("[{}]", records.join(","))] {
        let corpus = load("a.json", content, "").unwrap();
        assert_eq!(texts(&corpus), ["NaN \"}NaN\\\0", "QInfinity\0"]);
    }
    assert_refused(load("a.jsonl", r#"{"text": "a", "b": NaNa}"#, ""), &["line 1: bad JSON"]);
}

#[test]
fn an_instruction_brings_its_input() {
    let corpus = load("a.json", fixture("alpaca.json"), "instruction,output").unwrap();
    let documents = texts(&corpus);
    assert_eq!(documents[2], "Name the mood of the review.\nFine, I suppose.neutral\0");
    assert_eq!(documents[3], "Name a mood.neutral\0");
    assert_eq!(trained_on(&corpus).replace('_', ""), "negative\0positive\0neutral\0neutral\0");
    let parquet = load("a.parquet", fixture("joined.parquet"), "instruction,reply").unwrap();
    assert_eq!(texts(&parquet), ["Add\n1 23\0", "Singla\0"]);
    let no_history = load("a.parquet", fixture("lists.parquet"), "instruction,reply").unwrap();
    assert_eq!(texts(&no_history), ["Add3\0", "Singla\0"]);
    let capitals = r#"{"Instruction": "I", "Input": "N", "Output": "O"}"#;
    assert_eq!(texts(&load("a.jsonl", capitals, "Instruction,Output").unwrap()), ["I\nNO\0"]);
}

#[test]
fn any_part_of_a_prompt_brings_the_others_unless_they_are_listed() {
    let record =
        r#"{"id": "7", "question": "Q", "context": "C", "history": [], "a": "A", "c++": "P"}"#;
    for (fields, expected) in [
        ("question,a", "C\nQA\0"),
        ("context,a", "C\nQA\0"),
        ("context,question", "CQ\0"),
        ("question+,a", "QA\0"),
        ("question+id,a", "Q\n7A\0"),
        ("c++,a", "PA\0"),
    ] {
        assert_eq!(texts(&load("a.jsonl", record, fields).unwrap()), [expected], "{fields}");
    }
    assert_refused(load("a.jsonl", record, "question+inptu,a"), &["no field \"inptu\""]);
    let later = "{\"instruction\": \"I\", \"a\": \"A\"}\n{\"instruction\": \"I\", \"input\": \"N\", \"a\": \"A\"}";
    assert_eq!(texts(&load("a.jsonl", later, "instruction,a").unwrap()), ["IA\0", "I\nNA\0"]);
    let listed = r#"{"question": "Q", "choices": ["x", "y"], "a": "A"}"#;
    assert_refused(load("a.jsonl", listed, "question,a"), &["\"choices\"", "--fields question+,a"]);
}

#[test]
fn records_under_the_name_of_plain_text_are_refused() {
    let line = "{\"prompt\": \"Q\", \"completion\": \"A\"}\r\n";
    for (name, content, advice) in [
        ("qa.jsonl.txt", line.repeat(3), "end in .jsonl"),
        ("qa.jsonl.txt", line[..20].to_owned(), "end in .jsonl"),
        ("qa.TXT", format!("\u{feff}{line}"), "end in .jsonl"),
        ("qa.md", line.repeat(2), "end in .jsonl"),
        ("qa.txt", format!("[\n {line}, {line}]"), "end in .json"),
        ("qa.txt", format!("{{\n \"data\": [\n{line}]}}"), "this is JSON"),
    ] {
        assert_refused(load(name, &content, ""), &[name, advice]);
        let scratch = Scratch::new();
        scratch.write(&format!("set/{name}"), content);
        scratch.write("set/more.jsonl", line);
        assert_refused(scratch.load(&["set"], &Fields::default()), &[name, advice]);
    }
    for prose in ["{\"a\": 1}\nis JSON.\n", "{\"So,\" she said}\n", "[1] A note.\n"] {
        assert_eq!(texts(&load("a.txt", prose, "").unwrap()), [format!("{prose}\0")]);
    }
}
