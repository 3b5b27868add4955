//! `eval --exact-match`, and the forms in which `generate` prompts a model.

use std::fs::File;

use neox_data::Tokenizer;
use serde_json::{Value, json};

use super::{BYTE_ROWS, HIDDEN, POSITIONS, assert_figure};
use crate::{Project, assert_names, finish};

/// What the model `chain` writes after each of some bytes. 0 is the end token.
const NEXT: [(&[u8], u8); HIDDEN] = [
    (b"1 ", b'a'),
    (b"a", b'b'),
    (b"b", 0),
    (b"2", b' '),
    (b"3z;", b'z'),
    (b":", b'o'),
    (b"o", b';'),
    (b"\t", b'\t'),
];

/// Its turns end with no end token.
const TEMPLATE: &str = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}\
                        {% if add_generation_prompt %}a:{% endif %}";

fn project() -> Project {
    let project = Project::new();
    project.write_model("chain", (&Tokenizer::bytes(), BYTE_ROWS), |name, at| {
        let (id, (before, after)) = (u8::try_from(at / HIDDEN), NEXT[at % HIDDEN]);
        f32::from(match name {
            "embed_in.weight" => id.is_ok_and(|id| before.contains(&id)),
            "embed_out.weight" => id == Ok(after),
            _ => name == "final_layer_norm.weight",
        })
    });
    project.write_random_model("random");
    project.write("turns.jinja", TEMPLATE);
    project
}

fn lines(rows: impl IntoIterator<Item = Value>) -> String {
    rows.into_iter().map(|row| format!("{row}\n")).collect()
}

fn examples(pairs: &[(&str, &str)]) -> String {
    lines(pairs.iter().map(|(prompt, answer)| json!({ "prompt": prompt, "completion": answer })))
}

fn rows(project: &Project, file: &str) -> Vec<Value> {
    serde_json::Deserializer::from_slice(&project.read(file)).into_iter().flatten().collect()
}

#[test]
fn an_answer_is_right_only_if_it_ends_where_the_expected_one_does() {
    let project = project();
    let right = [("1", "ab"), ("2", "ab"), ("1", " ab\n")];
    let wrong = [("1", "a"), ("1", "abc"), ("2", "AB"), ("3", "zz"), ("\t", "ab")];
    project.write("data.jsonl", examples(&[&right[..], &wrong].concat()));
    project.write("wrong.jsonl", "mine");
    let line = "chain --data data.jsonl --exact-match";
    for more in ["", "--precision int8", "--wrong-answers wrong.jsonl"] {
        let score = project.score(&format!("{line} {more}"));
        assert_eq!([&score["exact_match"], &score["examples"]], [&json!(0.375), &json!(8)]);
        // From scipy's `binomtest(3, 8).proportion_ci(method="wilson")`.
        assert_figure(&score["exact_match_interval"][0], 0.136_844_286, 1e-8);
        assert_figure(&score["exact_match_interval"][1], 0.694_257_605, 1e-8);
    }
    let found = rows(&project, "wrong.jsonl");
    let first =
        json!({ "example": 4, "prompt": "1", "expected": "a", "got": "ab", "finished": true });
    assert_eq!(found[0], first);
    let [endless, blank] = ["z", "\t"].map(|it| it.repeat(POSITIONS));
    assert_eq!(
        Vec::from_iter(found.iter().map(|row| &row["got"])),
        ["ab", "ab", " ab", &endless, &blank]
    );
    assert_eq!(project.read("wrong.jsonl.1"), b"mine");

    let text = project.run(&format!("eval {line} --max-samples 3 --device cpu")).stdout;
    assert_names(
        &text,
        &["loss ", "exact match    100.0%, 3 of 3 (95% interval: 43.9% to 100.0%)"],
    );
}

