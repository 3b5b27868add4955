//! `neox8 generate`.

use std::fs::File;

use neox_data::Tokenizer;
use serde_json::{Map, Value, json};

use super::{BYTE_ROWS, POSITIONS};
use crate::reference_data::reference;
use crate::{Project, assert_names, finish};

/// With a model called `z`, which says nothing but that.
fn project() -> Project {
    let project = Project::new();
    let logit = |id| if id == usize::from(b'z') { 50.0 } else { 0.0 };
    project.write_constant_model("z", (&Tokenizer::bytes(), BYTE_ROWS), logit);
    project
}

fn column(rows: &[Value], key: &str) -> Value {
    rows.iter().map(|row| row[key].clone()).collect()
}

#[test]
fn a_prompt_is_continued_on_standard_output_and_no_file_is_written() {
    let project = project();
    assert_eq!(project.generate("z --prompt Once --max-tokens 3"), "zzz\n");
    assert!(!project.path("samples.txt").exists());
}

#[test]
fn a_text_ends_with_its_document_or_at_the_models_length() {
    let project = project();
    project.write_constant_model("eod", (&Tokenizer::bytes(), BYTE_ROWS), |id| -(id as f32));
    assert_eq!(project.generate("eod --prompt a --output ended"), "\n");
    let ended =
        json!({ "context": "a", "text": "", "length": 0, "finished": true, "message": null });
    assert_eq!(project.samples("ended"), [ended]);

    assert_eq!(project.generate("z --prompt ab --output full"), "z".repeat(POSITIONS - 2) + "\n");
    let full = &project.samples("full")[0];
    assert_eq!(full["finished"], false);
    assert_names(full["message"].as_str().unwrap(), &["32 tokens"]);
    assert_eq!(project.generate("z --prompt ab --set seq_length=5"), "zzz\n");

    let line = format!("generate z --device cpu --prompt {}", "a".repeat(POSITIONS));
    assert_names(&project.error(&line, 2), &["--prompt", "32 tokens"]);
}

#[test]
fn the_seed_alone_decides_the_texts_with_or_without_the_cache() {
    let project = Project::new();
    project.write_random_model("random");
    let texts = |rest: &str| {
        let sampling = "--temperature 0.8 --top-k 40 --top-p 0.9 --max-tokens 20 --num-samples 2";
        let printed =
            project.generate(&format!("random --prompt né {sampling} --output out {rest}"));
        let texts: [String; 2] =
            serde_json::from_value(column(&project.samples("out"), "text")).unwrap();
        assert_eq!(printed, texts.join("\n") + "\n");
        texts
    };
    let first = texts("--seed 1");
    assert_ne!(first[0], first[1]);
    assert_eq!(texts("--set seed=1 --set recompute=true"), first);
    assert_ne!(texts("--set seed=1 --seed 2"), first);
}

#[test]
fn no_text_and_no_logit_depends_on_the_batch() {
    let project = Project::new();
    project.write_random_model("random");
    // The longer a prompt, the sooner its text leaves the batch.
    let prompts =
        [1, 28, 9, 30, 17, 3, 25].map(|length| &"the quick brown fox jumps over it"[..length]);
    project.write("prompts.txt", prompts.join("\n"));
    for settings in ["--repetition-penalty 1.5", "--temperature 2 --precision int8"] {
        let results = |batch: &str| {
            let files = "--prompts prompts.txt --output out --set return_logits=true";
            (
                project.generate(&format!("random {files} {settings} {batch}")),
                project.samples("out"),
            )
        };
        let (printed, rows) = results("--batch-size 1");
        assert_eq!(column(&rows, "context"), json!(prompts.map(str::trim)));
        let lines = rows.iter().map(|row| format!("{}\n", row["text"].as_str().unwrap()));
        assert_eq!(printed, lines.collect::<String>());
        for batch in ["", "--set generation_batch_size=3"] {
            assert!(results(batch) == (printed.clone(), rows.clone()), "{settings} {batch}");
        }
    }
}

/// With a model called `words`, which likes its words in the order of their ids. A penalty of 2
/// makes it say each once.
fn project_of_words() -> Project {
    let project = Project::new();
    let vocab = json!({ "one": 0, "two": 1, "three": 2, "four": 3, "<|endoftext|>": 4, "x": 5 });
    let model = json!({ "type": "WordLevel", "unk_token": "x", "vocab": vocab });
    project.write("words.json", json!({ "model": model }).to_string());
    let words = Tokenizer::from_json_file(&project.path("words.json")).unwrap();
    project.write_constant_model("words", (&words, 128), |id| 20.0 - id as f32);
    project
}

#[test]
fn a_repetition_penalty_covers_the_prompt_and_the_text() {
    let project = project_of_words();
    let text = |rest| project.generate(&format!("words --prompt two --max-tokens 4 {rest}"));
    assert_eq!(text("--repetition-penalty 2"), " one three four\n");
    // 20 / 1.08 lies between the logits of `two` and `three`, however often `one` has come.
    assert_eq!(text("--set repetition_penalty=1.08"), " one one one one\n");
}

