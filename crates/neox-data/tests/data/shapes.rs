//! The shapes that records come in, and prompts that are built from their fields.

use neox_data::{Corpus, Fields, Inputs, PromptForm, Result, Side, Style, Tokenizer};
use serde_json::{Value, json};

use crate::support::{Scratch, assert_refused, documents, fixture, marked};

fn chatting(names: &str) -> Fields {
    let mut fields = if names.is_empty() { Fields::default() } else { names.parse().unwrap() };
    fields.form.style = Some(Style::Chat);
    fields
}

fn load_file(name: &str, content: impl AsRef<[u8]>, fields: &Fields) -> Result<Corpus> {
    let scratch = Scratch::new();
    scratch.write(name, content);
    scratch.load(&[name], fields)
}

fn load(records: &[Value], fields: &Fields) -> Result<Corpus> {
    load_file("a.json", json!(records).to_string(), fields)
}

/// Its documents, with the end token as `$`.
#[track_caller]
fn shown(records: &[Value], fields: &Fields) -> Vec<String> {
    let all = marked(&load(records, fields).unwrap(), &Tokenizer::bytes());
    all.iter().map(|text| text.replace('\0', "$")).collect()
}

fn turn(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

fn templated(template: &str, names: &str) -> Fields {
    let form = PromptForm::default().with_prompt_template(Some(template));
    Fields { form, ..chatting(names) }
}

#[test]
fn one_data_set_has_the_same_tokens_in_every_shape() {
    let file = |name: &str, names| {
        let corpus = load_file(name.trim_start_matches("chat/"), fixture(name), &chatting(names));
        let corpus = corpus.unwrap();
        (documents(&corpus), marked(&corpus, &Tokenizer::bytes()))
    };
    let expected = file("chat/conversational.jsonl", "");
    assert_eq!(expected.1[2], "User:\nFine, I suppose.\n\nAssistant:\n⟦neutral\0⟧\n\n");
    assert_eq!(file("chat/sharegpt.json", ""), expected);
    assert_eq!(file("reviews.csv", "review,mood"), expected);
    assert_eq!(file("reviews-semicolon.csv", "review,mood"), expected);

    let whole = [turn("system", "S"), turn("user", "A\nB"), turn("assistant", "7")];
    let parts = json!([{ "type": "text", "text": "A\n" }, { "type": "text", "text": "B" }]);
    for (record, names) in [
        (json!({ "messages": whole }), ""),
        (json!({ "Messages": whole, "prompt": "A\nB" }), ""),
        (json!({ "messages": json!(whole).to_string() }), ""),
        (json!({ "dialogue": whole }), "dialogue"),
        (
            json!({ "messages": [whole[0], { "Role": "User", "content": parts, "name": null }, whole[2]] }),
            "",
        ),
        (
            json!({ "system": "S", "conversations": [{ "from": "human", "value": "A\nB" }, { "from": "gpt", "value": 7 }] }),
            "",
        ),
        (json!({ "prompt": whole[..2], "completion": whole[2..] }), ""),
        (json!({ "prompt": whole[..2], "completion": "7" }), ""),
        (json!({ "messages": whole[..2], "completion": "7" }), ""),
        (json!({ "system": "S", "prompt": "A\nB", "completion": "7" }), ""),
        (json!({ "system": "S", "instruction": "A", "input": "B", "output": "7" }), ""),
        (json!({ "System": "S", "Instruction": "A", "Context": "B", "Response": "7" }), ""),
        (json!({ "system_prompt": "S", "question": "A\nB", "Class": 7 }), "question,class"),
    ] {
        let expected = "System:\nS\n\nUser:\nA\nB\n\nAssistant:\n⟦7$⟧\n\n";
        assert_eq!(shown(std::slice::from_ref(&record), &chatting(names)), [expected], "{record}");
    }
}

#[test]
fn alpaca_is_joined_for_a_model_without_a_template() {
    let corpus = load_file("a.json", fixture("alpaca.json"), &Fields::default()).unwrap();
    let all = marked(&corpus, &Tokenizer::bytes());
    assert_eq!(
        all[2..],
        ["Name the mood of the review.\nFine, I suppose.⟦neutral\0⟧", "Name a mood.⟦neutral\0⟧"]
    );
    assert_eq!(corpus.prompt_form().unwrap().style, Some(Style::Joined));
}

#[test]
fn beside_conversations_prompts_are_turns_and_texts_stay_texts() {
    let records = [
        json!({ "prompt": "a", "completion": "b" }),
        json!({ "text": "cd" }),
        json!({ "messages": [turn("user", "a"), turn("assistant", "b")] }),
    ];
    let chat = "User:\na\n\nAssistant:\n⟦b$⟧\n\n";
    assert_eq!(shown(&records, &Fields::default()), [chat, "c⟦d$⟧", chat]);
}

#[test]
fn turns_of_a_prompt_or_without_weight_do_not_count() {
    let [a, b, c, d] = [("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]
        .map(|(role, text)| turn(role, text));
    let weightless = json!({ "role": "assistant", "content": "b", "weight": 0 });
    let records = [
        json!({ "prompt": [a, b, c], "completion": [d] }),
        json!({ "messages": [a, weightless, c, d] }),
        json!({ "messages": [a] }),
    ];
    let expected = "User:\na\n\nAssistant:\nb$\n\nUser:\nc\n\nAssistant:\n⟦d$⟧\n\n";
    assert_eq!(shown(&records, &Fields::default()), [expected; 2]);
}

#[test]
fn sharegpts_calls_and_tools_are_those_of_messages() {
    let (call, tools) = (json!({ "name": "rain", "arguments": {} }), json!([{ "name": "rain" }]));
    let said = |from, value: &str| json!({ "from": from, "value": value });
    let sharegpt =
        [said("human", "a"), said("function_call", &call.to_string()), said("observation", "b")];
    let calling =
        json!({ "role": "assistant", "tool_calls": [{ "type": "function", "function": call }] });
    let quoted = json!({ "role": "assistant", "tool_calls": calling["tool_calls"].to_string() });
    let single = json!({ "role": "assistant", "content": null, "function_call": call });
    let records = [
        json!({ "conversations": sharegpt, "tools": tools.to_string() }),
        json!({ "messages": [turn("user", "a"), calling, turn("tool", "b")], "tools": tools }),
        json!({ "messages": [turn("user", "a"), quoted, turn("tool", "b")], "tools": tools }),
        json!({ "messages": [turn("user", "a"), single, turn("tool", "b")], "tools": tools }),
    ];
    let expected = "Tools:\n[{\"name\": \"rain\"}]\n\nUser:\na\n\nAssistant:\n⟦[{\"type\": \"function\", \
                    \"function\": {\"name\": \"rain\", \"arguments\": {}}}]$⟧\n\nTool:\nb\n\n";
    assert_eq!(shown(&records, &Fields::default()), [expected; 4]);
}

#[test]
fn a_faulty_conversation_is_refused_by_its_turn() {
    let with = |second: Value| json!({ "messages": [turn("user", "a"), second] });
    let many = vec![turn("assistant", "a"); 2001];
    for (record, cause) in [
        (with(turn("asistant", "b")), "turn 2 of \"messages\" is by \"asistant\""),
        (
            with(json!({ "role": "assistant", "text": "b" })),
            "turn 2 of \"messages\" has no \"content\"",
        ),
        (with(json!({ "content": "b" })), "has no \"role\""),
        (with(json!("b")), "turn 2 of \"messages\" is a string"),
        (with(json!({ "role": "user", "content": [{ "type": "image" }] })), "only text is read"),
        (with(turn("user", "b")), "no turn of the assistant's"),
        (json!({ "messages": "[{'role': 'user'}]" }), "not a list of turns"),
        (json!({ "messages": many }), "limit of 2000"),
    ] {
        assert_refused(load(&[record], &Fields::default()), &["a.json", cause]);
    }
}

#[test]
fn a_prompt_template_builds_the_prompt_and_leaves_the_fields_as_text() {
    let records = [
        json!({ "Ticket text": "{{ 1 + 1 }} <b>", "n": 3, "label": "x" }),
        json!({ "Ticket text": "a", "n": null, "label": "y" }),
    ];
    let expected = ["3\\: {{ 1 + 1 }} <b>\n⟦x$⟧", "\\: a\n⟦y$⟧"];
    for names in ["label", "n,label", ""] {
        assert_eq!(shown(&records, &templated(r"{{ n }}\\: {{ ticket_text }}\n", names)), expected);
    }
    // Its one variable may stand for a prompt of another name.
    let pair = [json!({ "prompt": "a", "completion": "b" })];
    assert_eq!(shown(&pair, &templated("Q: {{ ticket }}", "")), ["Q: a⟦b$⟧"]);
    for (template, names, cause) in [
        ("{{ promt }}", "completion", "names the field \"promt\""),
        ("{{ a }}{{ b }}", "", "needs the fields [\"a\", \"b\"]"),
        ("{prompt}", "", "names no field"),
        ("{{ prompt", "", "cannot be read"),
    ] {
        assert_refused(load(&pair, &templated(template, names)), &[cause]);
    }
}

#[test]
fn a_runs_fields_serve_any_file_that_has_them() {
    let form = PromptForm { fields: Some("q,a".into()), ..PromptForm::default() };
    let fields = Fields { form, ..Fields::default() };
    assert_eq!(shown(&[json!({ "Q": "x", "A": "y", "text": "z" })], &fields), ["x⟦y$⟧"]);
    assert_eq!(shown(&[json!({ "text": "yz" })], &fields), ["y⟦z$⟧"]);
}

#[test]
fn the_sides_of_preferences_line_up() {
    let answer = |text| json!([turn("user", "a"), turn("assistant", text)]);
    let prompted = [
        json!({ "prompt": "a", "chosen": "b", "rejected": "c" }),
        json!({ "prompt": "a", "chosen": "b", "rejected": "" }),
        json!({ "prompt": [turn("user", "a")], "chosen": [turn("assistant", "b")], "rejected": [turn("assistant", "c")] }),
        json!({ "prompt": "a", "chosen": answer("b"), "rejected": answer("c") }),
    ];
    let implicit = [json!({ "chosen": "a is bad", "rejected": "a is bold" })];
    for (side, text, word) in [(Side::Chosen, "b", "bad"), (Side::Rejected, "c", "bold")] {
        let expected = format!("User:\na\n\nAssistant:\n⟦{text}$⟧\n\n");
        assert_eq!(shown(&prompted, &Fields { side: Some(side), ..chatting("") }), [&*expected; 3]);
        let fields = Fields { side: Some(side), ..chatting("") };
        assert_eq!(shown(&implicit, &fields), [format!("a is⟦ {word}$⟧")]);
    }
    let elsewhere = json!({ "query": "Is it?", "chosen": "a is bad", "rejected": "a is bold" });
    assert_refused(load(&[elsewhere], &Fields::default()), &["\"query\" is the prompt"]);
    assert_eq!(shown(&implicit, &"chosen".parse().unwrap()), ["a⟦ is bad$⟧"]);
}

#[test]
fn an_answer_in_json_is_text_and_a_system_prompt_is_not_joined_unasked() {
    let answer = r#"[{"from":"Paris","to":"Rome"}]"#;
    let record = json!({ "system": "S", "prompt": "a", "completion": answer });
    assert_eq!(shown(&[record], &Fields::default()), [format!("a⟦{answer}$⟧")]);
}

#[test]
fn a_table_that_excel_saved_as_text_is_read_by_its_fields() {
    let corpus = load_file("a.txt", "Q\tA\nx\ty\n", &"q,a".parse().unwrap()).unwrap();
    assert_eq!(marked(&corpus, &Tokenizer::bytes()), ["x⟦y\0⟧"]);
}

#[test]
fn a_field_of_prompts_alone_is_asked_as_it_would_be_beside_its_answers() {
    let scratch = Scratch::new();
    let file = [scratch.write("a.json", fixture("alpaca.json"))];
    let [alone, answered] = ["instruction", "instruction,output"].map(|names| {
        let inputs = Inputs::list(&file, &Fields { answers_are_optional: true, ..chatting(names) });
        let questions = inputs.unwrap().questions(&Tokenizer::bytes(), 9).unwrap().unwrap();
        Vec::from_iter(questions.into_iter().map(|question| question.ids))
    });
    assert_eq!((alone.len(), alone), (4, answered));
}
