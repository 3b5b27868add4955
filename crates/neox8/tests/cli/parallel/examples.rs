//! Examples on several ranks, some of which have none in a step.

use super::{FP32, stage};
use crate::examples::pythia::{CASES, STEP};
use crate::preferences::DPO;
use crate::{Project, assert_near};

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

#[test]
fn dpo_is_the_same_on_replicas_that_share_the_model() {
    let project = Project::with_pairs();
    let train = format!(
        "{DPO} {FP32} --device cpu --set model_parallel_size=2 --set intermediate_size=128 \
         --set train_batch_size=4 --set gradient_accumulation_steps=null --set train_iters=5"
    );
    project.run(&format!("{train} --out one"));
    for (run, ranks, stages) in [("four", 4, 1), ("eight", 8, 2)] {
        let layout = format!("--set pipe_parallel_size={stages} {}", stage(1 + stages));
        project.run_on(ranks, &format!("{train} --out {run} {layout}"));
        project.assert_follows(run, "one", [2e-5, 2e-5]);
        let [ours, theirs] = [run, "one"].map(|run| project.column(run, "reward_margin"));
        assert_near(&ours, &theirs, 2e-5);
    }
}
