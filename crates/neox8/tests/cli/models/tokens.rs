//! A model's added tokens, end tokens and templates, from its files through a run to an export.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;

use neox_data::Tokenizer;
use serde_json::{Value, json};

use super::BYTE_ROWS;
use crate::{Project, assert_names, finish};

const TUNE: &str = "train tune.yml --data examples.jsonl --set train_iters=2 --set seq_length=8 \
                    --set eval_iters=0 --set split=1,0,0";
const PIECES: &[u8] = include_bytes!("../../../../neox-data/tests/data/fixtures/spm/llama.model");
const TEMPLATE: &str = "{% for question, answer in messages | batch(2, {}) %}\
                        <|user|>{{ question.content }}{{ answer.content ~ '<|end|>' if answer }}{% endfor %}";
const USER: u32 = 5;
const END: u32 = 6;

impl Project {
    /// With a chat model in `chat`, in the files of transformers' older tokenizers. It always says
    /// the token `favourite`.
    fn with_chat_model(favourite: u32) -> Self {
        let project = Self::new();
        let logit = |id| if id == favourite as usize { 20.0 } else { 0.0 };
        project.write_constant_model("chat", (&Tokenizer::bytes(), BYTE_ROWS), logit);
        fs::remove_file(project.path("chat/tokenizer.json")).unwrap();
        for (name, content) in [
            ("vocab.json", json!({ "<|endoftext|>": 0, "a": 1, "b": 2, "ab": 3, ".": 4 })),
            ("added_tokens.json", json!({ "<|user|>": USER, "<|end|>": END })),
            ("special_tokens_map.json", json!({ "eos_token": "<|end|>", "pad_token": "<|user|>" })),
            ("tokenizer_config.json", json!({ "chat_template": TEMPLATE })),
            ("generation_config.json", json!({ "eos_token_id": [END, 4], "top_k": 7 })),
        ] {
            project.write(&format!("chat/{name}"), content.to_string());
        }
        project.write("chat/merges.txt", "a b\n");
        project.write("tune.yml", include_str!("../../../configs/finetune.yml"));
        let example = json!({ "prompt": "<|user|>ab", "completion": "a" });
        project.write("examples.jsonl", format!("{example}\n").repeat(40));
        project
    }

    /// Runs `line` against the hub at `endpoint`, with a cache of the project's own.
    fn run_with_hub(&self, endpoint: &str, line: &str) {
        let mut command = self.command(line);
        command.env("HF_ENDPOINT", endpoint).env("NO_PROXY", "127.0.0.1");
        command.env("HF_HOME", self.path("hf-home")).env("HF_HUB_CACHE", self.path("hub"));
        finish(command.env_remove("HF_HUB_OFFLINE").env_remove("HF_TOKEN"), 0);
    }
}

/// Serves `folder` on the loopback interface, as every revision of every model, until the tests end.
fn serve(folder: PathBuf) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let content = move |path: &str| {
        let (_, rest) = path.split_once("/resolve/").or(path.split_once("/tree/"))?;
        let name = rest.split_once('/')?.1;
        let Ok(entries) = fs::read_dir(folder.join(name)) else {
            return fs::read(folder.join(name)).ok();
        };
        let listed = entries.map(|entry| {
            let path = format!("{name}/{}", entry.unwrap().file_name().display());
            json!({ "type": "file", "path": path })
        });
        Some(listed.collect::<Value>().to_string().into_bytes())
    };
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = request[0].split(' ').nth(1).unwrap();
            let (status, body) = match content(path) {
                Some(body) => ("200 OK", body),
                None => ("404 Not Found\r\nx-error-code: EntryNotFound", Vec::new()),
            };
            let (commit, tag) = ("1".repeat(40), path.rsplit('/').next().unwrap());
            let head = format!(
                "HTTP/1.1 {status}\r\nx-repo-commit: {commit}\r\netag: \"{tag}\"\r\n\
                 content-length: {}\r\nconnection: close\r\n\r\n",
                body.len()
            );
            let body = if request[0].starts_with("HEAD") { &[][..] } else { &body };
            stream.write_all(&[head.as_bytes(), body].concat()).unwrap();
        }
    });
    endpoint
}

