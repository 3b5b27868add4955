//! From a run to a Hugging Face folder.

use std::fs;

use super::assert_near;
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
    assert_near(&loss("hf/mine"), trained, 1e-5);
    assert!(loss("run --step 10").as_f64().unwrap() > trained);
    let text = |model| project.generate(&format!("{model} --prompt 12 --max-tokens 8"));
    assert_eq!(text("moved"), text("hf/mine"));

    assert_names(&project.error("export moved --to hf/mine", 2), &["hf/mine", "not empty"]);
}

#[test]
fn a_model_that_transformers_cannot_express_is_refused_but_still_generates() {
    let project = Project::new();
    project.run("train tiny.yml --out run --set train_iters=1 --set norm=rmsnorm");
    assert_names(&project.error("export run --to hf", 2), &["GPTNeoXForCausalLM", "RMSNorm"]);
    assert!(!project.path("hf").exists());
    project.generate("run --prompt a --max-tokens 3 --output out.jsonl");
    assert_eq!(project.samples("out.jsonl")[0]["length"], 3);
}
