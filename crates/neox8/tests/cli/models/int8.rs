//! INT8 products in training, INT8 weights in inference, and LoRA.

use neox_hf::{Dtype, Safetensors};
use serde_json::{Value, json};

use crate::{Project, assert_names, assert_near};

const INT8: &str = "--set quantization.matmul=int8";
pub const LORA: &str = "train tiny.yml --from base --data other.txt --set split=1,0,0 \
                    --set eval_iters=0 --set quantization.lora.rank=4";
const QKV: &str = "layers.1.attention.query_key_value";

impl Project {
    pub(super) fn last_weights(&self, run: &str) -> Vec<u8> {
        self.read(&format!("{run}/global_step20/model.safetensors"))
    }

    /// With a trained model in `base`, and text that it has not seen in `other.txt`.
    pub(super) fn with_base(settings: &str) -> Self {
        let project = Self::new();
        project.run(&format!("train tiny.yml --out base {settings}"));
        project
            .write("other.txt", (0..400).map(|n| format!("{n:X} IS {n}!\n")).collect::<String>());
        project
    }

    pub(super) fn loss_on_other(&self, model: &str) -> f64 {
        self.score(&format!("{model} --data other.txt --max-samples 20"))["loss"].as_f64().unwrap()
    }
}

#[test]
fn int8_follows_fp16_and_gives_the_same_bits_resumed_or_without_recomputation() {
    let project = Project::new();
    let train = |rest: &str| project.run(&format!("train tiny.yml --out {rest}"));
    train("fp16");
    assert_names(&train(&format!("int8 {INT8}")).stderr, &["and INT8 products"]);
    let [fp16, int8] = ["fp16", "int8"].map(|run| project.column(run, "loss"));
    assert!(fp16[0] != int8[0] && int8[19] < 0.6 * int8[0]);
    assert_near(&int8, &fp16, 0.03);

    train(&format!("parts {INT8} --set exit_interval=7"));
    train(&format!("parts {INT8}"));
    train(&format!(
        "kept {INT8} --set checkpoint_activations=false --set quantization.monitor.interval=0"
    ));
    assert!(
        ["parts", "kept"]
            .iter()
            .all(|run| project.last_weights(run) == project.last_weights("int8"))
    );
    train(&format!("skipped {INT8} --set quantization.int8.skip=[attention,mlp]"));
    assert!(project.last_weights("skipped") != project.last_weights("fp16"), "the head is INT8");
    train(&format!(
        "floats {INT8} --set quantization.int8.skip=[attention,mlp] --set quantization.int8.head=float"
    ));
    assert!(project.last_weights("floats") == project.last_weights("fp16"));
}

#[test]
fn the_monitor_reads_the_products_that_are_int8_and_its_advice_can_be_followed() {
    let project = Project::new();
    let settings = "--set quantization.int8.weight_gradient=float --set train_iters=1";
    let line = format!(
        "train tiny.yml --out run {INT8} {settings} --set quantization.int8.skip=layers.0. \
         --set quantization.monitor.max_int8_error=0.001"
    );
    let advice = r#"set `quantization.int8.skip` to ["layers.0.","layers.1."#;
    assert_names(&project.run(&line).stderr, &["INT8 changes a product of `layers.1.", advice]);
    let row: Value = serde_json::from_slice(&project.read("run/precision.jsonl")).unwrap();
    let tensors = row["tensors"].as_array().unwrap();
    let count = |figure| {
        tensors.iter().filter(|it| it[figure].as_f64().is_some_and(|it| it < 0.05)).count()
    };
    let figures = ["int8_output_error", "int8_input_gradient_error", "int8_weight_gradient_error"];
    assert_eq!(figures.map(count), [4, 4, 0], "{row}");
}

#[test]
fn a_comparison_of_an_int8_config_has_baselines_without_it() {
    let project = Project::new();
    let table =
        project.run(&format!("compare tiny.yml --out cmp --set train_iters=2 {INT8}")).stdout;
    let marked: Vec<_> = table.lines().skip(1).map(|row| row.contains("Adam, INT8")).collect();
    assert_eq!(marked, [false, false, false, true], "{table}");
    assert_ne!(
        project.column("cmp/fp16-8bit", "loss"),
        project.column("cmp/fp16-8bit-int8", "loss")
    );
}

#[test]
fn int8_weights_score_and_generate_nearly_as_floats_do() {
    let project = Project::with_base("");
    let [fp16, int8, skipped, all_outliers] =
        ["fp16", "int8", "int8 --int8-skip layers", "int8 --outlier-threshold 1e-9"]
            .map(|precision| project.loss_on_other(&format!("base --precision {precision}")));
    assert!(skipped == fp16 && int8 != fp16 && all_outliers != int8);
    assert_near(&[int8, all_outliers], &[fp16; 2], 2e-3);

    let printed =
        project.run("generate base --prompt 1 --max-tokens 8 --precision int8 --device cpu");
    assert_names(&printed.stderr, &["8 matrices in int8: 51.00 KiB in place of 96.00 KiB"]);
    assert_eq!(printed.stdout, project.generate("base --prompt 1 --max-tokens 8"));
}

