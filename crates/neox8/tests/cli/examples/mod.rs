//! An example is trained and scored whole and alone, once an epoch.

pub mod pythia;

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::{Project, assert_names};

/// FP32 with no dropout, so that two ways to the same maths agree.
const EXACT: &str = "--set fp16=null --set use_bnb_optimizer=false --set hidden_dropout=0 \
    --set attention_dropout=0";
const TRAIN: &str = "train tiny.yml --data qa.jsonl";
const LONG: &str = "--set max_position_embeddings=512 --set train_iters=1 --set split=1";

fn records(pairs: impl IntoIterator<Item = (String, String)>) -> String {
    let line =
        |(prompt, completion)| json!({"prompt": prompt, "completion": completion}).to_string();
    pairs.into_iter().map(|pair| line(pair) + "\n").collect()
}

/// `count` examples, each with a capital letter of its own and 1 to 4 bytes to predict.
fn lettered(count: u8) -> Vec<(String, String)> {
    let example =
        |n: u8| (format!("{}:", char::from(b'A' + n)), "wxyz"[..1 + usize::from(n % 4)].into());
    (0..count).map(example).collect()
}

fn with_examples(pairs: impl IntoIterator<Item = (String, String)>) -> Project {
    let project = Project::new();
    project.write("qa.jsonl", records(pairs));
    project
}

impl Project {
    fn evaluation(&self, arguments: &str) -> Value {
        let printed = self.run(&format!("eval {arguments} --json --device cpu"));
        serde_json::from_str(&printed.stdout).unwrap()
    }

    /// The summed loss that `eval` finds.
    fn nats(&self, arguments: &str) -> f64 {
        let score = self.evaluation(arguments);
        score["loss"].as_f64().unwrap() * score["tokens"].as_f64().unwrap()
    }
}

#[track_caller]
fn assert_within(found: f64, expected: f64, relative: f64) {
    assert!((found / expected - 1.0).abs() <= relative, "{found} against {expected}");
}

#[test]
fn packing_and_micro_batches_change_neither_loss_nor_gradient() {
    let project = with_examples(lettered(7));
    project.run(&format!("train tiny.yml --out base {EXACT}"));
    let expected = project.evaluation("base --data qa.jsonl")["loss"].as_f64().unwrap();
    let mut norms = Vec::new();
    for (packing, micro) in
        [("unpacked", 8), ("unpacked", 1), ("packed", 2), ("pack_until_overflow", 4)]
    {
        let out = format!("{packing}{micro}");
        project.run(&format!(
            "{TRAIN} --from base --out {out} {EXACT} --set split=1 --set train_iters=1 \
             --set pack_impl={packing} --set train_micro_batch_size_per_gpu={micro} \
             --set gradient_accumulation_steps={}",
            8 / micro
        ));
        assert_within(project.column(&out, "loss")[0], expected, 1e-6);
        norms.push(project.column(&out, "grad_norm")[0]);
        assert_within(norms[norms.len() - 1], norms[0], 1e-5);
    }
}

#[test]
fn accumulation_does_not_change_a_stream_with_masked_tokens() {
    let project = Project::new();
    let figures = [(4, 1), (1, 4)].map(|(micro, accumulation)| {
        project.run(&format!(
            "train tiny.yml --out run{micro} {EXACT} --set eod_mask_loss=true --set train_iters=3 \
             --set train_micro_batch_size_per_gpu={micro} --set gradient_accumulation_steps={accumulation}"
        ));
        ["loss", "grad_norm"].map(|key| project.column(&format!("run{micro}"), key)).concat()
    });
    figures[0].iter().zip(&figures[1]).for_each(|(&a, &b)| assert_within(a, b, 1e-5));
}

