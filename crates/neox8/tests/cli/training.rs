use crate::{Project, assert_names, assert_near};

#[test]
fn a_run_learns_logs_evaluates_and_saves() {
    let project = Project::new();
    let printed = project.run(
        "train -f tiny.yml --out run --set checkpoint_factor=4 --set keep_last_n_checkpoints=2",
    );
    assert_names(&printed.stderr, &["FP16 (corrected weights) with 8-bit AdamW, on cpu"]);
    assert_eq!(printed.stdout.matches(" samples/sec: ").count(), 4);
    assert_names(
        &printed.stdout,
        &[
            "iteration       20/      20",
            "results at iteration 15",
            "for val data",
            "for test data",
        ],
    );

    let losses = project.column("run", "loss");
    assert_eq!(losses.len(), 20);
    assert!((losses[0] - 512f64.ln()).abs() < 0.2 && losses[19] < 3.0, "{losses:?}");
    let valid = project.column("run", "valid_loss");
    assert!(valid.len() == 4 && valid[3] < valid[0], "{valid:?}");
    assert_eq!(project.column("run", "test_loss").len(), 1);

    assert_eq!(project.read("run/latest"), b"global_step20");
    let mut names: Vec<_> =
        project.path("run").read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    assert!(names.remove(1).to_string_lossy().starts_with("events.out.tfevents."));
    assert_eq!(
        names,
        [
            ".lock",
            "global_step16",
            "global_step20",
            "latest",
            "metrics.jsonl",
            "precision.jsonl",
            "run.json"
        ]
    );
}

#[test]
fn every_precision_and_state_format_trains_alike() {
    let project = Project::new();
    let losses = |name: &str, settings: &str| {
        project.run(&format!(
            "train tiny.yml --out {name} --set train_iters=6 --set eval_iters=0 {settings}"
        ));
        project.column(name, "loss")
    };
    let expected = losses("fp32", "--set fp16=null --set use_bnb_optimizer=false");
    for (name, settings) in [("fp16", ""), ("bf16", "--set fp16=null --set precision=bfloat16")] {
        let actual = losses(name, settings);
        assert_ne!(actual, expected);
        assert_near(&actual, &expected, 0.012);
    }
}

