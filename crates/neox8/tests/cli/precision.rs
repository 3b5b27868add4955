//! Precision monitoring.

use serde_json::Value;

use crate::{Project, assert_names, finish};

const TRAIN: &str = "train tiny.yml --set eval_iters=0 --set train_iters=12";
/// Tiny first weights make tiny gradients.
const UNDERFLOWING: &str = "--set fp16.loss_scale=1 --set init_method_std=1e-4";

impl Project {
    fn readings(&self, run: &str) -> Vec<Value> {
        let text = String::from_utf8(self.read(&format!("{run}/precision.jsonl"))).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn warnings(&self, line: &str) -> Vec<String> {
        self.warnings_ending_in(line, 0)
    }

    fn warnings_ending_in(&self, line: &str, code: i32) -> Vec<String> {
        let stderr = finish(&mut self.command(line), code).stderr;
        stderr.lines().filter(|line| line.starts_with("warning:")).map(str::to_owned).collect()
    }

    /// The one warning of a run that exits with `code`, which the flags that it ends in must remove.
    #[track_caller]
    fn cured_warning(&self, flags: &str, code: i32) -> String {
        let warnings = self.warnings_ending_in(&format!("{TRAIN} {flags} --out ill"), code);
        let [warning] = &warnings[..] else { panic!("{warnings:#?}") };
        let advice = &warning[warning.find("--set").unwrap()..];
        let left = self.warnings(&format!("{TRAIN} {flags} {advice} --out cured"));
        assert_eq!(left, [""; 0], "after: {warning}");
        assert!(self.column("cured", "grad_norm").len() > 1, "it trains");
        warning.clone()
    }
}

#[test]
fn a_healthy_run_has_readings_and_no_warning_and_trains_as_it_would_unwatched() {
    let project = Project::new();
    assert_eq!(project.warnings(&format!("{TRAIN} --out on")), [""; 0]);
    project.run(&format!("{TRAIN} --out off --set quantization.monitor.interval=0"));
    assert!(!project.path("off/precision.jsonl").exists());
    for file in ["model", "optimizer"] {
        let bytes = |run| project.read(&format!("{run}/global_step12/{file}.safetensors"));
        assert!(bytes("on") == bytes("off"), "{file}");
    }

    let rows = project.readings("on");
    assert_eq!(rows.iter().map(|row| &row["step"]).collect::<Vec<_>>(), [1, 10]);
    let figure = |name: &str, key: &str| {
        let mut tensors = rows[1]["tensors"].as_array().unwrap().iter();
        tensors.find(|tensor| tensor["name"] == name).unwrap().get(key).unwrap().as_f64()
    };
    let matrix = "layers.1.mlp.dense_4h_to_h.weight";
    for key in ["first_moment_error", "second_moment_error", "update_error"] {
        assert!((1e-3..0.05).contains(&figure(matrix, key).unwrap()), "{key}");
        assert_eq!(figure("final_layer_norm.bias", key), None, "it has 32-bit state");
    }
    for key in ["underflow", "near_overflow", "lost_updates"] {
        assert!(figure(matrix, key).unwrap() < 0.01, "{key}");
    }
}

#[test]
fn a_run_built_to_underflow_warns_once_and_the_advice_cures_it() {
    let project = Project::new();
    let warning = project.cured_warning(UNDERFLOWING, 0);
    assert_names(&warning, &["underflow in FP16", "`layers.", "--set fp16.loss_scale=0"]);
    let rows = project.readings("ill");
    assert!(warning.ends_with(rows[0]["warnings"][0].as_str().unwrap()));
    assert_eq!(rows[1]["warnings"], serde_json::json!([]));
}

#[test]
fn a_static_scale_that_skips_every_step_warns_and_the_advice_cures_it() {
    let project = Project::new();
    let warning = project.cured_warning("--set fp16.loss_scale=1e9", 1);
    assert_names(
        &warning,
        &["step 7", "7 recent steps were skipped", "fp16.initial_scale_power=16"],
    );
    assert_eq!(project.readings("ill")[0]["tensors"], serde_json::json!([]));
}

#[test]
fn advice_on_a_format_names_the_key_or_the_group_that_set_it() {
    let project = Project::new();
    let strict = "--set quantization.monitor.max_update_error=0.05";
    let warning = project.cured_warning(&format!("{strict} --set quantization.state=4bit"), 0);
    assert_names(&warning, &["quantising the state of `", "--set quantization.state=8bit"]);

    let group = r#"--set quantization.groups=[{"match":"4h_to_h","state":"4bit"}]"#;
    let warnings = project.warnings(&format!("{TRAIN} {strict} {group}"));
    assert_names(
        &warnings[0],
        &["dense_4h_to_h.weight`", "`state: 8bit` in entry 1 of `quantization.groups`"],
    );
}

#[test]
fn a_resumed_run_has_the_readings_and_warnings_of_a_whole_one() {
    let project = Project::new();
    let train = format!(
        "{TRAIN} {UNDERFLOWING} --set quantization.monitor.interval=2 --set checkpoint_factor=3 --out run"
    );
    assert_eq!(project.warnings(&train).len(), 1);
    let whole = project.readings("run");
    assert_eq!(project.warnings(&format!("{train} --set iteration=3")), [""; 0]);
    assert_eq!(project.readings("run"), whole);
    assert!(project.read("run/precision.superseded-1.jsonl").starts_with(b"{\"step\":4,"));
}