#[test]
fn eval_gives_a_file_the_sum_of_its_examples_alone_in_any_order_and_at_any_length() {
    let (examples, project) = (lettered(5), with_examples(lettered(5)));
    project.run("train tiny.yml --out run");
    project.write("reversed.jsonl", records(examples.iter().rev().cloned()));
    // A threshold that this small model reaches.
    for precision in ["fp32", "int8 --outlier-threshold 1.5"] {
        let nats = |data: &str| project.nats(&format!("run --precision {precision} --data {data}"));
        let alone = examples.iter().map(|example| {
            project.write("one.jsonl", records([example.clone()]));
            nats("one.jsonl")
        });
        let expected = alone.sum();
        for data in ["qa.jsonl", "reversed.jsonl", "qa.jsonl --seq-length 3"] {
            assert_within(nats(data), expected, 1e-6);
        }
    }
}

#[test]
fn eval_takes_the_length_that_the_run_trained_at() {
    let project = Project::new();
    project.run("train tiny.yml --out run --set max_position_embeddings=64 --set train_iters=2");
    let score = project.evaluation("run --data corpus.jsonl");
    assert_eq!(score["seq_length"], 16);
    assert_eq!(score, project.evaluation("run --data corpus.jsonl --seq-length 16"));
}

#[test]
fn an_epoch_has_every_example_once_in_an_order_of_its_own() {
    let project = with_examples(lettered(15));
    let flags = "--data qa.jsonl --set split=1 --set pack_impl=unpacked --set train_iters=null \
        --set train_epochs=3 --set train_micro_batch_size_per_gpu=4";
    let samples = |index| format!("samples tiny.yml {flags} --index {index}");
    let letter =
        |index| serde_json::from_str::<Vec<u8>>(&project.run(&samples(index)).stdout).unwrap()[0];
    let letters: Vec<_> = (0..45).map(letter).collect();
    let epochs: BTreeSet<_> = letters.chunks(15).collect();
    assert_eq!(epochs.len(), 3);
    for epoch in epochs {
        assert_eq!(BTreeSet::from_iter(epoch.iter().copied()), (b'A'..=b'O').collect());
    }
    assert_names(&project.error(&samples(45), 2), &["--index", "the run has 45"]);
    project.run(&format!("train tiny.yml --out run {flags}"));
    assert_eq!(project.column("run", "loss").len(), 6, "8 examples and 7, three times");
}

#[test]
fn validation_stands_still_while_the_weights_do() {
    let project = with_examples([lettered(26), lettered(26)].concat());
    for data in ["corpus.jsonl", "qa.jsonl"] {
        let train = format!(
            "train tiny.yml --data {data} --out run-{data} --set optimizer.params.lr=0 \
             --set split=1,1 --set eval_interval=1 --set override_lr_scheduler=true"
        );
        project.run(&format!("{train} --set train_iters=3"));
        project.run(&format!("{train} --set train_iters=40 --set exit_interval=5"));
        let losses = project.column(&format!("run-{data}"), "valid_loss");
        assert_eq!(losses, [losses[0]; 5], "{data}");
    }
}

#[test]
fn validation_counts_each_example_once_as_eval_does() {
    let project = with_examples(lettered(9));
    let lists =
        "--set data_path=null --set train_data_paths=[qa.jsonl] --set valid_data_paths=[qa.jsonl]";
    project.run(&format!("train tiny.yml --out run {lists} {EXACT} --set eval_iters=100"));
    let expected = project.evaluation("run --data qa.jsonl")["loss"].as_f64().unwrap();
    assert_within(*project.column("run", "valid_loss").last().unwrap(), expected, 1e-6);
}