#[test]
fn an_example_may_fill_the_context_and_one_that_is_cut_is_wrong() {
    let project = project();
    let prompts = [2, 1].map(|room| format!("{:->1$}", 1, POSITIONS - room));
    let too_long = "1".repeat(2 * POSITIONS);
    project.write(
        "data.jsonl",
        examples(&[&prompts[0], &prompts[1], &too_long].map(|it| (&**it, "ab"))),
    );
    let line = "chain --data data.jsonl --exact-match";
    assert_names(&project.error(&format!("eval {line} --device cpu"), 2), &["--allow-chopped"]);
    let score = project.score(&format!("{line} --allow-chopped"));
    assert_eq!([&score["right"], &score["examples"]], [1, 3]);
}

#[test]
fn a_conversation_is_asked_for_its_last_answer_which_ends_with_its_turn() {
    let project = project();
    let conversation = |contents: &[&str]| {
        let turn = |(role, content)| json!({ "role": role, "content": content });
        let turns = ["user", "assistant"].iter().cycle().zip(contents).map(turn);
        json!({ "messages": Vec::from_iter(turns) })
    };
    let all: [&[&str]; 4] =
        [&["q"], &["q", "x", "q", "o"], &["q", "o", "r", "x"], &["q", "o", "bye"]];
    project.write("chat.jsonl", lines(all.map(conversation)));
    let line = "chain --data chat.jsonl --chat-template turns.jinja --exact-match";
    let score = project.score(&format!("{line} --wrong-answers wrong"));
    assert_eq!([&score["right"], &score["examples"]], [2, 3]);
    let wrong =
        json!({ "example": 2, "prompt": "r", "expected": "x", "got": "o", "finished": true });
    assert_eq!(rows(&project, "wrong"), [wrong]);
    assert_eq!(project.score(&format!("{line} --max-samples 2"))["examples"], 2);
    assert_eq!(project.generate("chain --prompt q --chat-template turns.jinja"), "o\n");
}

#[test]
fn what_has_no_answers_or_no_prompts_is_refused_by_name() {
    let project = project();
    project.write("book.txt", "Once upon a time.");
    project.write("data.jsonl", examples(&[("1", "ab")]));
    project.run("preprocess --input data.jsonl --output-prefix pair --tokenizer bytes");
    let pair = "pair_text_document";
    let cases: [(&str, &[&str]); 11] = [
        (
            "eval chain --exact-match --data book.txt",
            &["--exact-match", "plain text has no answers"],
        ),
        ("eval chain --exact-match --data corpus.jsonl", &["--exact-match", "--fields"]),
        (&format!("eval chain --exact-match --data {pair}"), &["--exact-match", ".bin/.idx"]),
        ("eval chain --data data.jsonl --wrong-answers w", &["--exact-match"]),
        (
            "eval chain --exact-match --data data.jsonl --wrong-answers ./data.jsonl",
            &["this file too"],
        ),
        ("eval chain --exact-match --data . --wrong-answers new/w.jsonl", &["this folder too"]),
        (&format!("generate chain --prompts {pair}"), &[".bin/.idx"]),
        ("generate chain --prompts book.txt --fields a,b", &["book.txt", "--fields"]),
        ("generate chain --prompt a --fields a,b", &["--fields needs --prompts"]),
        ("generate chain --chat", &["--chat needs --prompt"]),
        ("generate chain --prompt a --chat --raw", &["--chat", "--raw"]),
    ];
    for (line, words) in cases {
        assert_names(&project.error(&format!("{line} --device cpu"), 2), words);
    }
}

/// The logits of each first token, which tell any two prompts apart.
const FIRST: &str = "--max-tokens 1 --set return_logits=true --output out";

fn last_logits(project: &Project) -> Vec<Value> {
    rows(project, "out").iter().map(|row| row["logits"][0].clone()).collect()
}

/// Whether the last command gave `model` exactly the prompts `raw`.
#[track_caller]
fn assert_prompted(project: &Project, model: &str, raw: &[&str]) {
    let found = last_logits(project);
    project.write("raw.jsonl", lines(raw.iter().map(|text| json!({ "text": text }))));
    project.generate(&format!("{model} --raw --prompts raw.jsonl {FIRST}"));
    assert!(found.iter().all(Value::is_array) && found == last_logits(project), "{raw:?}");
}