#[test]
fn lora_trains_only_its_adapters_and_resumes_exactly() {
    let project = Project::with_base("");
    let summary = project.run(&format!("{LORA} --out run --set extra_save_iters=[0]")).stderr;
    assert_names(&summary, &["LoRA over", "INT8: 5,120 parameters"]);
    let open = |path: &str| Safetensors::open(&project.path(&format!("run/{path}.safetensors")));
    let [first, last, frozen] =
        ["global_step0/model", "global_step20/model", "global_step20/frozen"]
            .map(|it| open(it).unwrap());
    assert_eq!(frozen.dtype(&format!("{QKV}.weight")), Some(Dtype::I8));
    assert_eq!(last.names().len(), 16);
    for name in last.names() {
        let has_changed = first.read(&name).unwrap() != last.read(&name).unwrap();
        assert!(name.contains(".lora.") && has_changed, "{name}");
    }

    let [base, untrained] = ["base", "run --step 0"]
        .map(|model| project.loss_on_other(&format!("{model} --precision int8")));
    let [merged, in_int8] =
        ["run", "run --precision int8"].map(|model| project.loss_on_other(model));
    assert!(base == untrained && merged < base - 0.3, "{base} {untrained} {merged}");
    assert_near(&[in_int8], &[merged], 1e-3);

    project.run(&format!("{LORA} --out parts --set exit_interval=7"));
    std::fs::rename(project.path("base"), project.path("gone")).unwrap();
    let refusal = project.error(&format!("{LORA} --out parts --set quantization.lora.alpha=1"), 2);
    assert_names(&refusal, &["quantization.lora.alpha", "an alpha of 1,", "an alpha of 8;"]);
    project.run(&format!("{LORA} --out parts"));
    assert!(project.last_weights("parts") == project.last_weights("run"));
}

#[test]
fn an_adapter_is_the_difference_between_the_merged_export_and_its_base() {
    // Grouped keys, whose rows both exports have to rearrange.
    let grouped = "--set num_kv_heads=1";
    let project = Project::with_base(grouped);
    let targets =
        format!("--set quantization.lora.targets={QKV} --set quantization.int8.skip=attention");
    project.run(&format!("{LORA} --out run {grouped} {targets}"));
    for line in ["base --to before", "run --to merged", "run --to adapter --adapter"] {
        project.run(&format!("export {line} --precision fp32"));
    }
    assert_near(&[project.loss_on_other("merged")], &[project.loss_on_other("run")], 1e-6);

    let config: Value =
        serde_json::from_slice(&project.read("adapter/adapter_config.json")).unwrap();
    let expected = json!({ "r": 4, "lora_alpha": 8.0, "base_model_name_or_path": "base", "target_modules": [format!("gpt_neox.{QKV}")] });
    assert!(
        expected.as_object().unwrap().iter().all(|(key, value)| config[key] == *value),
        "{config}"
    );
    let read = |file: &str, name: String| {
        Safetensors::open(&project.path(file)).unwrap().read(&name).unwrap().values()
    };
    let [before, merged] = ["before", "merged"].map(|folder| {
        read(&format!("{folder}/model.safetensors"), format!("gpt_neox.{QKV}.weight"))
    });
    let [a, b] = ['A', 'B'].map(|letter| {
        read(
            "adapter/adapter_model.safetensors",
            format!("base_model.model.gpt_neox.{QKV}.lora_{letter}.weight"),
        )
    });
    assert!(before.len() == 192 * 64 && before != merged);
    for (at, (before, merged)) in before.iter().zip(merged).enumerate() {
        let change: f32 = (0..4).map(|r| 2.0 * b[at / 64 * 4 + r] * a[r * 64 + at % 64]).sum();
        assert!((before + change - merged).abs() < 1e-6, "{at}");
    }

    // Either kind of run can start from it.
    for more in ["--set quantization.lora.rank=2", "--set quantization.lora=null"] {
        let line = format!("{LORA} --set log_dir=more --set train_iters=1 {grouped} {more}");
        assert_names(
            &project.run(&line.replace("--from base", "--from run")).stderr,
            &["fine-tuning run"],
        );
    }
}

#[test]
fn settings_that_cannot_work_are_refused_by_name() {
    let project = Project::with_base("--set train_iters=1");
    let floats = ["output", "input_gradient", "weight_gradient"]
        .map(|it| format!("--set quantization.int8.{it}=float"));
    let eval = "eval base --data other.txt";
    for (line, words) in [
        (
            "train tiny.yml --set quantization.lora.rank=4".to_owned(),
            &["quantization.lora.rank", "--from"][..],
        ),
        ("train tiny.yml --set quantization.lora.alpha=4".to_owned(), &["quantization.lora.rank"]),
        (
            "train tiny.yml --set quantization.matmul=int4".to_owned(),
            &["quantization.matmul", "int8"],
        ),
        (format!("train tiny.yml {INT8} {}", floats.join(" ")), &["all three products"]),
        (
            format!("train tiny.yml {INT8} --set quantization.int8.skip=layers.2."),
            &["\"layers.2.\"", "mlp.dense_h_to_4h"],
        ),
        (format!("{LORA} {INT8}"), &["quantization.matmul", "quantization.lora.rank"]),
        (
            format!("{LORA} --set quantization.lora.targets=q_proj"),
            &["quantization.lora.targets", "q_proj"],
        ),
        (format!("{LORA} --set quantization.lora.targets=[]"), &["nothing to train"]),
        (format!("{eval} --outlier-threshold 3"), &["--precision int8"]),
        (format!("{eval} --precision int8 --int8-skip embed_out"), &["--int8-skip", "embed_out"]),
        ("export base --to out --adapter".to_owned(), &["not from a LoRA run"]),
    ] {
        assert_names(&project.error(&line, 2), words);
    }
}

#[test]
#[cfg(feature = "cube-cpu")]
fn a_device_without_fast_int8_says_so() {
    let project = Project::with_base("--set train_iters=1 --set num_layers=1");
    let line = "generate base --prompt 1 --max-tokens 1 --precision int8 --device cube-cpu";
    assert_names(&project.run(line).stderr, &["cube-cpu has no fast INT8"]);
}
