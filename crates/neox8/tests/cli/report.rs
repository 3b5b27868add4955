use std::fmt::Write;
use std::fs;

use serde_json::{Value, json};

use crate::{Project, assert_names, browser};

/// Names that would run code, fetch something, or be taken for markup or for a template.
const NAMES: [&str; 4] = [
    "</script><script>console.log(1)</script>",
    "<!--<script> <img src=x> &lt; \"q\"",
    "<a href='x'>a</a><b>b</b> %{y} $x^2$",
    "constructor",
];

fn page(project: &Project, file: &str) -> String {
    String::from_utf8(project.read(file)).unwrap()
}

/// The traces of the plot with this title.
fn traces(page: &str, title: &str) -> Vec<Value> {
    let figure = page.split("<figure>").find(|it| it.contains(&format!("<h3>{title}</h3>")));
    let (_, script) =
        figure.unwrap().split_once("<script type=\"application/json\">").expect(title);
    let plot: Value = serde_json::from_str(script.split_once("</script>").unwrap().0).unwrap();
    plot["data"].as_array().unwrap().clone()
}

fn has_point(traces: &[Value], step: u64, value: f64) -> bool {
    traces.iter().any(|trace| {
        let [x, y] = ["x", "y"].map(|axis| trace[axis].as_array().unwrap());
        x.iter().zip(y).any(|(x, y)| *x == step && *y == value)
    })
}

