//! Published models, against what transformers gives. These download them.

use std::fs;

use neox_hf::HfModel;

use super::assert_figure;
use crate::reference_data::reference;
use crate::{Project, finish};

const WINDOWS: &str = "--data valid --seq-length 256 --max-samples 8";

/// With WikiText-2's tokens as `valid` and `test`.
fn project() -> Project {
    let project = Project::new();
    for (part, extension) in [("valid", "bin"), ("valid", "idx"), ("test", "bin"), ("test", "idx")]
    {
        let source = reference(&format!("wikitext-2/{part}_text_document.{extension}"));
        project.write(&format!("{part}.{extension}"), fs::read(source).unwrap());
    }
    project.write("finetune.yml", include_str!("../../../configs/finetune.yml"));
    project
}

/// `loss` is that of transformers 5.27 in FP32.
fn assert_has_loss(name: &str, loss: f64) {
    for (precision, bound) in [("fp32", 2e-4), ("fp16", 3e-3)] {
        let score =
            project().score(&format!("EleutherAI/{name} {WINDOWS} --precision {precision}"));
        assert_eq!(score["tokens"], 2048);
        assert_figure(&score["loss"], loss, bound);
    }
}

#[test]
#[ignore = "needs NEOX8_SHARED_DATA"]
fn pythia_14m_has_transformers_loss() {
    assert_has_loss("pythia-14m", 4.76400);
}

#[test]
#[ignore = "needs NEOX8_SHARED_DATA"]
fn pythia_70m_has_transformers_loss() {
    assert_has_loss("pythia-70m", 4.02272);
}

#[test]
#[ignore = "needs NEOX8_SHARED_DATA"]
fn smollm2_and_distilgpt2_have_transformers_loss() {
    let (project, data) = (Project::new(), reference("wikitext-2/valid.jsonl"));
    for (name, loss) in
        [("HuggingFaceTB/SmolLM2-135M-Instruct", 2.99463), ("distilbert/distilgpt2", 3.94151)]
    {
        let windows = format!("--data {} --seq-length 256 --max-samples 8", data.display());
        assert_figure(&project.score(&format!("{name} {windows}"))["loss"], loss, 1e-4);
    }
}

#[test]
#[ignore = "needs NEOX8_SHARED_DATA"]
fn pythia_160m_in_int8_is_near_transformers_loss() {
    let score = project().score(&format!("EleutherAI/pythia-160m {WINDOWS} --precision int8"));
    assert_figure(&score["loss"], 3.48580, 0.02);
}

#[test]
#[ignore = "downloads from huggingface.co"]
fn pythia_70m_has_transformers_greedy_text() {
    let project = Project::new();
    let mut command =
        project.command("generate EleutherAI/pythia-70m --max-tokens 16 --device cpu");
    let text = finish(command.args(["--prompt", "The capital of France is"]), 0).stdout;
    assert_eq!(
        text,
        " the capital of the country, and the capital of the country is the capital of\n"
    );
}

const FINE_TUNE: &str = "train finetune.yml --from EleutherAI/pythia-14m --data test --out run \
                         --set train_micro_batch_size_per_gpu=1 --set train_batch_size=1 --set eval_iters=0";

#[test]
#[ignore = "needs NEOX8_SHARED_DATA"]
fn fine_tuning_lowers_the_held_out_loss_and_the_export_keeps_it() {
    let project = project();
    project.run(&format!("{FINE_TUNE} --set train_iters=10"));
    let loss = project.score(&format!("run {WINDOWS}"))["loss"].take();
    assert!(loss.as_f64().unwrap() < 4.764 - 0.05, "{loss}");
    assert!(project.generate("run --prompt Once --max-tokens 4").len() > 4);
    project.run("export run --to hf");
    assert_eq!(project.score(&format!("hf {WINDOWS}"))["loss"], loss);
}

#[test]
#[ignore = "needs NEOX8_SHARED_DATA"]
fn a_step_at_learning_rate_zero_changes_no_weight() {
    let project = project();
    let settings =
        "--set train_iters=1 --set optimizer.params.lr=0 --set fp16.initial_scale_power=4";
    project.run(&format!("{FINE_TUNE} {settings}"));
    assert_eq!(project.metrics("run")[0]["skipped"], false);

    let published = HfModel::from_hub("EleutherAI/pythia-14m", "main").unwrap();
    let before = published.weights().unwrap();
    let after =
        neox_hf::Safetensors::open(&project.path("run/global_step1/model.safetensors")).unwrap();
    for name in published.model().parameters(published.vocab()).map(|it| it.path) {
        // As numbers, since adding a zero update to -0 gives 0.
        assert!(
            after.read(&name).unwrap().values() == before.read(&name).unwrap().values(),
            "{name}"
        );
    }
}
