//! From a run to a Hugging Face folder.

use std::fs;

use neox_data::Tokenizer;
use serde_json::{Value, json};

use super::assert_figure;
use crate::{Project, assert_names};

#[test]
fn a_checkpoint_needs_nothing_else_and_its_export_behaves_as_it_does() {
    let project = Project::new();
    let layers = "--set num_kv_heads=1 --set gpt_j_residual=true --set gpt_j_tied=true";
    project.run(&format!("train tiny.yml --out run --set checkpoint_factor=10 {layers}"));
    fs::rename(project.path("run/global_step20"), project.path("moved")).unwrap();
    for needless in ["tiny.yml", "moved/optimizer.safetensors"] {
        fs::remove_file(project.path(needless)).unwrap();
    }
    project.run("export moved --to hf/mine");

    let loss = |model| {
        project.score(&format!("{model} --data corpus.jsonl --max-samples 20"))["loss"].take()
    };
    let trained = loss("moved").as_f64().unwrap();
    assert_figure(&loss("hf/mine"), trained, 1e-6);
    assert!(loss("run --step 10").as_f64().unwrap() > trained);
    let text = |model| project.generate(&format!("{model} --prompt 12 --max-tokens 8"));
    assert_eq!(text("moved"), text("hf/mine"));

    assert_names(&project.error("export moved --to hf/mine", 2), &["hf/mine", "not empty"]);
}

#[test]
fn a_model_that_transformers_cannot_express_is_refused_but_still_generates() {
    let project = Project::new();
    let notes =
        project.run("train tiny.yml --out run --set train_iters=1 --set norm=rmsnorm").stderr;
    assert_names(&notes, &["`export` will refuse this run", "RMSNorm"]);
    assert_names(&project.error("export run --to hf", 2), &["GPTNeoXForCausalLM", "RMSNorm"]);
    assert!(!project.path("hf").exists());
    project.generate("run --prompt a --max-tokens 3 --output out.jsonl");
    assert_eq!(project.samples("out.jsonl")[0]["length"], 3);
}

#[test]
fn a_chat_models_end_token_and_template_survive_fine_tuning() {
    let project = Project::new();
    let vocab = json!({ "<|endoftext|>": 0, "<|end|>": 1, "word": 2 });
    let definition = json!({
        "pre_tokenizer": { "type": "Whitespace" },
        "model": { "type": "WordLevel", "unk_token": "word", "vocab": vocab },
    });
    project.write("words.json", definition.to_string());
    let tokenizer = Tokenizer::from_json_file(&project.path("words.json")).unwrap();
    project.write_constant_model("chat", (&tokenizer, 8), |id| f32::from(id == 1) * 5.0);
    project.write("chat/tokenizer_config.json", r#"{"eos_token": {"content": "<|end|>"}}"#);
    project.write("chat/chat_template.jinja", "{{ messages }}");

    project.write("tune.yml", include_str!("../../../configs/finetune.yml"));
    let short = "--set train_iters=1 --set seq_length=8 --set eval_iters=0";
    project.run(&format!("train tune.yml --from chat --data corpus.jsonl --out run {short}"));
    project.generate("run --prompt word --output out.jsonl");
    assert_eq!(project.samples("out.jsonl")[0]["finished"], true);

    project.run("export run --to hf");
    let read = |name| serde_json::from_slice::<Value>(&project.read(name)).unwrap();
    let settings = read("hf/tokenizer_config.json");
    assert_eq!([&settings["eos_token"], &settings["chat_template"]], ["<|end|>", "{{ messages }}"]);
    assert_eq!(read("hf/generation_config.json")["eos_token_id"], json!([1, 0]));
}

#[cfg(unix)]
#[test]
fn an_export_that_is_interrupted_or_killed_leaves_nothing_in_the_way() {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    let project = Project::new();
    project.write_model("large", (&Tokenizer::bytes(), 1 << 19), |_, _| 0.0);
    fs::create_dir(project.path("hf")).unwrap();
    let entries = || fs::read_dir(project.path("hf")).unwrap().map(|entry| entry.unwrap().path());
    for (signal, drafts) in [(2, 0), (15, 0), (9, 1)] {
        let mut export = project.command("export large --to hf --precision bf16").spawn().unwrap();
        while !entries().any(|draft| draft.join("files/config.json").exists()) {
            assert!(export.try_wait().unwrap().is_none(), "it ended before it could be stopped");
        }
        let kill = format!("kill -{signal} {}", export.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        assert_eq!((export.wait().unwrap().signal(), entries().count()), (Some(signal), drafts));
    }
    project.run("export large --to hf");
    assert_eq!(entries().count(), 6);
}
