//! `neox8 plan`, the check that `train` makes, and the memory that a run measures.

mod advice;
mod measured;

use serde_json::{Value, json};

use crate::reference_data::reference;
use crate::upstream_configs::TRAINED;
use crate::{Project, assert_names};

const CATEGORIES: [&str; 6] =
    ["weights", "master", "gradients", "optimizer", "activations", "other"];
const PYTHIA_70M: &str = "num_layers=6 hidden_size=512 num_attention_heads=8";
const GPT_3: &str = "num_layers=96 hidden_size=12288 num_attention_heads=96";

/// A project with `big.yml`, which names neither data nor a tokenizer.
fn project() -> Project {
    let project = Project::new();
    project.write("big.yml", include_str!("../../../configs/bnb_125M.yml"));
    project
}

fn set(settings: &str) -> String {
    settings.split_whitespace().map(|setting| format!(" --set {setting}")).collect()
}

/// For the CPU, unless the arguments name a device.
fn plan(project: &Project, arguments: &str) -> Value {
    let device = if arguments.contains("--device") { "" } else { "--device cpu" };
    let printed = project.run(&format!("plan {arguments} {device} --json"));
    serde_json::from_str(&printed.stdout).unwrap()
}

#[track_caller]
fn bytes(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[track_caller]
fn total(memory: &Value) -> u64 {
    CATEGORIES.iter().map(|name| bytes(&memory[name])).sum()
}

#[test]
fn a_plan_needs_no_data_tokenizer_or_device_and_says_what_it_assumed() {
    let project = project();
    let arguments = format!("big.yml {} --device cuda:7 --out run", set(GPT_3));
    let printed = project.run(&format!("plan {arguments}"));
    assert_names(&printed.stderr, &["assumes GPT-2's", "50,257", "--vocab"]);
    assert_names(&printed.stdout, &["cuda:7", "FP16, 8-bit Adam", "FP32", "FP16, 32-bit Adam"]);
    assert_names(&printed.stdout, &CATEGORIES);
    assert!(!project.path("run").exists());

    let plan = plan(&project, &arguments);
    let (layers, hidden) = (96u64, 12_288);
    let parameters = layers * (12 * hidden + 13) * hidden + (2 * 50_304 + 2) * hidden;
    assert_eq!([&plan["parameters"], &plan["vocab_assumed"]], [&json!(parameters), &json!(true)]);
    assert_eq!(total(&plan["planned"]), bytes(&plan["peak_bytes"]));
}

#[test]
fn each_column_has_the_bytes_per_parameter_of_its_formats() {
    let plan = plan(&project(), &format!("big.yml {}", set(PYTHIA_70M)));
    // As transformers counts EleutherAI/pythia-70m.
    assert_eq!(plan["parameters"], 70_426_624);
    let columns = [&plan, &plan["alternatives"][0], &plan["alternatives"][1]];
    let expected = [
        ("FP16, 8-bit Adam", [2.0, 1.0, 2.0, 2.05]),
        ("FP32", [4.0, 0.0, 4.0, 8.0]),
        ("FP16, 32-bit Adam", [2.0, 4.0, 2.0, 8.0]),
    ];
    for (column, (label, sizes)) in columns.into_iter().zip(expected) {
        assert_eq!(column["label"], label);
        for (name, size) in CATEGORIES.iter().zip(sizes) {
            let each = bytes(&column["planned"][name]) as f64 / 70_426_624.0;
            assert!((each - size).abs() < 0.005, "{label}: {each} bytes of {name}");
        }
    }
}

#[test]
fn the_vocabulary_is_read_where_it_can_be_and_else_assumed() {
    let project = project();
    project.write("pythia.yml", "{tokenizer_type: HFTokenizer, vocab_file: /mnt/gone.json}");
    project.write("llama.yml", "{tokenizer_type: SPMTokenizer, vocab_file: tokenizer.model}");
    project.run("train tiny.yml --out base --set train_iters=1");
    for (arguments, rows, assumed) in [
        ("big.yml --tokenizer bytes", 512, false),
        ("big.yml --vocab 1000", 1024, false),
        ("big.yml pythia.yml --set make_vocab_size_divisible_by=1", 50_277, true),
        ("big.yml llama.yml", 32_000, true),
        ("big.yml --set tokenizer_type=TiktokenTokenizer", 100_352, true),
        ("big.yml --tokenizer nobody/uncached", 50_304, true),
        ("tiny.yml --from base --set tokenizer_type=null", 512, false),
    ] {
        let plan = plan(&project, arguments);
        assert_eq!((bytes(&plan["vocab"]), &plan["vocab_assumed"]), (rows, &json!(assumed)));
    }
}

#[test]
fn bad_input_is_refused_by_name_and_no_size_overflows() {
    let project = project();
    for (arguments, words) in [
        ("--memory 8", ["--memory", "8GiB"]),
        ("--memory plenty", ["--memory", "unlimited"]),
        ("--vocab 0", ["--vocab", "0"]),
        ("--tokenizer gone.json", ["--tokenizer", "gone.json"]),
        ("--from ./gone", ["--from", "gone"]),
        ("--set hiden_size=1", ["hiden_size", "hidden_size"]),
    ] {
        assert_names(&project.error(&format!("plan big.yml {arguments}"), 2), &words);
    }
    let vast = "num_layers=1 hidden_size=1572864 make_vocab_size_divisible_by=2000000000 \
                train_micro_batch_size_per_gpu=2000000000 train_iters=1 \
                eval_iters=0";
    let plan = plan(&project, &format!("big.yml --memory 1TiB {}", set(vast)));
    assert_eq!([&plan["fits"], &plan["advice"]], [&json!(false), &json!([])]);
}

#[test]
fn the_keys_of_saving_are_idle_only_where_train_would_not_save() {
    let project = Project::new();
    let notes =
        |flags| project.run(&format!("plan tiny.yml --set checkpoint_factor=5 {flags}")).stderr;
    assert!(!notes("").contains("checkpoint_factor") && !project.path("runs").exists());
    assert_names(&notes("--set save=null"), &["without effect", "checkpoint_factor"]);
}

#[test]
#[ignore = "needs NEOX8_SHARED_DATA"]
fn every_config_of_upstream_that_trains_is_planned_as_it_is() {
    let (project, folder) = (Project::new(), reference("neox-configs"));
    let plan = |files: &str| plan(&project, &format!("{files} --conf-dir {}", folder.display()));
    for files in TRAINED {
        let plan = plan(files);
        assert!(bytes(&plan["peak_bytes"]) > 6 * bytes(&plan["parameters"]), "{files}");
    }
    // As transformers counts the published models.
    for (files, parameters) in [
        ("pythia/410M.yml", 405_334_016u64),
        ("pythia/12B.yml", 11_846_072_320),
        ("20B.yml", 20_554_567_680),
        ("llama/7B.yml llama/train_config.yml --vocab 32000", 6_738_415_616),
    ] {
        assert_eq!(plan(files)["parameters"], parameters, "{files}");
    }
}
