//! The form of a run's prompts: chosen once, shown, remembered and exported.

use std::fs;

use neox_data::Tokenizer;
use serde_json::{Value, json};

use crate::models::random_weight;
use crate::{Project, assert_names, assert_near};

const TEMPLATE: &str = "{% for turn in messages %}<{{ turn.role[0] }}>{{ turn.content }}\
                        {{ eos_token if turn.role == 'assistant' }}{% endfor %}\
                        {{ '<a>' if add_generation_prompt }}";
const CONFIG: &str = "
optimizer: {type: Adam, params: {lr: 1.0e-2}}
train_micro_batch_size_per_gpu: 2
train_iters: 4
pack_impl: unpacked
eval_iters: 0
";
const DATA: &str = "--data qa.csv --fields q,a";

/// With the models `base` and `chat`, which differ only in that the second has a template.
fn project() -> Project {
    let project = Project::new();
    let config = json!({
        "model_type": "gpt_neox", "hidden_size": 8, "num_attention_heads": 1,
        "num_hidden_layers": 1, "intermediate_size": 8, "max_position_embeddings": 64,
    });
    for name in ["base", "chat"] {
        project.write_model_of(&config, name, (&Tokenizer::bytes(), 512), random_weight);
    }
    project.write("chat/chat_template.jinja", TEMPLATE);
    project.write("tune.yml", CONFIG);
    project.write("qa.csv", "q,a\n".to_owned() + &"hi,yo\n".repeat(4));
    project
}

impl Project {
    /// The first sample, with the end token as `$`.
    #[track_caller]
    fn sample_text(&self, arguments: &str) -> String {
        let printed = self.run(&format!("samples tune.yml --text {arguments}"));
        printed.stdout.trim_end().replace("\\u0000", "$")
    }

    #[track_caller]
    fn loss(&self, arguments: &str) -> Value {
        let printed = self.run(&format!("eval {arguments} --json --device cpu"));
        serde_json::from_str::<Value>(&printed.stdout).unwrap()["loss"].take()
    }
}

