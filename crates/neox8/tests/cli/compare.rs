use std::fs;
use std::process::Stdio;
use std::time::Duration;

use serde_json::Value;

use crate::{Project, assert_names, assert_near, finish};

const SHORT: &str = "compare tiny.yml --out cmp --set train_iters=6";
const PAIR: &str = "--variant fp32 --variant fp16-8bit";

fn variants(json: &str) -> Vec<Value> {
    serde_json::from_str::<Value>(json).unwrap()["variants"].as_array().unwrap().clone()
}

/// The rows of a run's metrics, by the figures that must not depend on how it was run.
fn trajectory(project: &Project, run: &str) -> [Vec<f64>; 4] {
    ["step", "loss", "grad_norm", "valid_loss"].map(|key| project.column(run, key))
}

#[test]
fn three_precisions_start_alike_and_each_is_the_run_that_train_makes() {
    let project = Project::new();
    let printed = project.run(&format!("{SHORT} --max-gap 0.05"));
    let table: Vec<_> = printed.stdout.lines().collect();
    assert_eq!(table.len(), 4, "{}", printed.stdout);
    assert_names(table[0], &["validation loss", "gap", "peak memory", "tokens/s", "energy/token"]);
    assert_names(table[1], &["FP32 ", "baseline", "MiB", "not available"]);
    assert!(table[2].starts_with("FP16, 32-bit Adam") && table[3].starts_with("FP16, 8-bit Adam"));
    assert!(project.path("cmp/report.html").is_file());

    let runs = ["cmp/fp32", "cmp/fp16-32bit", "cmp/fp16-8bit"];
    let [fp32, classic, lowbit] = runs.map(|run| project.column(run, "loss"));
    assert!(fp32[0] != classic[0] && classic[0] == lowbit[0] && classic[5] != lowbit[5]);
    assert_near(&lowbit, &fp32, 2e-3);
    project.run("train tiny.yml --out alone --set train_iters=6");
    assert_eq!(trajectory(&project, "alone"), trajectory(&project, runs[2]));

    // Nothing is trained again, and the bound is applied to what is on record.
    let again = finish(&mut project.command(&format!("{SHORT} --json --max-gap 1e-9")), 1);
    assert_eq!(again.stderr.matches("its result is on record").count(), 3, "{}", again.stderr);
    assert_names(&again.stderr, &["error: --max-gap", "`FP16, 8-bit Adam` has a gap of"]);
    let losses = runs.map(|run| *project.column(run, "valid_loss").last().unwrap());
    for (variant, loss) in variants(&again.stdout).iter().zip(losses) {
        assert_eq!(
            (&variant["valid_loss"], &variant["gap"]),
            (&loss.into(), &(loss - losses[0]).into())
        );
        assert!(variant["tokens_per_s"].as_f64().unwrap() > 0.0);
    }
}

#[test]
fn a_variants_peak_memory_is_its_own_and_another_seed_or_a_repeat_is_pointed_out() {
    let variants_given = "--variant large:hidden_size=512,num_layers=1 --sweep log_interval=1,2";
    let line = format!("{SHORT} --set train_iters=1 --json {variants_given}");
    let printed = Project::new().run(&line);
    let peak = |variant: &Value| variant["peak_bytes"].as_u64().unwrap();
    let peaks: Vec<_> = variants(&printed.stdout).iter().map(peak).collect();
    assert!(peaks[1] + (5 << 20) < peaks[0], "{peaks:?}");
    let caveats = ["`log_interval=1` has another model", "trains just as `log_interval=1` does"];
    assert_names(&printed.stderr, &caveats);
}

#[test]
fn more_seeds_tell_a_planted_gap_from_one_that_is_noise() {
    let project = Project::new();
    let line = format!(
        "{SHORT} --set train_iters=3 --set warmup=0 --variant base: \
         --variant idle:optimizer.params.lr=0 --variant same:log_interval=2"
    );
    assert_names(&project.run(&line).stderr, &["one seed cannot tell", "--seeds 3"]);
    let printed = project.run(&format!("{line} --seeds 3"));
    assert_eq!(printed.stderr.matches("its result is on record").count(), 3, "{}", printed.stderr);
    let verdicts = ["is worse than the baseline", "is within the noise of seeds", "3 paired seeds"];
    assert_names(&printed.stdout, &verdicts);
    assert_names(&String::from_utf8(project.read("cmp/report.html")).unwrap(), &verdicts);

    let json: Value = serde_json::from_slice(&project.read("cmp/comparison.json")).unwrap();
    let loss = |run: String| project.column(&format!("cmp/{run}"), "valid_loss").pop().unwrap();
    let gaps = ["", "-seed-1235", "-seed-1236"]
        .map(|seed| loss(format!("idle{seed}")) - loss(format!("base{seed}")));
    assert_eq!([1, 4, 7].map(|place| json["variants"][place]["gap"].as_f64().unwrap()), gaps);
    let [idle, same] = [0, 1].map(|place| &json["noise"][place]["test"]);
    assert_near(&[idle["gap"].as_f64().unwrap()], &[gaps.iter().sum::<f64>() / 3.0], 1e-12);
    assert_eq!([&idle["within_noise"], &same["within_noise"]], [false, true]);
}

