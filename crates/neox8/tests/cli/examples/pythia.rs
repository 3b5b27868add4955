//! Against transformers 5.27 in FP32, with eager attention and each example alone.

use super::assert_within;
use crate::Project;

/// Each file, with pythia-14m's mean loss over its counted tokens and the norm of its gradient.
pub const CASES: [(&str, f64, f64); 2] = [("uneven", 4.70061, 87.93), ("alike", 5.15420, 182.26)];

/// One FP32 step of the shipped recipe over a whole file.
pub const STEP: &str = "train finetune.yml --from EleutherAI/pythia-14m --set fp16=null \
    --set split=1 --set train_iters=1 --set pack_impl=packed \
    --set train_micro_batch_size_per_gpu=4 --set gradient_accumulation_steps=1";

impl Project {
    /// With the cases, and each of them backwards.
    pub fn with_cases() -> Self {
        let project = Self::new();
        project.write("finetune.yml", include_str!("../../../configs/finetune.yml"));
        for (name, text) in [
            ("uneven", include_str!("../../fixtures/cases/uneven.jsonl")),
            ("alike", include_str!("../../fixtures/cases/alike.jsonl")),
        ] {
            project.write(&format!("{name}.jsonl"), text);
            let backwards: Vec<_> = text.lines().rev().collect();
            project.write(&format!("{name}-backwards.jsonl"), backwards.join("\n"));
        }
        project
    }

    #[track_caller]
    pub fn assert_first_step(&self, run: &str, loss: f64, norm: f64) {
        assert_within(self.column(run, "loss")[0], loss, 1e-4 / loss);
        assert_within(self.column(run, "grad_norm")[0], norm, 1e-3);
    }
}

#[test]
#[ignore = "downloads from huggingface.co"]
fn a_step_has_transformers_loss_and_gradient_however_it_is_divided() {
    let project = Project::with_cases();
    let unpacked = "--set pack_impl=unpacked --set train_micro_batch_size_per_gpu";
    let layouts = [
        ("", String::new()),
        ("-backwards", "--set seq_length=48 --set gradient_accumulation_steps=2".to_owned()),
        ("", format!("{unpacked}=8")),
        ("-backwards", format!("{unpacked}=1 --set gradient_accumulation_steps=8")),
    ];
    for (name, loss, norm) in CASES {
        for (number, (order, flags)) in layouts.iter().enumerate() {
            project.run(&format!("{STEP} --data {name}{order}.jsonl --out {name}{number} {flags}"));
            project.assert_first_step(&format!("{name}{number}"), loss, norm);
        }
    }
}

#[cfg(all(feature = "cube-cpu", feature = "vulkan"))]
#[test]
#[ignore = "downloads from huggingface.co"]
fn a_packed_step_has_transformers_loss_and_gradient_in_the_gpu_kernels() {
    let project = Project::with_cases();
    for (device, (name, loss, norm)) in ["cube-cpu", "vulkan"].into_iter().zip(CASES) {
        project.run(&format!("{STEP} --data {name}.jsonl --out {name} --device {device}"));
        project.assert_first_step(name, loss, norm);
    }
}

#[test]
#[ignore = "downloads from huggingface.co"]
fn eval_has_transformers_loss_in_any_order_and_at_any_length() {
    let project = Project::with_cases();
    for ((name, loss, _), tokens) in CASES.into_iter().zip([52, 88]) {
        for data in [format!("{name}.jsonl"), format!("{name}-backwards.jsonl --seq-length 8")] {
            let score = project.evaluation(&format!("EleutherAI/pythia-14m --data {data}"));
            assert_eq!(score["tokens"], tokens);
            assert_within(score["loss"].as_f64().unwrap(), loss, 1e-4 / loss);
        }
    }
}
