//! Keys of GPT-NeoX's older releases and forks, which published configs still hold.

use neox_config::Precision;
use serde_json::json;

use crate::{assert_error, flags, load, resolve, run_with};

const BF16_BLOCK: &str = "fp16: {enabled: true, type: bfloat16, initial_scale_power: 12}\n";

#[test]
fn an_fp16_block_of_type_bfloat16_trains_in_bf16() {
    let precision = |set| resolve(BF16_BLOCK, &flags(set)).map(|run| run.precision);
    for set in
        ["", "precision=bfloat16", "bf16.enabled=true", "fp16.enabled=null", "fp16.type=BF16"]
    {
        assert_eq!(precision(set).unwrap(), Precision::Bf16, "{set}");
    }
    assert_eq!(precision("fp16.enabled=false").unwrap(), Precision::Fp32);
    assert!(matches!(precision("fp16.type=null").unwrap(), Precision::Fp16(_)));
    assert_error(precision("precision=fp16"), &["contradicts `fp16.type`", "fp16.type=null"]);
    assert_error(precision("fp16.type=fp8"), &["--set fp16.type", "not supported"]);
    assert_error(resolve("bf16: {enabled: true, type: fp16}", &flags("")), &["`bf16.type`"]);
}

#[test]
fn a_run_that_began_in_fp16_under_that_type_stays_in_it() {
    let config = load(BF16_BLOCK, &flags("")).unwrap();
    let run = config.with_fp16_weights(&config.to_json()).run().unwrap();
    assert!(matches!(run.precision, Precision::Fp16(_)));
    assert!(run.notes[0].contains("began in FP16"), "{:?}", run.notes);
    // Here the type is new, and a change like any other.
    let changed = config.with_fp16_weights(&json!({"fp16": {"enabled": true}}));
    assert_eq!(changed.run().unwrap().precision, Precision::Bf16);
}

#[test]
fn gas_is_taken_where_it_agrees_with_the_batch() {
    let accumulation = |lines, set| resolve(lines, &flags(set)).map(|run| run.batch.accumulation);
    assert_eq!(resolve("gas: 1", &flags("")).unwrap(), run_with(""));
    assert_eq!(accumulation("gas: 2\ngradient_accumulation_steps: 2", "").unwrap(), 2);
    assert_eq!(accumulation("gas: 3\ntrain_batch_size: 12", "").unwrap(), 3);
    // It counts the micro batches of one rank.
    assert_eq!(accumulation("gas: 1", "global_num_gpus=32").unwrap(), 32);
    for lines in ["gas: 2", "gas: 1\ngradient_accumulation_steps: 2", "gas: 1\ntrain_batch_size: 8"]
    {
        assert_error(
            accumulation(lines, ""),
            &["`gas` in tiny.yml", "gradient_accumulation_steps"],
        );
    }
    assert_error(accumulation("gas: 2", "train_micro_batch_size_per_gpu=1"), &["`gas`"]);
}

#[test]
fn a_flag_overrules_a_files_other_name_for_the_same_setting() {
    for (line, set) in [
        ("gas: 1", "gradient_accumulation_steps=4"),
        ("gas: 1", "train_batch_size=16"),
        ("lr: 0.01", "optimizer.params.lr=0.5"),
        ("batch_size: 4", "train_micro_batch_size_per_gpu=2"),
        ("save_interval: 5", "save=run checkpoint_factor=7"),
        ("attention_type: multihead", "num_kv_heads=2"),
    ] {
        let mut run = resolve(line, &flags(set)).unwrap();
        run.notes.clear();
        assert_eq!(run, run_with(set), "{line}");
    }
}

#[test]
fn save_interval_is_the_checkpoint_factor() {
    let sources = flags("save=run");
    assert_eq!(
        resolve("save-interval: 5", &sources).unwrap(),
        run_with("save=run checkpoint_factor=5")
    );
    assert_error(resolve("save_interval: x", &sources), &["`save_interval` in tiny.yml", "whole"]);
    assert_error(resolve("save_interval: 5\ncheckpoint_factor: 6", &sources), &["older name"]);
}

#[test]
fn attention_type_must_agree_with_the_heads() {
    let kv_heads = |lines| resolve(lines, &flags("")).map(|run| run.model.kv_heads);
    assert_eq!(kv_heads("attention_type: groupedquery\nnum_kv_heads: 2").unwrap(), 2);
    assert_eq!(kv_heads("attention_type: multihead").unwrap(), 4);
    assert_error(kv_heads("attention_type: multiquery"), &["set `num_kv_heads` to 1"]);
}

#[test]
fn keys_that_change_no_maths_are_taken() {
    let lines = "zero_allow_untested_optimizer: true\ndetect_nvlink_pairs: true\nnum_experts: 1";
    let mut run = resolve(lines, &flags("optimizer.type=cpu_adam")).unwrap();
    run.notes.clear();
    assert_eq!(run, run_with(""));
    assert_error(resolve("num_experts: 8", &flags("")), &["mixture of experts"]);
}
