//! Conversations through chat templates. `fixtures/chat/make_expected.py` has transformers' side.

use std::path::{Path, PathBuf};

use neox_data::{
    Corpus, Fields, Inputs, PromptForm, Prompter, Result, Split, Style, Tokenizer, Turn,
};
use serde_json::{Value, json};

use crate::support::{Scratch, assert_refused, fixture, marked};

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/fixtures/chat").join(name)
}

fn tokenizer(kind: &str) -> Tokenizer {
    Tokenizer::from_json_file(&path(kind).join("tokenizer.json")).unwrap()
}

fn with_template(source: &str) -> PromptForm {
    PromptForm {
        style: Some(Style::Chat),
        chat_template: Some(source.into()),
        ..Default::default()
    }
}

fn inputs(scratch: &Scratch, record: &Value, form: PromptForm) -> Result<Inputs> {
    let file = scratch.write("a.jsonl", record.to_string());
    Inputs::list(&[file], &Fields { form, ..Fields::default() })
}

fn load(record: &Value, form: PromptForm, tokenizer: &Tokenizer) -> Result<Corpus> {
    let scratch = Scratch::new();
    inputs(&scratch, record, form)?.load(Split::Train, tokenizer, Some(&scratch.path("cache")))
}

fn turns(contents: &[&str]) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    let turns = roles.zip(contents).map(|(role, text)| json!({ "role": role, "content": text }));
    json!({ "messages": Vec::from_iter(turns) })
}

fn cases() -> impl Iterator<Item = (Value, PromptForm, Tokenizer)> {
    let lines =
        serde_json::Deserializer::from_reader(std::io::Cursor::new(fixture("chat/expected.jsonl")));
    lines.into_iter::<Value>().map(Result::unwrap).map(|case| {
        let tokenizer = tokenizer(case["tokenizer"].as_str().unwrap());
        let file = path(&format!("{}.jinja", case["template"].as_str().unwrap()));
        let form = PromptForm::default().with_chat(Some(&file), &tokenizer).unwrap();
        (case, form, tokenizer)
    })
}

#[test]
fn ids_counted_spans_and_prompts_are_those_of_transformers() {
    let mut compared = 0;
    for (case, form, tokenizer) in cases() {
        let corpus = load(&case["record"], form.clone(), &tokenizer);
        if let Some(refusal) = case["refusal"].as_str() {
            assert_refused(corpus, &["a.jsonl, line 1", refusal]);
            continue;
        }
        let sample = corpus.unwrap().examples(0..1, 4096, 512).next().unwrap().unwrap();
        let counted = sample.counted.iter().map(|&counts| if counts { '1' } else { '0' });
        assert_eq!(json!(sample.tokens), case["ids"], "{case}");
        assert_eq!(String::from_iter(['0'].into_iter().chain(counted)), case["counted"], "{case}");

        let scratch = Scratch::new();
        let questions = inputs(&scratch, &case["record"], form).unwrap().questions(&tokenizer, 9);
        assert_eq!(json!(questions.unwrap().unwrap()[0].ids), case["prompt"], "{case}");
        compared += 1;
    }
    assert_eq!(compared, 19);
}

#[test]
fn spans_are_found_where_the_marks_of_a_template_are_no_tokens() {
    let bytes = Tokenizer::bytes();
    for (name, end) in
        [("chatml", "<|im_end|>"), ("llama3", "<|eot_id|>"), ("gemma", "<end_of_turn>")]
    {
        let form =
            with_template(&String::from_utf8(fixture(&format!("chat/{name}.jinja"))).unwrap());
        let spelling = format!("b{end}c");
        let corpus = load(&turns(&["a", &spelling, "d", "e"]), form.clone(), &bytes).unwrap();
        let text = marked(&corpus, &bytes).concat();
        let counted: Vec<_> = text.split(['⟦', '⟧']).skip(1).step_by(2).collect();
        assert_eq!(counted, [format!("{spelling}{end}"), format!("e{end}")], "{name}");
        assert_eq!(Prompter::new(&bytes, &form).end_of_turn().unwrap(), end);
    }
}

