//! LoRA over weights in NF4, and such weights in inference.

use neox_hf::{Dtype, Safetensors};
use serde_json::Value;

use super::int8::LORA;
use crate::{Project, assert_names, assert_near};

const NF4: &str = "--set quantization.lora.base=nf4";

#[test]
fn a_run_over_nf4_learns_resumes_exactly_and_is_one_model_in_every_form() {
    let project = Project::with_base("--set no_weight_tying=true");
    let train = format!("{LORA} {NF4} --set no_weight_tying=true");
    let summary = project.run(&format!("{train} --out run --set extra_save_iters=[0]")).stderr;
    assert_names(&summary, &["LoRA over", "NF4: 5,120 parameters"]);
    let [base, untrained, trained, merged, in_int8] = [
        "base --precision nf4",
        "run --step 0 --precision nf4",
        "run --precision nf4",
        "run",
        "run --precision int8",
    ]
    .map(|model| project.loss_on_other(model));
    assert!(base == untrained && trained < base - 0.3, "{base} {untrained} {trained}");
    assert_near(&[merged, in_int8], &[trained; 2], 2e-3);
    project.run("export run --to merged --precision fp32");
    assert_near(&[project.loss_on_other("merged")], &[merged], 1e-6);
    let printed =
        project.run("generate run --prompt 1 --max-tokens 8 --precision nf4 --device cpu");
    assert_names(&printed.stderr, &["10 matrices in nf4 and int8"]);
    assert_eq!(printed.stdout, project.generate("merged --prompt 1 --max-tokens 8"));
    project.run("export run --to adapter --adapter");
    assert_names(&String::from_utf8(project.read("adapter/README.md")).unwrap(), &["base in NF4"]);

    project.run(&format!("{train} --out parts --set exit_interval=7"));
    std::fs::rename(project.path("base"), project.path("gone")).unwrap();
    let refusal =
        project.error(&format!("{train} --out parts --set quantization.lora.base=int8"), 2);
    assert_names(&refusal, &["quantization.lora.base", "a base in nf4"]);
    project.run(&format!("{train} --out parts"));
    assert!(project.last_weights("parts") == project.last_weights("run"));
}

#[test]
fn a_skipped_layer_stays_floats_and_the_monitor_has_the_error_of_the_others() {
    let project = Project::with_base("--set train_iters=1");
    let settings = "--set quantization.int8.skip=layers.0. --set train_iters=1";
    project.run(&format!("{LORA} {NF4} {settings} --out run"));
    let file = Safetensors::open(&project.path("run/global_step1/frozen.safetensors")).unwrap();
    let types = ["embed_in", "layers.0.attention.dense", "layers.1.attention.dense"]
        .map(|layer| file.dtype(&format!("{layer}.weight")).unwrap());
    assert_eq!(types, [Dtype::I8, Dtype::F16, Dtype::U8]);

    let row: Value = serde_json::from_slice(&project.read("run/precision.jsonl")).unwrap();
    let tensors = row["tensors"].as_array().unwrap().iter();
    let errors: Vec<_> = tensors.filter_map(|it| it["frozen_weight_error"].as_f64()).collect();
    // What the two formats do to normal values, in runs of 64.
    assert_near(&errors, &[0.006, 0.092, 0.092, 0.092, 0.092], 0.1);
}
