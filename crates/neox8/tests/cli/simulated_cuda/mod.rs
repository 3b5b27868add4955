//! The CUDA path on the simulated device, which `SIMULATED_CUDA` names.

#[cfg(feature = "mpi")]
mod ranks;

use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;
use std::{env, fs};

use serde_json::{Value, json};

use crate::preferences::DPO;
use crate::{Project, assert_names, finish};

const DRIVER: [&str; 2] = ["libcuda.so", "libcuda.so.1"];
const TRAIN: &str = "train bnb_125M.yml --data text.jsonl --tokenizer bytes --set num_layers=2 \
    --set hidden_size=128 --set num_attention_heads=2 --set seq_length=80 --set train_iters=10 \
    --set train_micro_batch_size_per_gpu=2 --set split=8,1,1 --set eval_iters=1 \
    --set fp16.initial_scale_power=12";
const ONE_STEP: &str = "train tiny.yml --device cuda --set train_iters=1 --set num_layers=1";
/// On the relative gaps in loss and in gradient norm, as between two layouts on the CPU.
const FP16_BOUNDS: [f64; 2] = [2e-3, 3e-2];

/// A project on a machine with simulated cards.
struct Machine {
    project: Project,
    cards: &'static str,
}

impl Machine {
    fn with_driver_alone(cards: &'static str) -> Self {
        let machine = Self { project: Project::new(), cards };
        machine.install("lib", &DRIVER);
        let paragraphs = include_str!("../../../../../docs/training.md").split("\n\n");
        let lines = paragraphs.map(|text| format!("{}\n", json!({"text": text})));
        machine.project.write("text.jsonl", lines.collect::<String>());
        machine.project.write("bnb_125M.yml", include_str!("../../../../../configs/bnb_125M.yml"));
        machine
    }

    fn new(cards: &'static str) -> Self {
        let machine = Self::with_driver_alone(cards);
        machine.install("lib", &["libcublasLt.so.12", "libnccl.so.2"]);
        machine
    }

    fn install(&self, folder: &str, names: &[&str]) {
        let library = env::var("SIMULATED_CUDA").expect("scripts/test-cuda sets SIMULATED_CUDA");
        fs::create_dir_all(self.project.path(folder)).unwrap();
        for name in names {
            symlink(&library, self.project.path(folder).join(name)).unwrap();
        }
    }

    fn prepare(&self, mut command: Command) -> Command {
        command
            .env("LD_LIBRARY_PATH", self.project.path("lib"))
            .env("SIMULATED_CUDA_CARDS", self.cards);
        command.env("SIMULATED_CUDA_COUNTS", self.project.path("counts.jsonl"));
        command
    }

    fn command(&self, line: &str) -> Command {
        self.prepare(self.project.command(line))
    }