#[test]
fn added_tokens_and_the_models_end_token_are_what_is_trained_on() {
    let project = Project::with_chat_model(END);
    project
        .run("preprocess --input examples.jsonl --output-prefix p --tokenizer chat --append-eod");
    let corpus = neox_data::Corpus::open(&project.path("p_text_document")).unwrap();
    assert_eq!(corpus.document(0).unwrap(), [USER, 3, 1, END]);

    // Of the two counted tokens, the model is sure of the end token, and 20 nats off the other.
    project.run(&format!("{TUNE} --from chat --out run --set fp16=null"));
    let loss = project.column("run", "loss")[0];
    assert!((loss - 10.0).abs() < 1e-4, "{loss}");
}

#[test]
fn every_end_token_stops_the_base_its_fine_tune_and_their_export() {
    for (favourite, expected) in [(END, "\n"), (4, "\n"), (USER, "<|user|><|user|>\n")] {
        let project = Project::with_chat_model(favourite);
        project.run(&format!("{TUNE} --from chat --out run"));
        let generate = |model| project.generate(&format!("{model} --prompt a --max-tokens 2"));
        assert_eq!(generate("chat"), expected);
        fs::remove_dir_all(project.path("chat")).unwrap();
        project.run("export run --to hf");
        assert_eq!(["run", "hf"].map(generate), [expected; 2]);

        let generation = project.json("hf/generation_config.json");
        assert_eq!(
            [&generation["eos_token_id"], &generation["top_k"]],
            [&json!([END, 4]), &json!(7)]
        );
        let config = project.json("hf/tokenizer_config.json");
        let kept = ["eos_token", "pad_token", "chat_template"].map(|key| &config[key]);
        assert_eq!(kept, ["<|end|>", "<|user|>", TEMPLATE]);
    }
}