#[test]
fn divergence_is_a_result_and_fails_any_bound() {
    let project = Project::new();
    let line =
        format!("{SHORT} --variant fp32 --variant wild:optimizer.params.lr=1e30 --variant bf16");
    let printed = project.run(&line);
    let rows: Vec<_> = printed.stdout.lines().collect();
    assert_names(rows[2], &["wild", "diverged at step"]);
    assert!(rows[3].starts_with("bf16") && !rows[3].contains("diverged"), "{}", rows[3]);
    assert_names(
        &project.error(&format!("{line} --max-gap inf"), 1),
        &["`wild` has no validation"],
    );
}

#[test]
fn a_killed_comparison_goes_on_from_its_checkpoint_to_the_same_results() {
    let project = Project::new();
    let line =
        |out| format!("compare tiny.yml {PAIR} --set checkpoint_factor=2 --json --out {out}");
    let mut first = project.command(&line("cut"));
    let mut first = first.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    while !project.path("cut/fp16-8bit/latest").exists() {
        assert!(first.try_wait().unwrap().is_none(), "it ended before its first checkpoint");
        std::thread::sleep(Duration::from_millis(1));
    }
    first.kill().unwrap();
    // The worker holds the pipe too, so this also waits for that to see its parent gone.
    first.wait_with_output().unwrap();
    assert!(!project.path("cut/fp16-8bit/global_step20").exists());

    let resumed = project.run(&line("cut"));
    assert_names(&resumed.stderr, &["fp32: its result is on record", "resumed from cut/fp16-8bit"]);
    project.run("train tiny.yml --out whole");
    assert_eq!(trajectory(&project, "cut/fp16-8bit"), trajectory(&project, "whole"));
    let loss = project.column("whole", "valid_loss").pop();
    assert_eq!(variants(&resumed.stdout)[1]["valid_loss"].as_f64(), loss);
}

#[test]
fn a_folder_is_continued_only_by_the_same_config_data_and_model() {
    let project = Project::new();
    project.run("train tiny.yml --out base --set train_iters=1");
    let line = format!("{SHORT} --from base --variant fp32 --variant x:fp16-8bit");
    let stopped = project.error(&format!("{line} --set exit_interval=2 --max-gap 9"), 1);
    assert_names(&stopped, &["`fp32` has no validation loss"]);

    let before = project.read("cmp/x/metrics.jsonl");
    let refusal = |line: &str, words: &[&str]| assert_names(&project.error(line, 2), words);
    refusal(
        &format!("{line} --set weight_decay=0"),
        &["cmp/fp32", "`weight_decay` unset", "now 0"],
    );
    refusal(&format!("{line},seed=2"), &["cmp/x", "`seed`"]);
    let corpus = project.read("corpus.jsonl");
    project.write("other.jsonl", [&corpus[..], b"{\"text\": \"more\"}\n"].concat());
    refusal(&format!("{line} --data other.jsonl"), &["cmp/fp32", "other data"]);
    fs::rename(project.path("base"), project.path("kept")).unwrap();
    project.run("train tiny.yml --out base --set train_iters=1 --set seed=2");
    refusal(&line, &["cmp/fp32", "another model to start from"]);
    refusal("compare tiny.yml --out . --variant kept: --variant fp32", &["not from a comparison"]);
    assert_eq!(project.read("cmp/x/metrics.jsonl"), before);

    fs::remove_dir_all(project.path("base")).unwrap();
    fs::rename(project.path("kept"), project.path("base")).unwrap();
    project.write("moved.jsonl", corpus);
    let lock = fs::File::open(project.path("cmp/comparison.lock")).unwrap();
    lock.lock().unwrap();
    refusal(&line, &["another comparison is running"]);
    lock.unlock().unwrap();
    let finished = project.run(&format!("{line} --data moved.jsonl --variant bf16 --max-gap 9"));
    assert_eq!(finished.stderr.matches("resumed from").count(), 2, "{}", finished.stderr);
}

#[test]
fn a_fault_in_the_last_variant_is_found_before_the_first_trains() {
    let project = Project::new();
    let cases: [(&str, &[&str]); 13] = [
        ("--seeds 2 --sweep seed=1,2", &["--seeds", "`seed=1` sets its own seed"]),
        ("--seeds 4000000000", &["--seeds", "more than 1000 runs"]),
        ("--memory 1MiB", &["variant `fp32`", "--memory"]),
        ("--sweep quantization.block_size=64,100", &["`block_size=100`", "power of two"]),
        ("--sweep quantization.blocksize=64", &["quantization.block_size"]),
        ("--sweep seed", &["--sweep", "KEY=VALUE,VALUE"]),
        ("--variant fp32 --variant fp8", &["--variant", "`fp8`", "bf16"]),
        ("--variant fp32 --variant fp32", &["two variants", "`fp32`"]),
        ("--variant bf16", &["baseline"]),
        ("--variant fp32 --variant save=elsewhere", &["save", "own folder"]),
        ("--variant fp32 --variant data_path=nowhere", &["nowhere"]),
        ("--set eval_iters=0", &["--set eval_iters", "no validation data"]),
        ("--max-gap nan", &["--max-gap", "0 or more"]),
    ];
    for (arguments, words) in cases {
        assert_names(&project.error(&format!("compare tiny.yml {arguments}"), 2), words);
        assert!(!project.path("runs").exists(), "{arguments} left a folder");
    }
}