#[test]
fn the_length_follows_the_examples_unless_it_is_given() {
    let long = ("x".repeat(200), "y".repeat(100));
    let project = with_examples([lettered(2), vec![long]].concat());
    let notes =
        project.run(&format!("{TRAIN} --out run {LONG} {EXACT} --set seq_length=null")).stderr;
    assert_names(&notes, &["4 x 320 tokens"]);
    let sample = format!("samples tiny.yml --data qa.jsonl {LONG} --set seq_length=null --index 0");
    let tokens: Vec<u8> = serde_json::from_str(&project.run(&sample).stdout).unwrap();
    assert_eq!(tokens.iter().filter(|&&byte| byte == b'y').count(), 100);

    let refusal = project.error(&format!("{TRAIN} --out short {LONG}"), 2);
    assert_names(
        &refusal,
        &["qa.jsonl", "example 3", "--set seq_length=300", "allow_chopped=true"],
    );
    assert!(!project.path("short").exists());
    project.run(&format!("{TRAIN} --out fitted {LONG} --set seq_length=300"));
    let cut = project
        .run(&format!("{TRAIN} --out cut {LONG} --set seq_length=256 --set allow_chopped=true"));
    assert_names(&cut.stderr, &["cut short to fit a sample: 1"]);
}

#[test]
fn a_longer_held_out_example_is_scored_whole_and_leaves_a_runs_steps_as_they_are() {
    let project = with_examples(vec![("x".repeat(50), "y".repeat(50)); 16]);
    let train = format!(
        "train tiny.yml --out run {EXACT} --set data_path=null --set train_data_paths=[qa.jsonl] \
         --set valid_data_paths=[v.jsonl] --set max_position_embeddings=1024 --set seq_length=null \
         --set train_iters=null --set train_epochs=2 --set lr_decay_iters=null"
    );
    project.write("v.jsonl", records(lettered(3)));
    project.run(&format!("{train} --set exit_interval=1"));
    project.write("v.jsonl", records([("x".repeat(600), "y".into())]));
    assert_names(&project.run(&train).stderr, &["4 steps of 4 x 256"]);
    let expected = project.evaluation("run --data v.jsonl")["loss"].as_f64().unwrap();
    assert_within(project.column("run", "valid_loss")[0], expected, 1e-6);
}

#[test]
fn an_example_beyond_the_model_is_refused_by_train_and_eval() {
    let project = with_examples([lettered(2), vec![("xx".into(), "y".repeat(30))]].concat());
    let refusal =
        project.error(&format!("{TRAIN} --out no --set seq_length=null --set split=1"), 2);
    assert_names(&refusal, &["needs 32", "at most 16", "allow_chopped=true"]);
    let unpacked = project.error("train tiny.yml --out no --set pack_impl=unpacked", 2);
    assert_names(&unpacked, &["corpus.jsonl: 200 examples are longer than 16"]);

    project.run("train tiny.yml --out run --set train_iters=1");
    let refusal = project.error("eval run --data qa.jsonl --device cpu", 2);
    assert_names(&refusal, &["example 3", "needs 32", "--allow-chopped"]);
    assert_eq!(project.evaluation("run --data qa.jsonl --allow-chopped")["tokens"], 2 + 3 + 15);
}

#[test]
fn a_run_of_a_trillion_steps_over_examples_starts_in_little_memory() {
    let project = with_examples(lettered(20));
    let endless = "--set train_iters=1000000000000 --set exit_interval=1 --memory 200MiB";
    project.run(&format!("{TRAIN} --out run {endless}"));
    assert_eq!(project.column("run", "step"), [1.0]);
}

#[test]
fn the_order_of_a_long_stream_is_planned() {
    let project = Project::new();
    project.write("short.jsonl", "{\"text\": \"a\"}\n".repeat(100));
    // 32 million samples of 8 documents: 4 bytes for each sample and each document.
    let flags = "tiny.yml --data short.jsonl --set train_iters=8000000 --memory 200MiB";
    let refusal = project.error(&format!("train {flags} --out run"), 2);
    assert_names(&refusal, &["--set train_iters", "1.10 GiB", "order of the samples"]);
    let plan = project.command(&format!("plan {flags} --json --device cpu")).output().unwrap();
    let plan: Value = serde_json::from_slice(&plan.stdout).unwrap();
    assert!(plan["peak_bytes"].as_u64().unwrap() > 4 * 9 * 32_000_000, "{plan}");
}