#[test]
fn earlier_turns_may_end_otherwise_than_the_last() {
    let source = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\
                  {{ eos_token if loop.last else '<|im_end|>' }}{% endfor %}";
    let tokenizer = tokenizer("byte-level");
    let corpus = load(&turns(&["a", "b", "c", "d"]), with_template(source), &tokenizer).unwrap();
    let text = marked(&corpus, &tokenizer).concat();
    assert_eq!(
        text.replace(' ', ""),
        "user:a<|im_end|>assistant:⟦b<|im_end|>⟧user:c<|im_end|>assistant:⟦d</s>⟧"
    );
}

#[test]
fn a_model_without_a_template_gets_the_plain_one_with_its_start_token() {
    let tokenizer = tokenizer("byte-level");
    let corpus = load(&turns(&["Hello.", "Yes."]), PromptForm::default(), &tokenizer).unwrap();
    assert_eq!(marked(&corpus, &tokenizer), ["<s>User:\nHello.\n\nAssistant:\n⟦Yes.</s>⟧\n\n"]);
    let prompter = Prompter::new(&tokenizer, corpus.prompt_form().unwrap());
    let prompt = prompter.prompt("Hello.").unwrap();
    assert_eq!(tokenizer.decode(&prompt).unwrap(), "<s>User:\nHello.\n\nAssistant:\n");
}

#[test]
fn a_template_takes_the_recorded_day_for_today() {
    let source =
        "{{ strftime_now('%d %b %Y') }}{% for turn in messages %} {{ turn.content }};{% endfor %}";
    let (bytes, record) = (Tokenizer::bytes(), turns(&["a", "b"]));
    assert!(
        load(&record, with_template(source), &bytes).unwrap().prompt_form().unwrap().date.is_some()
    );
    let form = PromptForm { date: Some("2024-07-26".into()), ..with_template(source) };
    assert_eq!(marked(&load(&record, form, &bytes).unwrap(), &bytes), ["26 Jul 2024 a;⟦ b;⟧"]);
}

#[test]
fn an_export_stops_at_the_end_of_a_turn_and_records_its_form() {
    let (_, form, own) = cases().find(|(case, ..)| case["template"] == "gemma").unwrap();
    let end = own.encode_prompt("<end_of_turn>").unwrap()[1];
    assert!(!own.end_tokens().contains(&end));
    let exported = Prompter::new(&own, &form).tokenizer_for_export().unwrap().unwrap();
    assert_eq!(exported.end_tokens(), [own.end_tokens(), &[end]].concat());
    let read = PromptForm::of_export(&exported);
    let ask = |tokenizer, form| Prompter::new(tokenizer, form).chat(&[Turn::user("yes")]).unwrap();
    assert_eq!((read.style, ask(&exported, &read)), (Some(Style::Chat), ask(&own, &form)));
}

#[test]
fn a_template_that_is_faulty_or_takes_too_much_is_refused() {
    let doubling = "{% set all = namespace(it='ab') %}{% for _ in range(64) %}";
    for (source, cause) in [
        ("{% for turn in messages %}", "syntax error"),
        ("{{ messages[0].content }}", "leaves out the assistant's turns"),
        ("{% for turn in messages %}{{ turn.content }}\n{% endfor %}", "cannot learn to stop"),
        ("{% include '/etc/hostname' %}", "not found"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        (&format!("{doubling}{{% set all.it = all.it * 9999 %}}{{% endfor %}}"), "too large"),
        (
            &format!("{doubling}{{% set all.it = all.it ~ all.it %}}{{% endfor %}}"),
            "time and memory",
        ),
        (&"x".repeat(2 << 20), "over 1 MiB"),
    ] {
        let refusal = load(&turns(&["a", "b"]), with_template(source), &Tokenizer::bytes());
        assert_refused(refusal, &["the chat template fails", cause]);
    }
    let text = load(&json!({ "text": "a" }), with_template("{% for"), &Tokenizer::bytes());
    assert_eq!(text.unwrap().tokens(), 2);
}

#[test]
fn tool_calls_that_a_template_would_drop_are_refused() {
    let source = "{% for turn in messages %}{{ turn.content }};{% endfor %}";
    let mut record = turns(&["a", "Will it rain?"]);
    record["messages"][1]["tool_calls"] = json!([{ "function": { "name": "rain" } }]);
    let refusal = load(&record, with_template(source), &Tokenizer::bytes());
    assert_refused(refusal, &["tool calls of turn 2", "plain"]);
}
