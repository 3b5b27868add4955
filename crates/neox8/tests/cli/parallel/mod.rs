//! Runs under `mpirun`, against the same in one process.

mod examples;
mod failures;
mod launchers;
pub(crate) mod layouts;
mod memory;

use std::process::Command;

use crate::{Printed, Project, assert_names, finish};

/// With attention dropout, this run has a spike in which any two roundings part ways.
const TRAIN: &str = "train tiny.yml --device cpu --set attention_dropout=0 --set model_parallel_size=2 \
    --set intermediate_size=128 --set train_iters=12 --set zero_optimization.reduce_bucket_size=10000";
const FP32: &str = "--set fp16=null --set use_bnb_optimizer=false";
const WHOLE: &str = "--set model_parallel_size=1 --set make_vocab_size_divisible_by=256";
/// On the relative gaps in loss and in gradient norm.
const FP32_BOUNDS: [f64; 2] = [2e-6, 5e-6];
const FP16_BOUNDS: [f64; 2] = [2e-3, 3e-2];

impl Project {
    /// One rank for each of `lines`, in the folder that comes with it.
    pub(crate) fn mpirun_each(&self, lines: &[(&str, &str)]) -> Command {
        let mut command = Command::new("mpirun");
        command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
        for (index, (folder, line)) in lines.iter().enumerate() {
            command
                .args((index > 0).then_some(":"))
                .args(["-n", "1", "-wdir"])
                .arg(self.path(folder));
            command.arg(env!("CARGO_BIN_EXE_neox8")).args(line.split_whitespace());
        }
        command.env("NEOX8_CACHE", self.path("cache"));
        command
    }

    pub(crate) fn mpirun(&self, ranks: usize, line: &str) -> Command {
        self.mpirun_each(&vec![(".", line); ranks])
    }

    #[track_caller]
    fn assert_follows(&self, run: &str, reference: &str, bounds: [f64; 2]) -> [f64; 2] {
        let gaps = self.gaps(run, reference);
        assert!(gaps[0] < bounds[0] && gaps[1] < bounds[1], "{run}: {gaps:?}");
        gaps
    }

    #[track_caller]
    fn run_on(&self, ranks: usize, line: &str) -> Printed {
        finish(&mut self.mpirun(ranks, line), 0)
    }
}

fn stage(stage: u8) -> String {
    format!("--set zero_optimization.stage={stage}")
}

fn check_layouts(precision: &str, bounds: [f64; 2]) {
    let (project, train) = (
        Project::new(),
        format!(
            "{TRAIN} {precision} --set train_batch_size=8 --set gradient_accumulation_steps=null"
        ),
    );
    project.run(&format!("{train} --out one"));
    let layouts = [
        (2, format!("{WHOLE} {}", stage(0)), "2 data-parallel x 1"),
        (2, format!("{WHOLE} {}", stage(1)), "2 data-parallel at ZeRO stage 1 x 1"),
        (2, format!("{WHOLE} {}", stage(2)), "2 data-parallel at ZeRO stage 2 x 1"),
        (2, String::new(), "1 data-parallel x 2"),
        (4, stage(1), "2 data-parallel at ZeRO stage 1 x 2"),
    ];
    for (index, (ranks, settings, layout)) in layouts.into_iter().enumerate() {
        let printed = project.run_on(ranks, &format!("{train} {settings} --out run{index}"));
        assert_eq!(printed.stderr.matches(layout).count(), 1, "{}", printed.stderr);
        assert_eq!(printed.stdout.matches("iteration       12/").count(), 1, "{}", printed.stdout);
        let gaps = project.assert_follows(&format!("run{index}"), "one", bounds);
        println!("{layout} {precision}: loss {:.1e}, gradient norm {:.1e}", gaps[0], gaps[1]);
    }
}

#[test]
fn every_layout_follows_one_process_in_fp32() {
    check_layouts(FP32, FP32_BOUNDS);
}

#[test]
fn every_layout_follows_one_process_in_fp16_with_8_bit_state() {
    check_layouts("", FP16_BOUNDS);
}