#[test]
fn a_bf16_block_without_precision_trains_in_bf16() {
    let project = Project::new();
    project.write("bf16.yml", "bf16: {enabled: true}");
    let printed =
        project.run("train tiny.yml bf16.yml --out run --set fp16=null --set train_iters=1");
    assert_names(&printed.stderr, &["parameters in BF16"]);
    let header =
        String::from_utf8_lossy(&project.read("run/global_step1/model.safetensors")).into_owned();
    assert!(header.contains(r#""dtype":"BF16""#) && !header.contains(r#""dtype":"F"#));
}

#[test]
fn a_model_with_no_bias_and_no_gain_trains() {
    let project = Project::new();
    project.run(
        "train tiny.yml --out run --set train_iters=4 --set eval_iters=0 --set use_bias_in_mlp=false \
         --set use_bias_in_attn_linear=false --set norm=non_parametric_layernorm",
    );
    let losses = project.column("run", "loss");
    assert!(losses[3] < losses[0] - 0.5, "{losses:?}");
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let script = Project::new().run(&format!("completions {shell}")).stdout;
        assert_names(&script, &["preprocess", "dashboard", "revision"]);
    }
}

#[test]
fn accumulation_equals_one_larger_batch() {
    let project = Project::new();
    let plain = "--set fp16=null --set hidden_dropout=0 --set attention_dropout=0 --set train_iters=3 --set eval_iters=0";
    project.run(&format!("train tiny.yml --out split {plain}"));
    project.run(&format!("train tiny.yml --out whole {plain} --set gradient_accumulation_steps=1 --set train_micro_batch_size_per_gpu=4"));
    for key in ["loss", "grad_norm"] {
        let (split, whole) = (project.column("split", key), project.column("whole", key));
        assert_eq!(split.len(), 3);
        assert_near(&split, &whole, 3e-5);
    }
}

#[test]
fn a_skipped_step_is_logged_and_the_schedule_waits() {
    let project = Project::new();
    let settings = "--set fp16.initial_scale_power=22 --set train_iters=12 --set eval_iters=0";
    let printed = project.run(&format!("train tiny.yml --out skips {settings}"));
    assert_names(&printed.stderr, &["step 1 skipped: the gradient of `"]);
    assert_names(&printed.stdout, &["number of skipped iterations:   5"]);
    assert_eq!(
        project.column("skips", "loss_scale")[..4],
        [22, 22, 21, 20].map(|power| 2f64.powi(power))
    );

    project.run("train tiny.yml --out clean --set train_iters=12 --set eval_iters=0");
    let rows = project.metrics("skips");
    let applied: Vec<f64> = rows
        .iter()
        .filter(|row| row["skipped"] == false)
        .map(|row| row["lr"].as_f64().unwrap())
        .collect();
    assert!(applied.len() >= 3);
    assert_eq!(applied, project.column("clean", "lr")[..applied.len()]);
    assert!(rows.iter().all(|row| row["grad_norm"].is_null() == (row["skipped"] == true)));
}

#[test]
fn divergence_fails_the_run_and_keeps_the_last_good_checkpoint() {
    // The first update throws the weights out of FP16's range.
    let train = "train tiny.yml --out run --set optimizer.params.lr=1e6 --set extra_save_iters=[0] \
                 --set checkpoint_factor=1 --set keep_last_n_checkpoints=1";
    let endings = [(20, "loss scale 1)"), (3, "`embed_in.weight`"), (1, "validation loss")];
    for (steps, cause) in endings {
        let project = Project::new();
        let message = project.error(&format!("{train} --set train_iters={steps}"), 1);
        assert_names(&message, &["diverged", cause]);
        assert!(project.path("run/global_step0/model.safetensors").is_file());
        assert!(!project.path("run/global_step2").exists());
    }
}

#[test]
fn preprocessed_files_give_the_samples_of_their_text() {
    let project = Project::new();
    let printed = project.run("preprocess --input corpus.jsonl --output-prefix data/c --tokenizer-type CharLevelTokenizer --append-eod --workers 2");
    assert_names(&printed.stdout, &["c_text_document", "200 documents"]);
    let sample = project.run("samples tiny.yml --index 3").stdout;
    assert_eq!(serde_json::from_str::<Vec<u32>>(&sample).unwrap().len(), 17);
    assert_eq!(
        project.run("samples tiny.yml --index 3 --data data/c_text_document").stdout,
        sample
    );
}

#[test]
#[ignore = "takes a few minutes"]
fn the_demo_learns_and_writes_a_sample() {
    let project = Project::new();
    let printed = project.run("demo --out run");
    assert_names(&printed.stdout, &["step    1  loss 6.", "(74%)", "A sample"]);
    assert!(project.column("run", "valid_loss")[0] < 2.2);
}

#[test]
fn auto_settles_on_a_device_and_names_it() {
    let printed = Project::new().run("train tiny.yml --set train_iters=1 --device auto");
    let named = |device| printed.stderr.contains(&format!("AdamW, on {device}\n"));
    assert!(["cpu", "cuda:0", "vulkan"].into_iter().any(named), "{}", printed.stderr);
}

/// Trains on `device`, and resumes on the host, beside a run that never leaves the host.
#[cfg(any(feature = "cube-cpu", feature = "vulkan", feature = "cuda"))]
fn follows_the_host(device: &str) {
    let project = Project::new();
    project.run("train tiny.yml --out host --set train_iters=8");
    project.run(&format!(
        "train tiny.yml --out moved --set train_iters=8 --set exit_interval=6 --device {device}"
    ));
    project.run("train tiny.yml --out moved --set train_iters=8");
    let (host, moved) = (project.column("host", "loss"), project.column("moved", "loss"));
    assert!(moved.len() == 8 && moved[5] < moved[0] - 1.5, "{moved:?}");
    assert_near(&moved, &host, 1e-3);
}

#[cfg(feature = "cube-cpu")]
#[test]
fn a_model_trains_on_cube_cpu() {
    follows_the_host("cube-cpu");
}

#[cfg(feature = "vulkan")]
#[test]
fn a_model_trains_on_vulkan() {
    follows_the_host("vulkan");
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_model_trains_on_cuda() {
    follows_the_host("cuda");
}