#[test]
fn a_text_ends_before_a_stop_string_or_at_any_of_the_models_end_tokens() {
    let project = project_of_words();
    let ends_as = |stops: &[&str], text: &str, length: usize, finished: bool| {
        let settings =
            "--repetition-penalty 2 --max-tokens 3 --set return_logits=true --output out";
        let mut command =
            project.command(&format!("generate words --device cpu --prompt x {settings}"));
        command.args(stops.iter().flat_map(|stop| ["--stop", stop]));
        assert_eq!(finish(&mut command, 0).stdout, format!("{text}\n"));
        let row = &project.samples("out")[0];
        let found = json!([row["text"], row["length"], row["finished"], row["message"]]);
        assert_eq!(found, json!([text, length, finished, null]));
        assert_eq!(row["logits"].as_array().unwrap().len(), length);
    };
    ends_as(&["hre"], " one two t", 3, true);
    ends_as(&["four", "ne two th"], " o", 1, true);
    ends_as(&[" two"], " one", 1, true);
    // What might have begun one is shown in the end, and the prompt is not searched.
    ends_as(&["one twice", "three four", "x"], " one two three", 3, false);
    project.write("words/generation_config.json", r#"{"eos_token_id": [4, 2]}"#);
    ends_as(&[], " one two", 2, true);
}

#[test]
fn padding_rows_are_never_generated_even_if_they_are_the_likeliest() {
    const TOKENS: usize = 50_277;
    let project = Project::new();
    let word = |id| if id == 0 { "<|endoftext|>".to_owned() } else { format!("w{id}") };
    let vocab: Map<_, _> = (0..TOKENS).map(|id| (word(id), id.into())).collect();
    let model = json!({ "type": "WordLevel", "unk_token": "w1", "vocab": vocab });
    project.write("words.json", json!({ "model": model }).to_string());
    let words = Tokenizer::from_json_file(&project.path("words.json")).unwrap();
    let logit = |id: usize| 50.0 * id.saturating_sub(TOKENS - 2) as f32;
    project.write_constant_model("padded", (&words, 50_304), logit);
    let sampled = project.generate("padded --prompt w5 --max-tokens 2 --temperature 1");
    assert_eq!(sampled, " w50276 w50276\n");

    // The `bytes` tokenizer counts 256 ids that stand for no byte.
    let logit = |id| if id == usize::from(b'z') { 1.0 } else { (id / 256 * 2) as f32 };
    project.write_constant_model("bytes", (&Tokenizer::bytes(), BYTE_ROWS), logit);
    assert_eq!(project.generate("bytes --prompt a --max-tokens 2"), "zz\n");
}

#[test]
fn a_file_of_prompts_gives_a_line_each_and_earlier_results_are_kept() {
    let project = project();
    project.write("prompts.txt", " one\ntwo; ;three\n");
    project.write("samples.txt", "mine");
    let keys = "load: z\nsample_input_file: prompts.txt\nprompt_end: ;\nmaximum_tokens: 2";
    project.write("keys.yml", keys);
    assert_eq!(project.generate("keys.yml --set return_logits=true"), "zz\nzz\n");
    let rows = project.samples("samples.txt");
    assert_eq!(column(&rows, "context"), json!(["one\ntwo", "three"]));
    assert_eq!(rows[1]["logits"][1][usize::from(b'z')], 50.0);
    assert_eq!(project.read("samples.txt.1"), b"mine");
}

#[test]
fn prompts_may_come_from_standard_input() {
    let project = project();
    project.write("typed", "one\n\ntwo");
    let line =
        "generate z --set text_gen_type=interactive --max-tokens 1 --output out --device cpu";
    let mut command = project.command(line);
    let printed = finish(command.stdin(File::open(project.path("typed")).unwrap()), 0);
    assert_eq!(printed.stdout, "z\nz\nz\n");
    assert_eq!(column(&project.samples("out"), "context"), json!(["one", "", "two"]));
}

#[test]
fn bad_input_is_named_before_anything_is_written() {
    let project = project();
    project.write("long.txt", "short\n".to_owned() + &"a".repeat(POSITIONS));
    project.write("blank.txt", " \n");
    let cases: [(&str, &[&str]); 13] = [
        ("--prompt a", &["MODEL", "`load`"]),
        ("z --prompts long.txt", &["long.txt, prompt 2"]),
        ("z --prompts blank.txt", &["blank.txt", "no prompt"]),
        ("z --prompts absent.txt", &["absent.txt"]),
        ("z --prompts long.txt --output ./long.txt", &["long.txt", "--output"]),
        ("z --output z", &["cannot write z"]),
        ("z --top-p 1.5", &["--top-p"]),
        ("z --temperature nan", &["--temperature"]),
        ("z --repetition-penalty 1e-60", &["--repetition-penalty", "above 0"]),
        ("z --stop=", &["--stop"]),
        ("z --batch-size 0", &["--batch-size"]),
        ("z --batch-size 1025", &["--batch-size", "1024"]),
        ("z --set num_layers=3", &["num_layers", "3", "2"]),
    ];
    for (arguments, words) in cases {
        assert_names(&project.error(&format!("generate --device cpu {arguments}"), 2), words);
    }
    assert!(!project.path("samples.txt").exists());
}

#[test]
#[ignore = "needs NEOX8_SHARED_DATA"]
fn upstreams_generation_config_works_unedited() {
    let project = project();
    project.write("load.yml", "load: z");
    for model in ["z", "load.yml"] {
        let mut command = project.command(&format!("generate --device cpu {model}"));
        finish(command.arg(reference("neox-configs/text_generation.yml")), 0);
        let texts = column(&project.samples("sample_output.txt"), "text");
        assert_eq!(texts, json!(vec!["z".repeat(POSITIONS - 1); 10]));
    }
}