#[test]
fn replicas_keep_int8_weights_whole_and_follow_one_process() {
    let project = Project::new();
    let train = format!("{TRAIN} --recipe lean {} --set train_iters=4", stage(2));
    project.run(&format!("{train} --out one"));
    assert_names(
        &project.run_on(2, &format!("{train} --out two")).stderr,
        &["2 data-parallel", "take whole matrices"],
    );
    project.assert_follows("two", "one", FP16_BOUNDS);
}

#[test]
fn a_run_of_four_ranks_resumes_on_any_number_with_its_global_batch() {
    let (project, train) =
        (Project::new(), format!("{TRAIN} {} --set checkpoint_factor=6", stage(2)));
    let printed = project.run_on(4, &format!("{train} --out whole"));
    assert_names(&printed.stderr, &["12 steps of 8 x 16 tokens"]);
    for ranks in [4, 2, 1] {
        let run = format!("on{ranks}");
        project.run_on(4, &format!("{train} --out {run} --set exit_interval=6"));
        let printed = project.run_on(ranks, &format!("{train} --out {run}"));
        assert_names(&printed.stderr, &["resumed from", "12 steps of 8 x 16 tokens"]);
        assert!(!printed.stderr.contains("another order"), "{}", printed.stderr);
        project.assert_follows(&run, "whole", FP16_BOUNDS);
    }
    assert!(project.tensors("on4") == project.tensors("whole"));
    project.run("export whole --to hf");
}

#[test]
fn what_is_not_there_is_said_and_changes_no_loss() {
    let project = Project::new();
    let asked = "--set pipe_parallel_size=4 --set model_parallel_size=4 --set global_num_gpus=16 --set num_layers=1 \
                 --set gradient_accumulation_steps=1 --set train_iters=3";
    let train = format!("{TRAIN} {FP32} {asked} {}", stage(3));
    project.run(&format!("{train} --out one"));
    let printed = project.run_on(4, &format!("{train} --out four"));
    let words = [
        "4 ranks run the same maths as 4 pipeline stages (`pipe_parallel_size`; each needs a block)",
        "4 model-parallel ranks (`model_parallel_size`; 2 heads do not divide evenly)",
        "2 data-parallel at ZeRO stage 3 x 2 tensor-parallel,",
        "micro batches are cut to a size of 1",
    ];
    assert_names(&printed.stderr, &words);
    // Dropout's masks go by the micro batch, and evaluation has none.
    let train = format!("{train} --set hidden_dropout=0");
    project.run(&format!("{train} --out plain"));
    project.run_on(4, &format!("{train} --out cut"));
    project.assert_follows("cut", "plain", [5e-6, 1e-4]);
}

#[test]
fn lora_and_int8_products_train_on_several_ranks() {
    let project = Project::new();
    let train = format!("{TRAIN} --set train_iters=4 --set global_num_gpus=4 {}", stage(1));
    project.run(&format!("{train} --out base"));
    let int8 = "--set quantization.matmul=int8";
    for (name, settings) in [
        ("lora", "--from base --set quantization.lora.rank=64".to_owned()),
        ("int8", format!("{int8} {WHOLE} --set global_num_gpus=2")),
        // The head's dither is drawn anew when its input changes by one bit, and training magnifies that.
        ("parts", format!("{int8} --set train_iters=1")),
    ] {
        project.run(&format!("{train} {settings} --out {name}1"));
        project.run_on(2, &format!("{train} {settings} --out {name}2"));
        project.assert_follows(&format!("{name}2"), &format!("{name}1"), FP16_BOUNDS);
    }
}

#[test]
fn int8_products_have_the_scales_of_whole_rows_however_those_are_split() {
    let project = Project::new();
    let train = format!(
        "{TRAIN} {FP32} --set quantization.matmul=int8 --set quantization.int8.head=float --set train_iters=1"
    );
    project.run(&format!("{train} --out one"));
    project.run_on(2, &format!("{train} --out two"));
    project.assert_follows("two", "one", layouts::BOUNDS);
}

#[test]
fn stored_runs_of_two_ranks_resume_on_two() {
    use crate::survival::format::{ROUNDING, UNCORRECTED};

    let project = Project::with_stored_runs();
    for name in ["replicas", "parts"] {
        project.resume_stored(name, |line| project.run_on(2, line));
        project.assert_as_unbroken(name, &UNCORRECTED, ROUNDING);
    }
}