#[test]
fn a_chat_keeps_its_system_turn_and_the_newest_exchanges_that_fit() {
    let project = project();
    project.write("typed", "one\n\ntwo\nsix\n");
    let line = "generate random --device cpu --interactive --chat-template turns.jinja --system S";
    let chat = |flag: &str| {
        let mut command = project.command(&format!("{line} {FIRST} {flag}"));
        finish(command.stdin(File::open(project.path("typed")).unwrap()), 0)
    };
    assert_eq!(chat("--chat").stderr.matches("lost 1 exchange from its start").count(), 1);
    let answers = rows(&project, "out");
    let [first, second] = [0, 1].map(|turn| answers[turn]["text"].as_str().unwrap().trim());
    let later = [format!("s:S;u:one;a:{first};u:two;a:"), format!("s:S;u:two;a:{second};u:six;a:")];
    assert_prompted(&project, "random", &["s:S;u:one;a:", &later[0], &later[1]]);

    chat("");
    assert_prompted(
        &project,
        "random",
        &["s:S;u:one;a:", "s:S;u:;a:", "s:S;u:two;a:", "s:S;u:six;a:"],
    );
    project.generate(&format!("random --chat --prompt Hi {FIRST}"));
    assert_prompted(&project, "random", &["User:\nHi\n\nAssistant:\n"]);
}

#[test]
fn a_run_is_prompted_in_the_form_that_it_was_trained_in() {
    let project = project();
    project.write("data.csv", "q,label\n".to_owned() + &"x,y\n".repeat(20));
    let form = "--prompt-template <{{q}}> --chat-template turns.jinja";
    // It must not learn to end at once, since an end has no logits on record.
    let idle = "--set train_iters=1 --set optimizer.params.lr=0";
    project.run(&format!("train tiny.yml --data data.csv {form} --out run {idle}"));
    project.write("new.csv", "q\nv\nw\n");
    project.write("lines.txt", "v\nw\n");
    for (prompts, raw) in [
        ("--prompt v", &["u:<v>;a:"][..]),
        ("--prompts lines.txt", &["u:<v>;a:", "u:<w>;a:"]),
        ("--prompts new.csv --system S", &["s:S;u:<v>;a:", "s:S;u:<w>;a:"]),
        ("--prompts new.csv --prompt-template {{q}}!", &["u:v!;a:", "u:w!;a:"]),
        ("--prompts new.csv --fields q --raw", &["v", "w"]),
    ] {
        project.generate(&format!("run {prompts} {FIRST}"));
        assert_prompted(&project, "run", raw);
    }
}

#[test]
fn an_answer_may_be_longer_than_a_continuation_and_says_if_it_is_cut() {
    let project = Project::new();
    let config = json!({
        "model_type": "gpt_neox", "hidden_size": HIDDEN, "num_attention_heads": 1,
        "num_hidden_layers": 1, "intermediate_size": 8, "max_position_embeddings": 100,
    });
    project.write_model_of(&config, "z", (&Tokenizer::bytes(), BYTE_ROWS), |name, at| {
        let is_z = name == "embed_out.weight" && at / HIDDEN == usize::from(b'z');
        f32::from(is_z || name == "final_layer_norm.bias")
    });
    let prompt = "User:\nq\n\nAssistant:\n";
    assert_eq!(project.generate("z --prompt q --chat").trim().len(), 100 - prompt.len());
    assert_eq!(project.generate("z --prompt q").trim().len(), 64);
    let printed = project.run("generate z --prompt q --chat --set maximum_tokens=2 --device cpu");
    assert_eq!(printed.stdout, "zz\n");
    assert_names(&printed.stderr, &["no chat template", "cut short by --max-tokens 2"]);
}