    /// What each device of each process was asked to do, since the last call.
    fn take_counts(&self) -> Vec<Value> {
        let text = String::from_utf8(self.project.read("counts.jsonl")).unwrap();
        self.project.write("counts.jsonl", "");
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    fn assert_follows(&self, run: &str, reference: &str) {
        let gaps = self.project.gaps(run, reference);
        println!("{}: loss {:.1e}, gradient norm {:.1e}", self.cards, gaps[0], gaps[1]);
        assert!(gaps[0] < FP16_BOUNDS[0] && gaps[1] < FP16_BOUNDS[1], "{gaps:?}");
    }
}

fn launches(counts: &Value, kernel: &str) -> u64 {
    let all = counts["launches"].as_object().unwrap().iter();
    all.filter(|(name, _)| name.starts_with(kernel)).map(|(_, it)| it.as_u64().unwrap()).sum()
}

fn trains_resumes_evaluates_and_generates(card: &'static str) {
    let machine = Machine::new(card);
    let (project, run) = (&machine.project, |line: &str| finish(&mut machine.command(line), 0));
    project.run(&format!("{TRAIN} --out cpu"));
    let printed = run(&format!("{TRAIN} --device auto --out whole"));
    assert!(printed.stderr.contains("on cuda:0") && !printed.stderr.contains("slower"));
    machine.assert_follows("whole", "cpu");
    let losses = project.column("whole", "loss");
    assert!(losses.len() == 10 && losses[9] < 0.9 * losses[0], "{losses:?}");
    let counts = &machine.take_counts()[0];
    assert!(launches(counts, "attend_kernel") >= 20 && counts["products"].as_u64() > Some(200));
    assert_eq!(launches(counts, "direct_kernel"), 0);

    run(&format!("{TRAIN} --device cuda --out halves --set exit_interval=5"));
    assert_names(&run(&format!("{TRAIN} --device cuda --out halves")).stderr, &["resumed from"]);
    assert_eq!(project.metrics("halves"), project.metrics("whole"));
    let weights = |name: &str| {
        project.run(&format!("export {name} --to {name}-hf"));
        project.read(&format!("{name}-hf/model.safetensors"))
    };
    assert!(weights("halves") == weights("whole"));

    let [on_card, on_cpu] = ["cuda", "cpu"].map(|device| {
        let score =
            run(&format!("eval whole --data text.jsonl --max-samples 3 --json --device {device}"));
        serde_json::from_str::<Value>(&score.stdout).unwrap()["loss"].as_f64().unwrap()
    });
    assert!((on_card / on_cpu - 1.0).abs() < FP16_BOUNDS[0], "{on_card} and {on_cpu}");
    let [on_card, on_cpu] = ["cuda", "cpu"].map(|device| {
        run(&format!(
            "generate whole --prompt The --max-tokens 6 --temperature 0 --device {device}"
        ))
        .stdout
    });
    assert!(on_card == on_cpu && on_card.len() >= 6, "{on_card:?} and {on_cpu:?}");
}

#[test]
#[ignore = "needs the simulated device"]
fn updating_in_the_backward_pass_follows_the_cpu_and_does_not_wait_at_each_stage() {
    let machine = Machine::new("a100");
    let train = "train tiny.yml --set train_iters=5 --set eval_iters=0 --set gradient_clipping=0.1 \
                 --set quantization.monitor.interval=0 --set quantization.update=in_backward";
    machine.project.run(&format!("{train} --out cpu"));
    let [three, five] = [3, 5].map(|steps| {
        let line = format!("{train} --device cuda --out card{steps} --set exit_interval={steps}");
        finish(&mut machine.command(&line), 0);
        machine.take_counts()[0]["host_waits"].as_u64().unwrap()
    });
    machine.assert_follows("card5", "cpu");
    // Beside the verdict, CubeCL waits for the head's work before it frees the batch's upload.
    assert_eq!(five - three, 2 * 2, "the waits of two steps");
}

/// What a second layer adds to a second step, for 125M's layer in small.
#[test]
#[ignore = "needs the simulated device"]
fn a_layer_takes_few_launches_and_moves_few_bytes() {
    /// The bytes of the residual stream.
    const STREAM: f64 = (32 * 64 * 128 * 2) as f64;
    const UPDATE: [&str; 3] = ["optimizer_kernel", "vectors_kernel", "run_squares_kernel"];
    const PRODUCTS: [&str; 4] = ["cublas", "attend_kernel", "query_gradient", "key_gradient"];

    let machine = Machine::new("a100");
    let counts = |layers: usize, steps: usize| {
        let line = format!(
            "{TRAIN} --device cuda --out run{layers}{steps} --set num_layers={layers} --set exit_interval={steps} \
             --set seq_length=64 --set train_micro_batch_size_per_gpu=32 --set checkpoint_activations=false \
             --set eval_iters=0 --set quantization.monitor.interval=0 --set fp16.initial_scale_power=8"
        );
        finish(&mut machine.command(&line), 0);
        let counts = machine.take_counts().remove(0);
        let total = |figure: &str, apart: &[&str]| -> f64 {
            let all = counts[figure].as_object().unwrap().iter();
            let counted = all.filter(|(name, _)| !apart.iter().any(|it| name.starts_with(it)));
            counted.map(|(_, it)| it.as_f64().unwrap()).sum()
        };
        let launches = total("launches", &UPDATE) + counts["products"].as_f64().unwrap();
        let bytes = total("bytes_moved", &[&UPDATE[..], &PRODUCTS, &["a copy"]].concat());
        [launches, bytes / STREAM, counts["host_waits"].as_f64().unwrap()]
    };
    let [shallow, deep] = [1, 2].map(|layers| {
        let [first, both] = [1, 2].map(|steps| counts(layers, steps));
        [0, 1, 2].map(|figure| both[figure] - first[figure])
    });
    assert_eq!((deep[0] - shallow[0], deep[2]), (22.0, 1.0), "launches, and a step's waits");
    assert!(deep[1] - shallow[1] < 34.5, "{} passes over the stream", deep[1] - shallow[1]);
}

#[test]
#[ignore = "needs the simulated device"]
fn a_cuda_graph_changes_no_bit_and_is_recorded_again_when_it_must_be() {
    let machine = Machine::new("a100");
    // The scale doubles after steps 6 and 12, and step 4 is followed by an evaluation.
    let train = format!(
        "{TRAIN} --device cuda --set num_layers=1 --set seq_length=32 --set train_iters=12 \
         --set gradient_accumulation_steps=2 --set fp16.initial_scale_power=8 \
         --set fp16.loss_scale_window=6 --set eval_interval=4"
    );
    let [plain, replayed] = [false, true].map(|is_on| {
        let line = format!("{train} --out {is_on} --set cuda_graph={is_on}");
        let notes = finish(&mut machine.command(&line), 0).stderr;
        assert!(!notes.contains("without `cuda_graph`"), "{notes}");
        machine.take_counts().remove(0)
    });
    assert_eq!(machine.project.metrics("true"), machine.project.metrics("false"));
    assert_eq!([&plain["replays"], &replayed["replays"]], [0, 8]);
    // Four steps without it, and a rehearsal and a recording for steps 3, 5 and 9.
    let passes = |counts| launches(counts, "key_gradient") / 2;
    assert_eq!([passes(&plain), passes(&replayed)], [12, 4 + 2 * 3]);
}

#[test]
#[ignore = "needs the simulated device"]
fn a_run_that_no_cuda_graph_can_replay_says_why() {
    let machine = Machine::new("a100");
    let train = format!(
        "{ONE_STEP} --set train_iters=3 --set eval_iters=0 --set cuda_graph=true \
         --set hidden_dropout=0 --set attention_dropout=0"
    );
    for (setting, why) in [("hidden_dropout=0.1", "dropout"), ("eod_mask_loss=true", "masked")] {
        let notes = finish(&mut machine.command(&format!("{train} --set {setting}")), 0).stderr;
        assert_names(&notes, &["without `cuda_graph`", why]);
        assert_eq!(machine.take_counts()[0]["replays"], 0);
    }
    let notes = machine.project.run(&train.replacen("cuda", "cpu", 1)).stderr;
    assert_names(&notes, &["without `cuda_graph`: the device is not CUDA's"]);
}

#[test]
#[ignore = "needs the simulated device"]
fn dpo_follows_the_cpu() {
    let machine = Machine::new("a100");
    machine.project.write_sides(0..13);
    let train = format!("{DPO} --set train_iters=4");
    machine.project.run(&format!("{train} --out cpu"));
    finish(&mut machine.command(&format!("{train} --device cuda --out card")), 0);
    machine.assert_follows("card", "cpu");
}

#[test]
#[ignore = "needs the simulated device"]
fn lora_over_nf4_follows_the_cpu() {
    let machine = Machine::new("a100");
    let train = "train tiny.yml --set train_iters=3";
    machine.project.run(&format!("{train} --out base"));
    let train = format!(
        "{train} --from base --set quantization.lora.rank=8 --set quantization.lora.base=nf4"
    );
    machine.project.run(&format!("{train} --out cpu"));
    finish(&mut machine.command(&format!("{train} --device cuda --out card")), 0);
    machine.assert_follows("card", "cpu");
}

#[test]
#[ignore = "needs the simulated device"]
fn the_lean_recipe_follows_the_cpu() {
    let machine = Machine::new("a100");
    let train = "train tiny.yml --recipe lean --set train_iters=3 --set num_layers=1";
    machine.project.run(&format!("{train} --out cpu"));
    finish(&mut machine.command(&format!("{train} --device cuda --out card")), 0);
    machine.assert_follows("card", "cpu");
    assert_eq!(launches(&machine.take_counts()[0], "move_codes_kernel"), 5 * (1 + 3));
}

#[test]
#[ignore = "needs the simulated device"]
fn the_shrunk_125m_on_a_t4() {
    trains_resumes_evaluates_and_generates("t4");
}

#[test]
#[ignore = "needs the simulated device"]
fn the_shrunk_125m_on_an_a100() {
    trains_resumes_evaluates_and_generates("a100");
}

#[test]
#[ignore = "needs the simulated device"]
fn the_shrunk_125m_on_an_h100() {
    trains_resumes_evaluates_and_generates("h100");
}

#[test]
#[ignore = "needs the simulated device"]
fn devices_describes_each_card() {
    let machine = Machine::new("t4,h100");
    let survey: Value =
        serde_json::from_str(&finish(&mut machine.command("devices --json"), 0).stdout).unwrap();
    let expected = [
        ("T4, sm_75", 15u64, &["FP32", "FP16"][..]),
        ("H100, sm_90", 80, &["FP32", "FP16", "BF16"]),
    ];
    for (index, (model, gibibytes, precisions)) in expected.into_iter().enumerate() {
        let facts = json!({
            "device": format!("cuda:{index}"), "model": format!("Simulated {model}"),
            "memory_bytes": gibibytes << 30, "precisions": precisions, "products": "cuBLASLt",
            "slow_attention": null,
        });
        let mut found = survey["devices"][index].clone();
        let slow_int8 = found.as_object_mut().unwrap().remove("slow_int8").unwrap();
        assert_eq!((found, slow_int8.is_string()), (facts, model.starts_with("H100")));
    }
    let text = finish(&mut machine.command("devices"), 0).stdout;
    let words = ["cuda:1: Simulated H100", "15.00 GiB", "libnccl.so.2", "pip install nvidia-nvtx"];
    assert_names(&text, &words);
    assert_names(&text, &["--device auto is cuda:0."]);
}

#[test]
#[ignore = "needs the simulated device"]
fn what_is_missing_is_said_before_any_data_is_read() {
    let lines = ["train tiny.yml --data absent.jsonl", "eval absent --data absent.jsonl"];
    for line in lines.map(|line| format!("{line} --device cuda")) {
        let refusal = |machine: &Machine, driver: &str| {
            finish(machine.command(&line).env("SIMULATED_CUDA_DRIVER", driver), 2).stderr
        };
        assert_names(&refusal(&Machine::new(""), "13050"), &["finds no GPU", "nvidia-smi"]);
        assert_names(&refusal(&Machine::new("t4"), "11080"), &["CUDA 11.8", "version 525"]);
        let bare = Machine::with_driver_alone("t4");
        assert_names(&refusal(&bare, "12040"), &["slower", "pip install nvidia-cublas-cu12"]);
        assert_names(&refusal(&bare, "13000"), &["slower", "pip install 'nvidia-cublas==13.*'"]);
    }
    let line = "train tiny.yml --device auto --set train_iters=1";
    let printed = finish(&mut Machine::new("").command(line), 0);
    assert_names(&printed.stderr, &["using cpu and not cuda", "finds no GPU"]);
}

#[test]
#[ignore = "needs the simulated device"]
fn the_wheels_of_pytorch_are_found_with_no_variable_set() {
    for (driver, folder, name) in
        [("12000", "cublas", "libcublasLt.so.12"), ("13050", "cu13", "libcublasLt.so.13")]
    {
        let machine = Machine::with_driver_alone("t4");
        machine.install(&format!("site-packages/nvidia/{folder}/lib"), &[name]);
        // All that neox8 asks of Python is where its packages are.
        let (python, packages) =
            (machine.project.path("python3"), machine.project.path("site-packages"));
        fs::write(&python, format!("#!/bin/sh\necho {}\n", packages.display())).unwrap();
        fs::set_permissions(&python, fs::Permissions::from_mode(0o755)).unwrap();
        let mut command = machine.command(ONE_STEP);
        command.env("PATH", machine.project.path("")).env("SIMULATED_CUDA_DRIVER", driver);
        let printed = finish(&mut command, 0);
        assert!(!printed.stderr.contains("slower"), "{}", printed.stderr);
        assert!(machine.take_counts()[0]["products"].as_u64() > Some(0));
    }
}

#[test]
#[ignore = "needs the simulated device"]
fn with_a_driver_alone_fp32_is_still_exact_and_slow_paths_are_named() {
    let (machine, fp32) = (Machine::with_driver_alone("a100"), "--set fp16=null");
    machine.project.run(&format!("{} {fp32} --out cpu", ONE_STEP.replace("cuda", "cpu")));
    let printed = finish(&mut machine.command(&format!("{ONE_STEP} {fp32} --out card")), 0);
    assert_names(
        &printed.stderr,
        &["products will be much slower", "will be tiled", "FP16 or BF16"],
    );
    assert!(machine.project.gaps("card", "cpu").iter().all(|&gap| gap < 1e-5));
}

#[test]
#[ignore = "needs the simulated device"]
fn a_t4_refuses_bf16_only_where_it_is_asked_for() {
    let (machine, bf16) = (Machine::new("t4"), "--set fp16=null --set precision=bfloat16");
    let refusal = finish(&mut machine.command(&format!("{ONE_STEP} {bf16}")), 2).stderr;
    assert_names(&refusal, &["cuda:0 cannot compute in BF16", "precision=fp16"]);
    machine.project.run(&format!("{} {bf16} --out run", ONE_STEP.replace("cuda", "cpu")));
    let eval = "eval run --data corpus.jsonl --max-samples 1 --device cuda";
    assert_names(&finish(&mut machine.command(eval), 0).stderr, &["running on cuda:0 in float32"]);
    finish(&mut machine.command(&format!("{eval} --precision bf16")), 2);
}

#[test]
#[ignore = "needs the simulated device"]
fn with_both_offloads_the_card_holds_three_stages_and_the_activations() {
    let machine = Machine::new("a100");
    let train = format!(
        "{TRAIN} --set num_layers=8 --set hidden_size=256 --set seq_length=16 --set train_iters=2 \
         --set train_micro_batch_size_per_gpu=1 --set gradient_accumulation_steps=2"
    );
    machine.project.run(&format!("{train} --out cpu"));
    let offloads = "--set zero_optimization.offload_optimizer.device=cpu \
                    --set zero_optimization.offload_param.device=cpu";
    let [resident, offloaded] = [("resident", ""), ("offloaded", offloads)].map(|(run, flags)| {
        finish(&mut machine.command(&format!("{train} --device cuda {flags} --out {run}")), 0);
        machine.assert_follows(run, "cpu");
        machine.project.json(&format!("{run}/run.json"))
    });
    let peaks = offloaded["phase_peak_bytes"].as_object().unwrap().values();
    let peak = peaks.map(|it| it.as_f64().unwrap()).fold(0.0, f64::max);
    let (stage, activations) =
        (2.0 * 12.0 * 256.0 * 256.0, resident["measured"]["activations"].as_f64().unwrap());
    println!("a100: peak {:.2} stages and the activations", (peak - activations) / stage);
    assert!(peak <= 3.0 * stage + activations, "{peak} with stages of {stage}, and {activations}");
}