#[test]
fn a_hundred_thousand_steps_are_thinned_and_keep_their_one_spike_and_skip() {
    let project = Project::new();
    let mut rows = String::new();
    for step in 1..=100_000u64 {
        let (loss, skipped) = (if step == 54_321 { 40 } else { 3 + step % 2 }, step == 77_777);
        writeln!(rows, r#"{{"step":{step},"loss":{loss},"loss_scale":1024,"skipped":{skipped}}}"#)
            .unwrap();
    }
    project.write("metrics.jsonl", rows);
    assert_eq!(project.run("report .").stdout, "./report.html\n");
    let page = page(&project, "report.html");
    let loss = traces(&page, "Loss");
    assert!(loss.iter().all(|trace| trace["x"].as_array().unwrap().len() < 2000));
    assert!(has_point(&loss, 54_321, 40.0) && has_point(&loss, 100_000, 3.0));
    assert!(has_point(&traces(&page, "Loss scale"), 77_777, 10.0));
    assert!(page.len() < 5_000_000, "plotly.js takes 4.7 MB, and MathJax would add 2.1");
}

#[test]
fn a_live_or_damaged_run_is_shown_as_far_as_it_can_be_read() {
    let project = Project::new();
    for (run, metrics) in [("empty", ""), ("live", "{\"step\":1,\"loss\":2}\n{\"step\":2,\"lo")] {
        fs::create_dir(project.path(run)).unwrap();
        project.write(&format!("{run}/metrics.jsonl"), metrics);
    }
    assert_eq!(project.run("report empty live").stderr, "");
    assert!(has_point(&traces(&page(&project, "report.html"), "Loss"), 1, 2.0));

    let rows = [
        r#"{"step":1,"loss":2,"new":[]}"#,
        r#"{"step":2,"loss":9}"#,
        r#"{"step":2,"loss":1}"#,
        "not a row",
        r#"{"step":3,"loss":null}"#,
        r#"{"step":4,"loss":NaN}"#,
        r#"{"step":4,"valid_loss":null}"#,
    ];
    project.write("live/metrics.jsonl", rows.join("\n"));
    project.write("live/run.json", "{");
    let stderr = project.run("report live --out pages/live.html").stderr;
    assert_names(&stderr, &["live/metrics.jsonl: lines left out as unreadable: 1", "run.json"]);
    let page = page(&project, "pages/live.html");
    let loss = traces(&page, "Loss");
    assert_eq!([&loss[0]["y"], &loss[1]["x"]], [&json!([2.0, 1.0]), &json!([3, 4])]);
    assert_names(&page, &["lines left out as unreadable: 1", "Not recorded. Train with"]);
}

#[test]
fn the_first_of_the_lowest_validations_is_marked_as_the_best() {
    let project = Project::new();
    let losses = ["3", "null", "1.5", "1.5", "2"];
    let rows = (1..)
        .zip(losses)
        .map(|(step, loss)| format!("{{\"step\":{step},\"valid_loss\":{loss}}}\n"));
    project.write("metrics.jsonl", rows.collect::<String>());
    project.run("report .");
    let page = page(&project, "report.html");
    let mut stars = traces(&page, "Loss");
    stars.retain(|trace| trace["marker"]["symbol"] == "star");
    assert_eq!([&stars[0]["x"], &stars[0]["y"]], [&json!([3]), &json!([1.5])]);
    assert_names(&page, &["<td>2.0000</td><td>1.5000 at step 3</td>"]);
}

#[test]
fn what_is_not_a_run_or_cannot_be_written_is_refused_by_name() {
    let project = Project::new();
    assert_names(&project.error("report nowhere", 2), &["nowhere", "no such folder"]);
    assert_names(&project.error("report tiny.yml", 2), &["tiny.yml", "is a file"]);
    assert_names(&project.error("report .", 2), &["no metrics.jsonl"]);
    project.write("metrics.jsonl", "");
    assert_names(
        &project.error("report . --out tiny.yml/a.html", 2),
        &["tiny.yml/a.html", "--out"],
    );
    assert_names(&project.error("report . --out tiny.yml", 2), &["tiny.yml", "not an HTML"]);
    assert!(page(&project, "tiny.yml").contains("num_layers"));
}

#[test]
#[ignore = "needs Chromium, which scripts/test installs"]
fn in_a_browser_every_plot_of_a_comparison_is_drawn_and_names_stay_text() {
    let project = Project::new();
    let mut compare = project.command("compare tiny.yml --set train_iters=6 --out <i>&amp;");
    for (name, precision) in NAMES.iter().zip(["fp32", "fp16", "fp16-8bit-int8", "bf16-4bit"]) {
        compare.args(["--variant", &format!("{name}: {precision}")]);
    }
    crate::finish(&mut compare, 0);
    let readings = "<i>&amp;/constructor/precision.jsonl";
    let tensor = json!({"name": NAMES[0], "update_error": 0.5, "frozen_weight_error": 0.1});
    let row = json!({"step": 7, "tensors": [tensor], "warnings": [NAMES[1]]});
    project.write(readings, format!("{}{row}\n", page(&project, readings)));
    project.run("report <i>&amp;");

    let seen = browser::open(&page(&project, "<i>&amp;/report.html"), project.0.path());
    assert_eq!(seen.faults(), [""; 0]);
    assert_eq!(seen.figures.len(), 27);
    assert_eq!(seen.figure("Loss").legend, NAMES);
    assert_eq!(seen.figure("Loss").axes, ["step", "loss (nats per token)"]);
    let memory = seen.figure("Memory by category");
    assert_eq!(
        (&memory.ticks, &*memory.axes[0]),
        (&NAMES.map(Into::into).into(), "peak memory (MiB)")
    );
    let warning = format!("constructor, step 7: {}", NAMES[1]);
    for text in NAMES.iter().chain(&["<i>&amp; neox8 report", &warning]) {
        assert!(seen.texts.iter().any(|seen| seen == text), "{text} is not in {:?}", seen.texts);
    }
}

#[test]
#[ignore = "needs Chromium, which scripts/test installs"]
fn in_a_browser_a_broken_plot_a_request_and_a_link_are_each_found() {
    let project = Project::new();
    project.write("metrics.jsonl", "{\"step\":1,\"loss\":2,\"lr\":1,\"grad_norm\":1}\n");
    project.run("report .");
    let broken = page(&project, "report.html")
        .replacen(r#""name":""#, r#""name":"\u003ca href='x'>a link\u003c/a>"#, 1)
        .replacen("L2 norm", "\"", 1)
        .replacen("<body>", "<body><script src='absent.js'></script>", 1);
    let faults = browser::open(&broken, project.0.path()).faults().join("\n");
    let found =
        ["a link or image: a link", "Gradient norm is not drawn", "SyntaxError", "absent.js"];
    assert_names(&faults, &found);
    assert!(!faults.contains("Loss is not drawn"), "{faults}");
}

#[test]
fn a_page_of_the_users_own_is_not_replaced() {
    let project = Project::new();
    project.run("train tiny.yml --out run --set train_iters=1");
    project.write("run/report.html", "mine");
    for _ in 0..2 {
        assert_eq!(project.run("report run").stdout.trim(), "run/report-1.html");
    }
    assert_eq!(project.read("run/report.html"), b"mine");
}
