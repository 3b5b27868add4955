//! Every optimizer and format that a config can choose.

use serde_json::Value;

use crate::{Project, assert_names};

const SHORT: &str = "--set eval_iters=0 --set train_iters=8";

fn manifest(project: &Project, run: &str) -> Value {
    serde_json::from_slice(&project.read(&format!("{run}/global_step8/manifest.json"))).unwrap()
}

#[test]
fn every_optimizer_learns_in_its_own_way_and_resumes_exactly() {
    let project = Project::new();
    let optimizers = [
        ("8-bit AdamW", "optimizer.type=Adam"),
        ("8-bit Adam,", "quantization.optimizer=adam-l2"),
        ("4-bit Lion", "optimizer.type=lion optimizer.params.lr=3e-3 quantization.state=4bit"),
        ("8-bit SGD", "optimizer.type=sgd optimizer.params.lr=0.3 optimizer.params.momentum=0.9"),
        ("8-bit RMSprop", "quantization.optimizer=rmsprop optimizer.params.lr=1e-3"),
        ("8-bit Adagrad", "quantization.optimizer=adagrad quantization.state=8bit-bnb"),
        ("8-bit AdEMAMix", "quantization.optimizer=ademamix quantization.block_size=64"),
        ("8-bit Muon", "optimizer.type=Muon activation=swiglu"),
    ];
    let mut seen = Vec::new();
    for (index, (name, settings)) in optimizers.into_iter().enumerate() {
        let settings = settings.replace(' ', " --set ");
        let train =
            |run: &str| format!("train tiny.yml --out {run}{index} {SHORT} --set {settings}");
        assert_names(&project.run(&train("whole")).stderr, &[name]);
        let losses = project.column(&format!("whole{index}"), "loss");
        assert!(losses[7] < losses[0] - 0.5 && !seen.contains(&losses), "{name}: {losses:?}");

        project.run(&format!("{} --set exit_interval=4", train("halves")));
        project.run(&train("halves"));
        assert_eq!(project.column(&format!("halves{index}"), "loss"), losses, "{name}");
        seen.push(losses);
    }
}

#[test]
fn formats_and_groups_reach_each_parameter() {
    let project = Project::new();
    project.write(
        "formats.yml",
        "quantization:
  state: 4bit
  block_size: 128
  min_size: 5000
  stable_embedding: true
  groups: [{match: layers.1., state: 8bit-bnb, weights: master}]",
    );
    let train = format!("train tiny.yml formats.yml --out run {SHORT} --set pos_emb=learned");
    project.run(&format!("{train} --set max_position_embeddings=128"));
    let parameters = manifest(&project, "run")["optimizer"]["parameters"].take();
    let expected = [
        ("layers.0.attention.query_key_value.weight", "log_span4", "corrected"),
        ("layers.0.attention.dense.weight", "float32", "corrected"),
        ("layers.1.attention.query_key_value.weight", "dynamic8", "master"),
        ("embed_in.weight", "float32", "corrected"),
        ("embed_in.norm.weight", "float32", "corrected"),
        ("embed_positions.weight", "float32", "corrected"),
        ("embed_positions.norm.bias", "float32", "corrected"),
    ];
    for (path, state, weights) in expected {
        assert_eq!([&parameters[path]["state"], &parameters[path]["weights"]], [state, weights]);
    }
    assert_eq!(parameters[expected[0].0]["block_size"], 128);
}

#[test]
fn muon_takes_the_blocks_matrices_and_warns_of_a_model_that_adam_trained() {
    let project = Project::new();
    let train = format!("train tiny.yml {SHORT} --set no_weight_tying=true");
    project.run(&format!("{train} --out adam"));
    for (base, run, warns) in [("adam", "muon", true), ("muon", "again", false)] {
        let line = format!("{train} --from {base} --out {run} --set optimizer.type=Muon");
        let stderr = project.run(&line).stderr;
        assert_eq!(stderr.contains("Muon is for training from scratch"), warns, "{stderr}");
    }
    let header = manifest(&project, "muon")["optimizer"].take();
    assert_eq!(header["rule"], "Muon");
    for (path, saved) in header["parameters"].as_object().unwrap() {
        let is_matrix = path.starts_with("layers.") && saved["shape"][1].is_number();
        assert_eq!(saved["rule"].as_str(), (!is_matrix).then_some("AdamW"), "{path}");
    }
}

#[test]
fn decay_spares_norms_and_biases_unless_a_group_names_them() {
    let project = Project::new();
    let losses = |run: &str, settings: &str| {
        project.run(&format!("train tiny.yml --out {run} {SHORT} {settings}"));
        project.column(run, "loss")
    };
    let matrices = "{\"match\":[\"embed_in\",\"dense.weight\",\"h.weight\",\"value.weight\"],\"weight_decay\":5}";
    let expected = losses("all", "--set weight_decay=5");
    let grouped = |run, groups: &str| {
        losses(run, &format!("--set weight_decay=0 --set quantization.groups=[{groups}]"))
    };
    assert_eq!(grouped("matrices", matrices), expected);
    assert_ne!(
        grouped("norms", &format!("{matrices},{{\"match\":\"norm\",\"weight_decay\":5}}")),
        expected
    );
}

#[test]
fn a_group_text_that_matches_nothing_is_named() {
    let project = Project::new();
    project.write(
        "groups.yml",
        "quantization: {groups: [{match: [embed_in, embed_ot], state: 32bit}]}",
    );
    let error = project.error("train tiny.yml groups.yml --out run", 2);
    assert_names(&error, &["quantization.groups", "\"embed_ot\""]);
}
