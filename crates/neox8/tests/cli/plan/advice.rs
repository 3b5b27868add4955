use serde_json::Value;

use super::{bytes, plan, project, set};
use crate::{Project, assert_names, assert_near};

fn settings(advice: &Value) -> String {
    let settings = advice["settings"].as_array().unwrap().iter();
    settings.map(|setting| setting.as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

fn choices(plan: &Value) -> &[Value] {
    plan["advice"].as_array().unwrap()
}

/// The flags of each choice in a printed list.
fn printed_flags(text: &str) -> Vec<&str> {
    text.lines().map(str::trim).filter(|line| line.starts_with("--set ")).collect()
}

#[test]
fn every_choice_fits_when_applied_and_keeps_the_global_batch() {
    let project = project();
    let keeps_all = "checkpoint_activations=false train_micro_batch_size_per_gpu=12";
    for (device, own, gibibytes) in [
        ("cpu", format!("{keeps_all} global_num_gpus=8"), 4.0),
        ("cuda", format!("{keeps_all} train_batch_size=60 fp16=null use_bnb_optimizer=false"), 3.0),
        ("vulkan", "checkpoint_num_layers=12 quantization.weights=master".to_owned(), 2.0),
        ("cpu", "fp16=null precision=bfloat16 gradient_accumulation_steps=2".to_owned(), 1.5),
    ] {
        let arguments = format!("big.yml --device {device} --memory {gibibytes}GiB {}", set(&own));
        let before = plan(&project, &arguments);
        assert!(before["fits"] == false && !choices(&before).is_empty(), "{arguments}: {before}");
        for advice in choices(&before) {
            let after = plan(&project, &format!("{arguments} {}", set(&settings(advice))));
            assert!(bytes(&after["peak_bytes"]) <= bytes(&before["limit_bytes"]), "{advice}");
            assert_eq!(after["peak_bytes"], advice["peak_bytes"]);
            assert!(after["fits"] == true && choices(&after).is_empty());
            for key in ["global_batch", "seq_length", "parameters"] {
                assert_eq!(after[key], before[key], "{advice}");
            }
        }
    }
}

#[test]
fn less_memory_first_splits_the_batch_then_recomputes_and_then_narrows_formats() {
    let project = project();
    let own = set("fp16=null use_bnb_optimizer=false checkpoint_activations=false");
    let first = |memory: &str| {
        let plan = plan(&project, &format!("big.yml --device cuda --memory {memory} {own}"));
        choices(&plan).first().map(settings)
    };
    let split = "train_micro_batch_size_per_gpu=1 gradient_accumulation_steps=4";
    assert_eq!(first("4.5GiB").unwrap(), split);
    let mut changed = Vec::new();
    for memory in ["3.4GiB", "2.6GiB", "1.8GiB", "1.45GiB"] {
        changed.extend(first(memory).unwrap().rsplit(' ').next().map(str::to_owned));
    }
    let expected = [
        "checkpoint_num_layers=1",
        "quantization.state=8bit",
        "precision=fp16",
        "quantization.state=4bit",
    ];
    assert_eq!(changed, expected);
    assert_eq!(first("0.5GiB"), None);
    let printed = project.run("plan big.yml --device cuda --memory 0.5GiB");
    assert_names(&printed.stdout, &["does not fit", "No settings make it fit"]);
}

#[test]
fn train_refuses_with_advice_that_trains_to_the_same_loss() {
    let project = Project::new();
    let own = "train_micro_batch_size_per_gpu=8 train_iters=2 hidden_dropout=0 attention_dropout=0";
    let arguments = format!("tiny.yml {}", set(own));
    let limit = bytes(&plan(&project, &arguments)["peak_bytes"]) - 1;
    let train = format!("train {arguments} --memory {limit}");
    let refusal = project.error(&format!("{train} --out run"), 2);
    assert_names(&refusal, &["needs at least", "--memory allows", "--memory unlimited"]);
    assert!(!project.path("run").exists());

    let planned = project.run(&format!("plan {arguments} --device cpu --memory {limit}")).stdout;
    assert_eq!(printed_flags(&refusal), printed_flags(&planned));
    project.run(&format!("{train} --out run {}", printed_flags(&refusal)[0]));
    project.run(&format!("train {arguments} --memory unlimited --out whole"));
    let [advised, whole] = ["run", "whole"].map(|run| project.column(run, "loss"));
    assert_near(&advised[..2], &whole[..2], 5e-4);
}

#[test]
fn a_run_that_resumes_is_not_advised_to_change_its_formats() {
    let project = Project::new();
    let arguments =
        format!("tiny.yml {}", set("use_bnb_optimizer=false train_micro_batch_size_per_gpu=1"));
    project.run(&format!("train {arguments} --out run --set exit_interval=1"));
    let limit = bytes(&plan(&project, &arguments)["peak_bytes"]) - 1;
    let advice = |out| plan(&project, &format!("{arguments} --memory {limit} --out {out}"));
    assert_eq!(settings(&choices(&advice("new"))[0]), "quantization.state=8bit");
    let resumed: Vec<_> = choices(&advice("run")).iter().map(settings).collect();
    let offloaded = "zero_optimization.offload_optimizer.device=nvme zero_optimization.offload_optimizer.nvme_path=offload \
        zero_optimization.offload_param.device=nvme zero_optimization.offload_param.nvme_path=offload";
    assert_eq!(resumed, [offloaded, "quantization.update=in_backward"]);
}

#[test]
fn a_fine_tune_that_does_not_fit_is_offered_lora_and_a_new_model_is_not() {
    let project = Project::new();
    let shape = "hidden_size=256 intermediate_size=1024 train_iters=1 eval_iters=0";
    let arguments = format!("tiny.yml {} --set optimizer.params.lr=2e-5", set(shape));
    project.run(&format!("train {arguments} --out base"));
    let tuned = format!("{arguments} --from base --out tuned");
    let limit = bytes(&plan(&project, &tuned)["peak_bytes"]) - (4 << 20);
    let advice = |arguments: &str| plan(&project, &format!("{arguments} --memory {limit}"));
    assert!(choices(&advice(&arguments)).iter().all(|it| !settings(it).contains("lora")));

    let offers = advice(&tuned);
    let lora = choices(&offers).iter().find(|it| settings(it).contains("lora")).unwrap();
    assert_names(&settings(lora), &["quantization.lora.rank=8 optimizer.params.lr=2e-4"]);
    let adapted = format!("{tuned} {}", set(&settings(lora)));
    assert_eq!(advice(&adapted)["peak_bytes"], lora["peak_bytes"]);
    project.run(&format!("train {adapted} --memory {limit}"));
    assert_eq!(project.column("tuned", "grad_norm").len(), 1);
}

#[test]
fn other_methods_are_offered_in_order_of_their_cost_and_each_trains_within_the_limit() {
    let project = Project::new();
    let shape = set("hidden_size=256 intermediate_size=1024 train_iters=1 eval_iters=0");
    project.run(&format!("train tiny.yml {shape} --out base"));
    let short =
        set("train_iters=1 eval_iters=0 train_batch_size=1 train_micro_batch_size_per_gpu=1");
    let by_recipe = format!("--from base --data corpus.jsonl {short}");
    let by_keys = format!("tiny.yml {shape} --from base --set gradient_accumulation_steps=1");
    for (arguments, marks) in [
        (by_recipe, ["update=in_backward", "recipe=lean", "recipe=lora", "recipe=qlora"]),
        (by_keys, ["update=in_backward", "weights=int8", "lora.rank=8", "lora.base=nf4"]),
    ] {
        let limit = bytes(&plan(&project, &arguments)["peak_bytes"]) - (1 << 20);
        let arguments = format!("{arguments} --memory {limit}");
        let before = plan(&project, &arguments);
        let offers = choices(&before).last_chunk::<4>().unwrap();
        for (offer, mark) in offers.iter().zip(marks) {
            assert_names(&settings(offer), &[mark]);
            let taken = format!("{arguments} {}", set(&settings(offer)));
            assert_eq!(plan(&project, &taken)["peak_bytes"], offer["peak_bytes"], "{offer}");
            project.run(&format!("train {taken} --set save=null"));
        }
        assert_names(offers[3]["changes"].as_str().unwrap(), &["raised the held-out loss"]);
    }
}

#[test]
fn with_no_model_each_recipe_gets_the_largest_that_fits() {
    let project = Project::new();
    let found = plan(&project, "--memory 8GiB --device cuda");
    let rows = found["largest"].as_array().unwrap();
    let recipes: Vec<_> = rows.iter().map(|row| row["recipe"].as_str().unwrap()).collect();
    assert_eq!(recipes, ["finetune", "lean", "lora", "qlora"]);
    assert!(
        rows.is_sorted_by(
            |a, b| bytes(&a["model"]["parameters"]) < bytes(&b["model"]["parameters"])
        )
    );
    for (recipe, row) in recipes.iter().zip(rows) {
        let fits = |blocks: u64| {
            let shape = set(&format!(
                "finetune=true train_iters=1000 seq_length=512 max_position_embeddings=512 pos_emb=rotary \
                 gpt_j_residual=true no_weight_tying=true num_layers={blocks} \
                 num_attention_heads={blocks} hidden_size={}",
                128 * blocks
            ));
            let flags = "--memory 8GiB --device cuda --vocab 50277";
            plan(&project, &format!("--recipe {recipe} {flags} {shape}"))["fits"] == true
        };
        let blocks = bytes(&row["model"]["num_layers"]);
        assert!(fits(blocks) && !fits(blocks + 1), "{row}");
    }
    let printed = project.run("plan --memory 1MiB --recipe qlora").stdout;
    assert_names(&printed, &["qlora     none fits", "raised the held-out loss"]);
    assert!(!printed.contains("lean"), "{printed}");
    assert_eq!(project.run("plan --memory 1MiB --set recipe=qlora").stdout, printed);
    let printed = project.run("plan --memory 1MiB --set quantization.lora.rank=16").stdout;
    assert_names(&printed, &["lean      refused: ", "lora      none fits"]);
    assert_names(&project.error("plan --memory 1MiB --set warmup=-1", 2), &["--set warmup"]);
    assert_names(&project.error("plan --memory unlimited", 2), &["takes a size"]);
}

#[test]
fn a_refusal_blames_the_size_that_is_out_of_proportion() {
    let project = project();
    for (config, key, others) in [
        ("tiny.yml", "num_layers=10000000", ""),
        ("big.yml", "num_layers=5000", ""),
        ("big.yml", "num_layers=5000", "checkpoint_activations=false"),
        ("big.yml", "hidden_size=49152", ""),
        ("big.yml", "intermediate_size=3000000", ""),
        ("big.yml", "make_vocab_size_divisible_by=100000000", ""),
        ("big.yml", "train_micro_batch_size_per_gpu=4096", ""),
        ("big.yml", "seq_length=2000000", "max_position_embeddings=2000000"),
    ] {
        let flags = set(&format!("{key} {others}"));
        let train = format!("train {config} --data corpus.jsonl --tokenizer bytes --memory 8GiB");
        let refusal = project.error(&format!("{train} {flags}"), 2);
        let start = format!("error: --set {}: this run needs", key.split('=').next().unwrap());
        assert!(refusal.starts_with(&start), "{refusal}");
    }
}

#[test]
fn a_model_that_no_card_holds_is_offered_a_layout_that_fits_and_keeps_its_batch() {
    let project = Project::new();
    let shape = set(
        "num_layers=32 hidden_size=4096 num_attention_heads=32 intermediate_size=null gradient_accumulation_steps=16",
    );
    for (ranks, memory, words) in [
        (8, "8GiB", "pipeline stages"),
        (2, "16GiB", "the optimizer offloaded: "),
        (1, "4GiB", "the optimizer and the weights offloaded: "),
    ] {
        let plan = |settings: &str| -> Value {
            let flags = format!("--json --device cuda --ranks {ranks} --memory {memory}");
            serde_json::from_str(
                &project.run(&format!("plan tiny.yml {flags} {shape} {settings}")).stdout,
            )
            .unwrap()
        };
        let before = plan("");
        let advice = &before["advice"][0];
        assert_names(advice["changes"].as_str().unwrap(), &[words]);
        let after = plan(&set(&settings(advice)));
        assert_eq!((&before["fits"], &after["fits"]), (&Value::Bool(false), &Value::Bool(true)));
        assert_eq!(
            (&after["peak_bytes"], &after["global_batch"]),
            (&advice["peak_bytes"], &before["global_batch"])
        );
    }
}

#[test]
fn a_layout_with_room_to_spare_comes_before_a_faster_one_without() {
    let project = project();
    let shape = set("num_layers=40 hidden_size=5120 num_attention_heads=40");
    let peak = |limit: u64| {
        let arguments = format!("big.yml --device cuda --ranks 8 --memory {limit} {shape}");
        bytes(&choices(&plan(&project, &arguments))[0]["peak_bytes"])
    };
    let fastest = peak(23 << 30);
    assert!(peak(fastest) as f64 <= 0.9 * fastest as f64);
}

#[test]
fn an_automatic_micro_batch_keeps_a_pipeline_busy() {
    let project = project();
    let own = set("train_batch_size=16 train_micro_batch_size_per_gpu=auto seq_length=128");
    let micro = |flags: &str| {
        bytes(&plan(&project, &format!("big.yml --memory 64GiB {own} {flags}"))["micro_batch"])
    };
    // A pass counts 64 tokens more, so 8 + 3 turns of 320 beat 16 + 3 of 192, and 4 + 3 of 576.
    assert_eq!([micro(""), micro("--ranks 4 --set pipe_parallel_size=4")], [16, 2]);
}