#[test]
fn a_prompt_is_not_given_the_end_token_that_its_tokenizer_puts_after_a_text() {
    let project = Project::with_chat_model(1);
    project.write("chat/tokenizer_config.json", r#"{"add_eos_token": true}"#);
    assert_eq!(project.generate("chat --prompt b --set seq_length=4"), "aaa\n");
}

#[test]
fn a_model_with_only_sentencepieces_file_is_scored_tuned_and_exported() {
    let project = Project::with_chat_model(END);
    project.write("pieces.model", PIECES);
    let alone = Tokenizer::from_sentencepiece_file(&project.path("pieces.model")).unwrap();
    let the = alone.encode("the").unwrap()[0] as usize;
    let logit = |id| if id == the { 20.0 } else { 0.0 };
    project.write_constant_model("llama", (&Tokenizer::bytes(), BYTE_ROWS), logit);
    fs::remove_file(project.path("llama/tokenizer.json")).unwrap();
    project.write("llama/tokenizer.model", PIECES);
    let config = json!({ "tokenizer_class": "LlamaTokenizer", "add_bos_token": true });
    project.write("llama/tokenizer_config.json", config.to_string());

    // The space that the tokenizer puts before a text is neither a byte of it nor printed.
    project.write("text.jsonl", "{\"text\": \"the sea\"}\n".repeat(2));
    assert_eq!(project.score("llama --data text.jsonl")["bytes"], 14);
    project.write("examples.jsonl", "{\"prompt\": \"the\", \"completion\": \" sea\"}\n".repeat(40));
    project.run_with_hub(
        &serve(project.path("llama")),
        &format!("{TUNE} --from owner/llama --out run"),
    );
    project.run("export run --to hf");
    for model in ["llama", "run", "hf"] {
        assert_eq!(project.generate(&format!("{model} --prompt sea --max-tokens 2")), " the the\n");
        let mut command = project.command(&format!("generate {model} --device cpu --max-tokens 2"));
        assert_eq!(finish(command.args(["--prompt", ""]), 0).stdout, "the the\n");
    }
}

#[test]
fn a_run_with_upstreams_sentencepiece_keys_resumes() {
    let project = Project::new();
    project.write("pieces.model", PIECES);
    project.write("text.jsonl", "{\"text\": \"the river runs north to the sea\"}\n".repeat(200));
    let flags = "--tokenizer-type SPMTokenizer --vocab-file pieces.model --append-eod";
    project.run(&format!("preprocess --input text.jsonl --output-prefix p {flags}"));
    let train = "train tiny.yml --data p_text_document --out run --set eval_iters=0 \
                 --set tokenizer_type=SPMTokenizer --set lr_decay_iters=2";
    project.run(&format!("{train} --set vocab_file=pieces.model --set train_iters=1"));
    project.run(&format!("{train} --set vocab_file=pieces.model --set train_iters=2"));
    assert_eq!(project.column("run", "loss").len(), 2);
}

#[test]
fn a_tokenizer_from_the_hub_gives_one_export_whatever_the_cache_held() {
    let project = Project::with_chat_model(END);
    fs::create_dir(project.path("chat/additional_chat_templates")).unwrap();
    project.write("chat/additional_chat_templates/rag.jinja", "documents");
    project.write("chat/chat_template.jinja", TEMPLATE);
    let hub = serve(project.path("chat"));
    let export = |name: &str, tokenizer: &str| {
        let short = "--data examples.jsonl --set train_iters=1 --set eval_iters=0";
        project.run_with_hub(
            &hub,
            &format!("train tiny.yml --tokenizer {tokenizer} {short} --out {name}"),
        );
        project.run(&format!("export {name} --to {name}/hf"));
        ["tokenizer", "tokenizer_config", "generation_config", "config"]
            .map(|file| project.json(&format!("{name}/hf/{file}.json")))
    };
    let with_empty_cache = export("empty", "owner/model");
    project.run_with_hub(&hub, "export owner/model --to whole");
    assert_eq!(export("full", "owner/model"), with_empty_cache);
    assert_eq!(export("local", "chat"), with_empty_cache);
    assert_eq!(with_empty_cache[1]["eos_token"], "<|end|>");
    let templates = [("default", TEMPLATE), ("rag", "documents")]
        .map(|(name, template)| json!({ "name": name, "template": template }));
    assert_eq!(with_empty_cache[1]["chat_template"], json!(templates));
}

#[test]
fn a_cache_with_no_record_of_the_files_that_a_model_lacks_serves_offline() {
    let project = Project::with_chat_model(END);
    let hub = serve(project.path("chat"));
    project.run_with_hub(&hub, "export owner/model --to online");
    fs::remove_dir_all(project.path("hub/models--owner--model/.no_exist")).unwrap();
    let mut offline = project.command("export owner/model --to offline");
    offline.env("HF_ENDPOINT", hub).env("HF_HUB_CACHE", project.path("hub"));
    finish(offline.env("HF_HUB_OFFLINE", "1"), 0);
    for file in ["tokenizer.json", "tokenizer_config.json", "generation_config.json"] {
        assert_eq!(
            project.json(&format!("offline/{file}")),
            project.json(&format!("online/{file}"))
        );
    }
}

#[test]
fn an_adapter_names_its_base_and_the_revision_apart() {
    let project = Project::with_chat_model(END);
    let lora = "--from owner/model@v2 --out run --set quantization.lora.rank=2";
    project.run_with_hub(&serve(project.path("chat")), &format!("{TUNE} {lora}"));
    project.run("export run --to adapter --adapter");
    let config = project.json("adapter/adapter_config.json");
    assert_eq!([&config["base_model_name_or_path"], &config["revision"]], ["owner/model", "v2"]);
}

#[test]
fn a_text_ends_at_the_length_that_its_model_has_learnt() {
    let project = Project::new();
    let short = "--set train_iters=1 --set eval_iters=0";
    project.run(&format!("train tiny.yml --out run --set seq_length=8 {short}"));
    let length = |arguments: &str| {
        project.generate(&format!("{arguments} --prompt abc --output out"));
        project.samples("out")[0]["length"].take()
    };
    assert_eq!(length("run"), 5);
    assert_eq!(length("run --set seq_length=12"), 9);
    let refusal = project.error("generate run --device cpu --prompt abcdefgh", 2);
    assert_names(&refusal, &["at most 8", "trained at", "--set seq_length"]);

    project.run(&format!("train tiny.yml --out base {short}"));
    project.run(&format!("train tiny.yml --from base --out tuned --set seq_length=8 {short}"));
    assert_eq!(length("tuned"), 13);
}