#[test]
fn a_chat_model_takes_prompts_as_turns_unless_the_user_says_otherwise() {
    let project = project();
    project.write("own.jinja", TEMPLATE.replace('<', "["));
    for (arguments, text) in [
        ("--from chat", "<u>hi<a>⟦yo$⟧"),
        ("--from chat --chat-template none", "hi⟦yo$⟧"),
        ("--from chat --chat-template own.jinja", "[u>hi[a>⟦yo$⟧"),
        ("--from chat --prompt-template Q:{{q}}?", "<u>Q:hi?<a>⟦yo$⟧"),
        ("--from base", "hi⟦yo$⟧"),
        ("--from base --chat-template plain", "User:\nhi\n\nAssistant:\n⟦yo$⟧"),
    ] {
        assert_eq!(project.sample_text(&format!("{DATA} {arguments}")), text, "{arguments}");
    }
    let rendered = "prompt,completion\n[u>hi<|assistant|>,yo\n";
    project.write("chat/chat_template.jinja", TEMPLATE.replace("<a>", "<|assistant|>"));
    project.write("rendered.csv", rendered);
    assert_eq!(project.sample_text("--from chat --data rendered.csv"), "[u>hi<|assistant|>⟦yo$⟧");
    project.write("rendered.csv", format!("{rendered}hi,yo\n"));
    let mixed = project.error("samples tune.yml --from chat --data rendered.csv", 2);
    assert_names(&mixed, &["rendered.csv", "--chat-template none"]);
    project.write("m.jsonl", r#"{"messages": [{"role": "assistant", "content": "a"}]}"#);
    let unused = "samples tune.yml --from base --data m.jsonl --prompt-template {{q}}";
    assert_names(&project.error(unused, 2), &["--prompt-template", "no record has a prompt"]);
}

#[test]
fn a_run_resumes_scores_and_exports_in_the_form_that_it_began_in() {
    let project = project();
    project.write("own.jinja", TEMPLATE.replace('<', "["));
    let train = format!("train tune.yml --from chat {DATA} --prompt-template Q:{{{{q}}}}");
    let train = format!("{train} --chat-template own.jinja");
    project.run(&format!("{train} --out whole"));
    project.run(&format!("{train} --out run --set exit_interval=2"));
    fs::rename(project.path("own.jinja"), project.path("moved.jinja")).unwrap();
    let other = project.error(&format!("{train} --out run --set chat_template=none"), 2);
    assert_names(&other, &["chat_template", "another form"]);
    project.run(&format!(
        "{} --out run --set exit_interval=3",
        train.split(" --prompt").next().unwrap()
    ));
    fs::copy(project.path("moved.jinja"), project.path("own.jinja")).unwrap();
    project.run(&format!("{train} --out run"));
    assert!(project.tensors("run") == project.tensors("whole"));

    let spelt_out = "--data spelt.jsonl --chat-template none --prompt-template=";
    project.write("spelt.jsonl", r#"{"prompt": "[u>Q:hi[a>", "completion": "yo"}"#);
    let loss = project.loss(&format!("run {spelt_out}"));
    assert_ne!(project.loss(&format!("run {DATA} --chat-template none")), loss);
    assert_names(&project.run("export run --to hf").stderr, &["Q:{{q}}"]);
    for model in ["run", "hf"] {
        let remembered = project.loss(&format!("{model} --data qa.csv --max-samples 1"));
        assert_eq!(remembered, loss, "{model}");
    }
    let config: Value = serde_json::from_slice(&project.read("hf/tokenizer_config.json")).unwrap();
    assert_eq!(config["chat_template"], TEMPLATE.replace('<', "["));
    assert_eq!(project.sample_text(&format!("--from hf {DATA}")), "[u>Q:hi[a>⟦yo$⟧");
}

#[test]
fn the_export_of_a_run_on_bare_prompts_has_a_template_that_leaves_them_bare() {
    let project = project();
    project.run(&format!("train tune.yml --from chat {DATA} --chat-template none --out run"));
    project.run("export run --to hf");
    let config: Value = serde_json::from_slice(&project.read("hf/tokenizer_config.json")).unwrap();
    project.write("exported.jinja", config["chat_template"].as_str().unwrap());
    let through_it = format!("--from base {DATA} --chat-template exported.jinja");
    assert_eq!(project.sample_text(&through_it), "hi⟦yo$⟧");
    let turns = ["user", "assistant"].map(|role| json!({ "role": role, "content": "a" }));
    project.write("m.jsonl", json!({ "messages": turns }).to_string());
    assert_eq!(project.sample_text("--from hf --data m.jsonl"), "User:\na\n\nAssistant:\n⟦a$⟧");
}

#[test]
fn tokens_from_preprocess_bring_their_form_to_a_run() {
    let project = project();
    let input = "--input qa.csv --fields q,a --tokenizer bytes --chat-template plain";
    project.run(&format!("preprocess {input} --output-prefix qa"));
    project.run("train tune.yml --from base --data qa_text_document --out run");
    assert_eq!(project.loss("run --data qa.csv"), project.loss("run --data qa_text_document"));
    project.run("preprocess --input qa.csv --fields q,a --tokenizer bytes --output-prefix bare");
    for command in ["eval run", "samples tune.yml --from run"] {
        let refusal = project.error(&format!("{command} --data bare_text_document"), 2);
        assert_names(&refusal, &["bare_text_document", "another form"]);
    }
}

#[test]
fn adapters_are_exported_with_their_template() {
    let project = project();
    let lora =
        "--chat-template plain --set quantization.lora.rank=2 --set quantization.lora.base=float";
    project.run(&format!("train tune.yml --from base {DATA} {lora} --out run"));
    project.run("export run --adapter --to adapter");
    let config = String::from_utf8(project.read("adapter/tokenizer_config.json")).unwrap();
    assert_names(&config, &["chat_template", "Assistant:"]);
}

#[test]
#[ignore = "downloads from huggingface.co"]
fn smollm2_has_transformers_loss_on_conversations() {
    let project = Project::new();
    project.write("messages.jsonl", include_str!("../fixtures/cases/messages.jsonl"));
    let line = "eval HuggingFaceTB/SmolLM2-135M-Instruct --data messages.jsonl --json --device cpu";
    let score: Value = serde_json::from_str(&project.run(line).stdout).unwrap();
    assert_eq!(score["tokens"], 16);
    assert_near(&[score["loss"].as_f64().unwrap()], &[6.81917], 1e-4);
}
