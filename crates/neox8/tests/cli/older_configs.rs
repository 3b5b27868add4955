//! Runs from configs in the dialect of GPT-NeoX 1.0, and the blame for a changed setting.

use serde_json::Value;

use crate::{Project, assert_names};

#[test]
fn pythias_dialect_trains_in_bf16_and_saves_at_its_interval() {
    let project = Project::new();
    project.write("old.yml", r#"{"gas": 2, "save-interval": 1}"#);
    project.run("train tiny.yml old.yml --out run --set fp16.type=bfloat16 --set exit_interval=2");
    let manifest: Value =
        serde_json::from_slice(&project.read("run/global_step1/manifest.json")).unwrap();
    assert_eq!(manifest["weight_format"], "bf16+stochastic");
}

#[test]
fn a_resume_blames_the_flag_that_changed_the_rate_or_the_format() {
    let project = Project::new();
    let train = "train tiny.yml --out run --set exit_interval=1";
    project.run(train);
    for (key, value) in [("optimizer.params.lr", "5e-3"), ("fp16.type", "bfloat16")] {
        let refusal = project.error(&format!("{train} --set {key}={value}"), 2);
        assert_names(&refusal, &[&format!("error: --set {key}: ")]);
    }
}
