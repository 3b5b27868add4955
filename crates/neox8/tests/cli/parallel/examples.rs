//! Examples on several ranks, some of which have none in a step.

use crate::Project;
use crate::examples::pythia::{CASES, STEP};

#[test]
#[ignore = "downloads from huggingface.co"]
fn a_step_has_transformers_loss_and_gradient_on_two_ranks_and_three() {
    let project = Project::with_cases();
    let layouts = [
        (2, "--set seq_length=48 --set zero_optimization.stage=1"),
        (
            3,
            "--set pack_impl=unpacked --set train_micro_batch_size_per_gpu=1 \
             --set gradient_accumulation_steps=3 --set zero_optimization.stage=2",
        ),
    ];
    for (name, loss, norm) in CASES {
        for (ranks, flags) in layouts {
            let out = format!("{name}{ranks}");
            project.run_on(
                ranks,
                &format!("{STEP} --device cpu --data {name}.jsonl --out {out} {flags}"),
            );
            project.assert_first_step(&out, loss, norm);
        }
    }
}
