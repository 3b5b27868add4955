//! `quantization.update: in_backward`.

use crate::preferences::DPO;
use crate::resume::RESTLESS;
use crate::tensorboard::curves;
use crate::{Project, assert_names};

const IN_BACKWARD: &str = "--set quantization.update=in_backward";

#[test]
fn unclipped_it_gives_the_weights_and_the_logs_of_the_default_step() {
    let project = Project::new();
    project.write_sides(0..13);
    let common = "--set train_iters=2 --set eval_iters=0 --set gradient_clipping=0 --set no_weight_tying=true \
        --set log_grad_norm=true --set log_param_norm=true --set log_grad_pct_zeros=true";
    let adapters = "train tiny.yml --from full-after --set quantization.lora.rank=4";
    for (name, train) in [
        ("full", "train tiny.yml --set quantization.matmul=int8"),
        ("lora", adapters),
        ("dpo", DPO),
    ] {
        let [after, during] = [("after", ""), ("in", IN_BACKWARD)].map(|(when, setting)| {
            let run = format!("{name}-{when}");
            project.run(&format!("{train} {common} {setting} --out {run}"));
            let mut curves = curves(&project, &run);
            curves.retain(|tag, _| !tag.starts_with("runtime/"));
            assert!(curves.keys().any(|tag| tag.starts_with("pct_grad_zeros/layers.1.")));
            let files = [
                "global_step2/model.safetensors",
                "global_step2/optimizer.safetensors",
                "precision.jsonl",
            ];
            (curves, files.map(|file| project.read(&format!("{run}/{file}"))))
        });
        assert_eq!(during.0, after.0, "{name}");
        assert!(during.1 == after.1, "{name}");
    }
}

#[test]
fn it_resumes_bit_for_bit_through_late_clipping_and_partial_steps() {
    let project = Project::new();
    let train = format!(
        "train tiny.yml {IN_BACKWARD} {RESTLESS} --set gradient_clipping=0.1 --set eval_iters=0"
    );
    let printed = project.run(&format!("{train} --out whole"));
    assert_names(&printed.stderr, &["skipped in part, after updating"]);
    project.run(&format!("{train} --out halves --set exit_interval=10"));
    project.run(&format!("{train} --out halves"));

    let metrics = project.metrics("whole");
    assert_eq!(project.metrics("halves"), metrics);
    let partial: Vec<_> =
        metrics.iter().filter(|row| row.get("updated_before_skip").is_some()).collect();
    assert!(!partial.is_empty() && partial.iter().all(|row| row["skipped"] == true));
    for name in ["model.safetensors", "optimizer.safetensors"] {
        let file = |run| project.read(&format!("{run}/global_step20/{name}"));
        assert!(file("whole") == file("halves"), "{name}");
    }
}

#[test]
fn a_run_that_keeps_overflowing_is_diagnosed_and_an_unknown_word_is_refused() {
    let project = Project::new();
    let train =
        format!("train tiny.yml {IN_BACKWARD} --set fp16.loss_scale=1e9 --set train_iters=200");
    assert_names(&project.error(&train, 1), &["the gradient of `", "in micro batch 1 of 2"]);
    let refusal = project.error("train tiny.yml --set quantization.update=during", 2);
    assert_names(&refusal, &["quantization.update", "after_backward", "in_backward"]);
}
